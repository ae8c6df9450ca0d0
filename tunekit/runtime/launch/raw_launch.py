"""cuLaunchKernelEx through ctypes, on arguments that are packed beforehand.

cuda-bindings would convert them at each launch, and wants an object for each new grid.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from tunekit.kernels.launch import Step
from tunekit.runtime.launch.driver import checked, context_of

LaunchArguments = tuple[bytes, Any, bytes, None]  # the config, the function, the parameters' addresses, and no extras

# CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their number.
_pack_config = struct.Struct("3I 3I I P P I 0P").pack

_EARLY = cuda.CUlaunchAttribute()
_EARLY.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_EARLY.value.programmaticStreamSerializationAllowed = 1
_EARLY_ATTRIBUTES, _NO_ATTRIBUTES = (_EARLY.getPtr(), 1), (0, 0)


def launch_config(step: Step, stream: int) -> bytes:
    attributes = _EARLY_ATTRIBUTES if step.early else _NO_ATTRIBUTES
    return _pack_config(*step.grid, step.threads, 1, 1, step.shared_bytes, stream, *attributes)


@cache
def launch_function() -> Callable[..., int]:
    """It returns the driver's status. Other threads run meanwhile, since a launch waits when the queue is full."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def launch_again(arguments: LaunchArguments, device: int, kernel: object) -> None:
    """A thread that has made no CUDA call yet has no context. Any other failure comes again here."""
    with context_of(device):
        checked((cuda.CUresult(launch_function()(*arguments)),), f"launching {kernel}")
