"""Which compilers are installed, and what they are told. Nothing here loads one."""

import importlib.metadata
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunekit.kernels.family import Family

TRITON_REVISION = 1  # raise it with any change in how Triton is driven: its passes, its hints or its ptxas
_NVRTC_OF_CUDA = {"12": "nvidia-cuda-nvrtc-cu12"}


def options(family: "Family", arch: str) -> list[str]:
    """The compiler's flags that bear on the machine code. Triton's own stand in the template."""
    if family.language == "triton":
        return [f"revision {TRITON_REVISION}"]
    return [f"-arch={family.compiler_target(arch)}", "-std=c++17"]


@cache
def compiler_version(language: str) -> str:
    """Such as "nvrtc 13.0.88"."""
    if language == "triton":
        return f"triton {_version('triton')}"
    return f"nvrtc {_version(nvrtc_distribution())}"


def nvrtc_distribution() -> str:
    """That of the CUDA release of cuda-bindings, which torch pins. An older driver cannot load a newer one's cubins."""
    cuda = _version("cuda-bindings").partition(".")[0]
    return _NVRTC_OF_CUDA.get(cuda, "nvidia-cuda-nvrtc")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
