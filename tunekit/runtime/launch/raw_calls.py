"""The driver's calls for a launch and a tensor map, through ctypes, on arguments that are packed beforehand.

cuda-bindings would convert them at each launch, and wants an object for each number of a new length. With no declared
types, ctypes passes a number as an int and bytes as a pointer, which is the quickest way.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from tunekit.kernels.launch import Step, TensorMap
from tunekit.runtime.launch.driver import checked, context_of

LaunchArguments = tuple[bytes, Any, bytes, None]  # the config, the function, the parameters' addresses, and no extras

# CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their number.
_pack_config = struct.Struct("3I 3I I P P I 0P").pack

_EARLY = cuda.CUlaunchAttribute()
_EARLY.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_EARLY.value.programmaticStreamSerializationAllowed = 1
_EARLY_ATTRIBUTES, _NO_ATTRIBUTES = (_EARLY.getPtr(), 1), (0, 0)

_ELEMENTS = {n: int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * n}")) for n in (1, 2, 4)}
_SWIZZLES = {
    size: int(getattr(cuda.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{size}B" if size else "NONE")))
    for size in (0, 32, 64, 128)
}
_NO_INTERLEAVE = int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_PROMOTION = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
_ZERO_FILL = int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
_WIDE, _NARROW = ([struct.Struct(f"{rank}{code}").pack for rank in range(6)] for code in "QI")
_EVERY_ELEMENT = _NARROW[5](1, 1, 1, 1, 1)


def launch_config(step: Step, stream: int) -> bytes:
    attributes = _EARLY_ATTRIBUTES if step.early else _NO_ATTRIBUTES
    return _pack_config(*step.grid, step.threads, 1, 1, step.shared_bytes, stream, *attributes)


def map_arguments(tensor_map: TensorMap) -> tuple[int, int, tuple[object, ...]]:
    """The element type, the rank, and the arguments after the address."""
    _, element_bytes, sizes, strides, box, swizzle, _, _ = tensor_map
    rank = len(sizes)
    arrays = _WIDE[rank](*sizes), _WIDE[rank - 1](*strides), _NARROW[rank](*box)
    modes = _EVERY_ELEMENT, _NO_INTERLEAVE, _SWIZZLES[swizzle], _PROMOTION, _ZERO_FILL
    return _ELEMENTS[element_bytes], rank, arrays + modes


@cache
def driver_function(name: str, may_wait: bool = False) -> Callable[..., int]:
    """It returns the driver's status. Other threads run during one that may wait, as a launch does on a full queue."""
    return (ctypes.CDLL if may_wait else ctypes.PyDLL)("libcuda.so.1")[name]


def call_again(function: Callable[..., int], arguments: tuple[Any, ...], device: int, action: str) -> None:
    """After a failure. A thread that has made no CUDA call yet has no context, and any other fault comes again here."""
    with context_of(device):
        checked((cuda.CUresult(function(*arguments)),), action)
