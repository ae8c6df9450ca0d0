"""The one variant that `render` and `build` work on."""

from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags
from tunekit.errors import TunekitError
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BACKWARD, FORWARD, built_in, specialised, supporting
from tunekit.kernels.target import ARCHITECTURES, for_arch
from tunekit.kernels.user_family import resolve_family
from tunekit.table.gpus import local_card
from tunekit.table.migration import without_foreign_knobs
from tunekit.tuning.search.space import parse_pins

FamilyOption = Annotated[
    str | None,
    typer.Option(metavar="NAME|PATH", help="A kernel family. Default: the fastest that serves the problem."),
]
ArchOption = Annotated[
    str | None, typer.Option(metavar="sm_XX", help="The architecture. Default: this machine's GPU's, else sm_90.")
]


def chosen_variant(flags: ProblemFlags, name: str | None, settings: list[str] | None, arch: str | None) -> Variant:
    """The family's default config for the problem, with the knobs that --set gives."""
    problem = flags.one(seq=1024, dim=64)
    target = for_arch(arch) if arch else ARCHITECTURES.get(local_card().arch or "", ARCHITECTURES["sm_90"])
    # Where none serves the problem, the most general family gives the reason.
    general = built_in((BACKWARD if problem.backward else FORWARD)[-1])
    fastest = [*supporting(problem.spec, target), general][0]
    family = resolve_family(specialised(name, problem.spec)) if name else fastest
    if reason := family.why_unsupported(problem.spec, target):
        raise TunekitError(f"{family.name} cannot serve this problem on {target.arch}: {reason}")

    pins = without_foreign_knobs(family.name, parse_pins(settings or ()))
    if several := [knob for knob, values in pins.items() if len(values) > 1]:
        raise TunekitError(f"this command makes one variant: give {several[0]} one value")
    config = {**family.default(problem, target), **family.checked({knob: value for knob, (value,) in pins.items()})}
    variant = Variant(family, problem.spec, config, target)
    if reason := family.why_not(problem.spec, config, target):
        raise TunekitError(f"{reason} ({variant}, on {target.arch})")
    return variant
