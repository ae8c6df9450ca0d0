"""Has the driver write a tensor map in place.

The call goes through ctypes: cuda-bindings wants an object for each number, which a new length would pay for.
"""

import ctypes
import struct
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from tunekit.kernels.launch import TensorMap
from tunekit.runtime.launch.driver import as_pointer, checked, context_of

Prepared = tuple[int, int, tuple[object, ...]]  # the element type, the rank, and the arguments after the address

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


def prepared(tensor_map: TensorMap) -> Prepared:
    _, element_bytes, sizes, strides, box, swizzle, _, _ = tensor_map
    rank = len(sizes)
    arrays = _WIDE[rank](*sizes), _WIDE[rank - 1](*strides), _NARROW[rank](*box)
    modes = _EVERY_ELEMENT, _NO_INTERLEAVE, _SWIZZLES[swizzle], _PROMOTION, _ZERO_FILL
    return _ELEMENTS[element_bytes], rank, arrays + modes


def encode(to: int, address: int, tensor_map: Prepared, device: int) -> None:
    element, rank, others = tensor_map
    arguments = (as_pointer(to), element, rank, as_pointer(address)) + others  # noqa: RUF005 (faster)
    if _encoder()(*arguments):
        # A thread that has made no CUDA call yet has no context. Any other failure comes again here.
        with context_of(device):
            checked((cuda.CUresult(_encoder()(*arguments)),), "encoding a tensor map")


@cache
def _encoder() -> Any:
    """With no declared types, ctypes passes a number as an int and bytes as a pointer, which is the quickest way."""
    return ctypes.PyDLL("libcuda.so.1").cuTensorMapEncodeTiled
