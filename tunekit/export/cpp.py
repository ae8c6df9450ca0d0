"""A CUDA variant as a .cu file and a C header that need neither Python nor torch."""

import os
import re
import textwrap
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.export.winner import require_exportable
from tunekit.kernels.build.render import environment, render
from tunekit.kernels.cuda.forward import work
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.paths import TEMPLATES
from tunekit.user_files import write_output
from tunekit.version import __version__


def export_cpp(variant: Variant, folder: Path) -> None:
    """Write NAME.cu and NAME.h. The name, which also prefixes every symbol, is made from the folder's."""
    require_exportable(variant.spec)
    if not variant.family.cpp_host:
        exportable = [name for name in BUILT_IN if built_in(name).cpp_host]
        raise TunekitError(f"only {' and '.join(exportable)} can be exported to C++, not {variant.family.name}")
    name = export_name(folder)
    values = {
        **variant.spec._asdict(),
        "name": name,
        "version": __version__,
        "host": variant.family.cpp_host,
        "only_capability": _only_capability(variant),
        "config": variant.config,
        "constants": variant.constants,
        "description": textwrap.wrap(str(variant), 110),
        "nvcc_flag": nvcc_flag(variant),
        "work": work,
        # With C++ linkage, the kernels of several exports are told apart by their namespaces.
        "kernels": render(variant).replace('extern "C" __global__', "__global__"),
    }
    templates = environment((TEMPLATES / "cpp",), "cuda")
    for suffix in (".cu", ".h"):
        write_output(folder / (name + suffix), templates.get_template(f"export{suffix}.j2").render(values).encode())


def export_name(folder: Path) -> str:
    words = re.findall("[a-z0-9]+", os.path.basename(os.path.abspath(folder)).lower().removeprefix("tunekit"))
    return "_".join(["tunekit", *(words or ["attention"])])


def nvcc_flag(variant: Variant) -> str:
    if capability := _only_capability(variant):
        return f"-gencode=arch=compute_{capability}a,code=sm_{capability}a"
    return f"-arch={variant.target.arch}"


def _only_capability(variant: Variant) -> int | None:
    """Such as 90, for a kernel with instructions that no later card has."""
    target = variant.target
    return target.capability if variant.family.compiler_target(target.arch).endswith("a") else None
