"""The CUDA driver: devices, contexts and loaded kernels."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver as cuda

from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.target import INTERPRETER, Target, target_at


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


class _UnloadableError(DriverError, BuildError):
    """The driver refuses a binary. Unlike a lack of memory or an earlier kernel's fault, that will not change."""


_BINARYS_FAULTS = ("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "INVALID_SOURCE", "UNSUPPORTED_PTX_VERSION", "NOT_FOUND")

as_pointer = ctypes.c_void_p.from_param  # an address in the form that ctypes passes on with no more work


def checked(result: tuple[Any, ...], action: str) -> Any:
    """The value of a driver call's (status, value) result."""
    if not result[0]:
        return result[-1]
    status = result[0].name.removeprefix("CUDA_ERROR_")
    message = f"{action} failed: {result[0].name}"
    if status == "OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(message)  # which is what callers catch to retry with less
    raise (_UnloadableError if status in _BINARYS_FAULTS else DriverError)(message)


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def target_of(device: torch.device) -> Target:
    return INTERPRETER if device.type == "cpu" else target_at(index_of(device))


@cache
def _primary_context(index: int) -> Any:
    checked(cuda.cuInit(0), "starting the CUDA driver")
    return checked(cuda.cuDevicePrimaryCtxRetain(cuda.CUdevice(index)), f"opening GPU {index}")


@contextmanager
def context_of(index: int) -> Iterator[None]:
    """Make the device's primary context, which torch uses too, current in this thread."""
    checked(cuda.cuCtxPushCurrent(_primary_context(index)), f"switching to GPU {index}")
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def load_kernel(cubin: bytes, name: str, index: int) -> Any:
    """The kernel as a CUfunction, allowed all the shared memory of a block. It stays loaded: graphs may hold it."""
    attribute = cuda.CUfunction_attribute
    with context_of(index):
        module = checked(cuda.cuModuleLoadData(cubin), f"loading the cubin of {name}")
        function = checked(cuda.cuModuleGetFunction(module, name.encode()), f"finding kernel {name}")
        static = checked(cuda.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), name)
        dynamic = target_at(index).shared_per_block - static
        checked(
            cuda.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic),
            f"granting shared memory to {name}",
        )
    return function
