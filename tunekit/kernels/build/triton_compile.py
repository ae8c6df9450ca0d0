"""Triton source to cubins, with no GPU."""

import re
import subprocess
import tempfile
from typing import Any

from tunekit.kernels.build.binary import Binary, BuildError, RejectedError
from tunekit.kernels.family import Variant
from tunekit.kernels.target import Target, machine_arch
from tunekit.kernels.triton.module import Kernel, assemble, leaves, load_kernels, summary
from tunekit.kernels.triton.private import compile_stages, cuobjdump

_TENSOR_MEMORY_COLUMNS = 512


def compile_source(variant: Variant, source: str, compiler: str) -> Binary:
    """For the interpreter there is nothing to compile, and the binary only shows that the source loads."""
    kernels = load_kernels(variant.family.template, source)
    if not variant.target.capability:
        return Binary({}, compiler)
    cubins, details = {}, {}
    for name, kernel in kernels.items():
        try:
            cubins[name], metadata = _compile(kernel, variant.target)
        except (BuildError, MemoryError, OSError):  # only a BuildError gives the config up
            raise
        except Exception as error:
            if "Insufficient registers" in str(error) or "Register allocation failed" in str(error):
                raise RejectedError("ptxas needs more registers than a thread has") from error
            raise BuildError(f"{summary(error)}\n{error}") from error
        # Warp specialisation adds warps, so the count is the compiler's and not the one that was asked for.
        details[name] = {
            "threads": 32 * metadata["num_warps"],
            "shared_bytes": metadata["shared"],
            "scratch_bytes": metadata["global_scratch_size"],
        }
    main = next(iter(kernels))
    registers, spill_bytes = _resources(cubins[main])
    return Binary(cubins, compiler, registers, details[main]["shared_bytes"], spill_bytes, details=details)


def _compile(kernel: Kernel, target: Target) -> tuple[bytes, dict[str, Any]]:
    signature = {name: assemble(kind, map(_type_name, leaves(kind))) for name, kind in kernel.parameters.items()}
    machine = target._replace(arch=machine_arch(target.arch)).capability
    stages = compile_stages(kernel.function, signature, kernel.aligned, kernel.options, target.capability, machine)
    for stage in stages:
        _check_fit(stage[1], target)  # as soon as the sizes are known, which spares a hopeless config ptxas
    return stage


def _type_name(kind: Any) -> str:
    if kind.is_ptr():
        return "*" + _type_name(kind.element_ty)
    return str(kind).replace("uint", "u").replace("int", "i")


def _check_fit(metadata: dict[str, Any], target: Target) -> None:
    if (shared := metadata.get("shared", 0)) > target.shared_per_block:
        raise RejectedError(f"needs {shared} bytes of shared memory; {target.arch} has {target.shared_per_block}")
    if (columns := metadata.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:
        raise RejectedError(f"needs {columns} columns of tensor memory; {target.arch} has {_TENSOR_MEMORY_COLUMNS}")
    if metadata.get("profile_scratch_size"):
        raise BuildError("a kernel instrumented by Triton's profiler cannot be launched")


def _resources(cubin: bytes) -> tuple[int, int]:
    """Registers and bytes of stack for each thread. Triton itself learns them only from a loaded kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [cuobjdump(), "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    usage = re.search(r"REG:(\d+) STACK:(\d+)", report)
    return (int(usage[1]), int(usage[2])) if usage else (0, 0)
