"""`tunekit render`."""

import sys

from tunekit.cli.options import ProblemFlags, SetOption, problem_flags
from tunekit.cli.variant import ArchOption, FamilyOption, chosen_variant
from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.render import render as source_of


@problem_flags
def render(
    flags: ProblemFlags, family: FamilyOption = None, settings: SetOption = None, arch: ArchOption = None
) -> None:
    """Print one variant's source: the family's default config, changed by --set. Needs no GPU."""
    try:
        sys.stdout.write(source_of(chosen_variant(flags, family, settings, arch)))
    except BuildError as error:
        raise TunekitError(str(error)) from None
