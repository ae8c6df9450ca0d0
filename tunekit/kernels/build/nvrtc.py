"""CUDA source to a cubin. NVRTC needs no GPU and releases the GIL."""

import contextlib
import ctypes
import importlib.metadata
import re

from cuda.bindings import nvrtc

from tunekit.kernels.build.binary import Binary, BuildError, RejectedError
from tunekit.kernels.build.compilers import nvrtc_distribution, options
from tunekit.kernels.family import Variant

# A few spilled words outside the main loop cost nothing; more than this never wins a search.
_TOLERATED_SPILL_BYTES = 128
_FIRST_WITH_CACHE = (12, 9)


def loaded_version() -> tuple[int, int]:
    """Loads NVRTC. Where the wheels of two CUDA releases are installed, the bindings take the one already loaded."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files(nvrtc_distribution()) or ():
            if re.fullmatch(r"libnvrtc(-builtins)?\.so[.\d]+", file.name):  # it finds its builtins only if loaded
                ctypes.CDLL(str(file.locate()))
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BuildError(f"NVRTC is not installed: pip install {nvrtc_distribution()}") from error
    return major, minor


def cubin_and_log(source: str, name: str, flags: list[str]) -> tuple[bytes, str]:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if "Insufficient registers" in log or "Register allocation failed" in log:
            raise RejectedError("ptxas needs more registers than a thread has")
        if failed == nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY or (failed and "Memory allocation failure" in log):
            raise MemoryError(f"NVRTC ran out of host memory while building {name}")  # no fault of the config
        if failed:
            cause = next((line for line in log.splitlines() if re.search("error|fatal", line)), failed.name)
            raise BuildError(f"{cause}\n{log}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(variant: Variant, source: str, compiler: str) -> Binary:
    flags = [*options(variant.family, variant.target.arch), "--ptxas-options=-v"]
    if loaded_version() >= _FIRST_WITH_CACHE:
        flags.append("--no-cache")  # a hit in NVRTC's own cache returns an empty log, which would hide spills
    cubin, log = cubin_and_log(source, variant.family.name, flags)
    spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0)
    flaw = None
    if "serialized" in log:
        flaw = "ptxas serialised the wgmma pipeline"
    elif spilled > _TOLERATED_SPILL_BYTES:
        flaw = f"ptxas spilled {spilled} bytes of registers"
    registers = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL))
    return Binary(
        cubins=dict.fromkeys(registers, cubin),
        compiler=compiler,
        registers=int(registers.get("attention", 0)),
        shared_bytes=variant.constants.get("shared_bytes", 0),
        spill_bytes=spilled,
        flaw=flaw,
    )
