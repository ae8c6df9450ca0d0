"""Internal: CUDA source to a cubin. NVRTC needs no GPU and releases the GIL."""

import re

from cuda.bindings import nvrtc

from tunekit.kernels.build.binary import Binary, BuildError, RejectedError
from tunekit.kernels.family import Variant

# A few spilled words outside the main loop cost nothing; more than this never wins a search.
_TOLERATED_SPILL_BYTES = 128


def compile_source(variant: Variant, source: str, compiler: str) -> Binary:
    arch = "sm_90a" if variant.target.arch == "sm_90" else variant.target.arch
    # With a live driver NVRTC keeps a cache, and a hit returns an empty log that would hide spills.
    options = [f"-arch={arch}".encode(), b"-std=c++17", b"--ptxas-options=-v", b"--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{variant.family.name}.cu".encode(), 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if "Insufficient registers" in log or "Register allocation failed" in log:
            raise RejectedError("ptxas needs more registers than a thread has")
        if failed:
            cause = next((line for line in log.splitlines() if re.search("error|fatal", line)), failed.name)
            raise BuildError(f"{cause}\n{log}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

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
