"""`tunekit build`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, SetOption, problem_flags
from tunekit.cli.variant import ArchOption, FamilyOption, chosen_variant
from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError, RejectedError
from tunekit.kernels.build.cache import SOURCE_SUFFIX
from tunekit.kernels.build.cache import build as binary_of
from tunekit.kernels.build.render import render
from tunekit.user_files import write_output


@problem_flags
def build(
    flags: ProblemFlags,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")] = Path("build"),
    family: FamilyOption = None,
    settings: SetOption = None,
    arch: ArchOption = None,
) -> None:
    """Write one variant's source and cubin: the family's default config, changed by --set. Needs no GPU."""
    variant = chosen_variant(flags, family, settings, arch)
    stem = f"{variant.family.name}.{variant.target.arch}"

    def write(name: str, data: bytes) -> None:
        write_output(out / name, data)
        print(out / name)

    try:
        write(stem + SOURCE_SUFFIX[variant.family.language], render(variant).encode())
        binary = binary_of(variant)
    except RejectedError as error:
        raise TunekitError(f"{error} ({variant})") from None
    except BuildError as error:
        print(f"{variant} does not compile: {error}", file=sys.stderr)
        raise typer.Exit(1) from None

    together = len(set(binary.cubins.values())) == 1
    for name, cubin in {
        stem if together else f"{stem}.{kernel}": code for kernel, code in binary.cubins.items()
    }.items():
        write(f"{name}.cubin", cubin)
    usage = f"{binary.registers} registers, {binary.shared_bytes} bytes of shared memory, {binary.spill_bytes} spilled"
    print(f"{variant}\n{binary.compiler}: {usage}", file=sys.stderr)
    if binary.flaw:
        warnings.warn(binary.flaw, stacklevel=1)
