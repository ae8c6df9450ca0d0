"""Which compilers are installed, and what they are told. Nothing here loads one."""

import importlib.metadata
from functools import cache
from typing import TYPE_CHECKING

from tunekit.kernels.target import machine_arch

if TYPE_CHECKING:
    from tunekit.kernels.family import Family

TRITON_REVISION = 1  # raise it with any change in how Triton is driven: its passes, its hints or its ptxas


def options(family: "Family", arch: str) -> list[str]:
    """The compiler's flags that bear on the machine code. Triton's own stand in the template."""
    machine = machine_arch(arch)
    if family.language == "triton":
        return [f"revision {TRITON_REVISION}", *([machine] if machine != arch else [])]
    return [f"-arch={family.compiler_target(machine)}", "-std=c++17"]


@cache
def compiler_version(language: str) -> str:
    """Such as "nvrtc 13.0.88"."""
    if language == "triton":
        return f"triton {_version('triton')}" + (" for CUDA 12" if is_cuda_12() else "")  # which limits its ptxas
    return f"nvrtc {_version(nvrtc_distribution())}"


@cache
def is_cuda_12() -> bool:
    """Whether torch, which pins cuda-bindings, is built for CUDA 12. Its driver may then refuse CUDA 13's cubins."""
    return _version("cuda-bindings").startswith("12.")


def nvrtc_distribution() -> str:
    return "nvidia-cuda-nvrtc-cu12" if is_cuda_12() else "nvidia-cuda-nvrtc"


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
