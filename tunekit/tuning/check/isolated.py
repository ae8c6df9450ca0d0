"""Tensors at the very start or the very end of a memory mapping that has nothing beside it.

A stray access next to an ordinary tensor lands in the allocator's other memory, and may never show. Here it faults.
"""

import ctypes
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from cuda.bindings import driver as cuda
from torch import Tensor

from tunekit.kernels.call import ceil_div
from tunekit.runtime.launch.driver import DriverError, checked, context_of, index_of

Side = Literal["start", "end"]
POISON = 0xFF  # all ones is NaN in fp16, bf16, fp32 and e4m3

_GAP_BYTES = 2**28  # unmapped addresses on each side: a tensor map's base may lie many rows before its tensor
_GPU_GRANULE = 2**21  # the unit in which every supported card maps memory
_LARGEST_REUSED = 2**26  # mapping takes longer than a small kernel's whole check, so small mappings are kept


class Isolated:
    """A poisoned tensor at one side of a mapping of its own. `slack` is what lies before and after it there."""

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        side: Side,
        alignment: int = 1,
    ) -> None:
        span = span_of(shape, strides) * dtype.itemsize
        self.bytes = _mapped_bytes(span + alignment, device).fill_(POISON)
        start = 0 if side == "start" else (len(self.bytes) - span) // alignment * alignment
        self.tensor = self.bytes[start : start + span].view(dtype).as_strided(shape, strides)
        self.slack = (self.bytes[:start], self.bytes[start + span :])


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, also where the target repeats along an axis with a stride of 0."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[once].copy_(source[once])
    return target


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _mapped_bytes(least: int, device: torch.device) -> Tensor:
    """A whole mapping, which lasts as long as any view of this tensor does."""
    if device.type == "cpu":
        return _host_bytes(ceil_div(least, mmap.PAGESIZE) * mmap.PAGESIZE)
    size, index = ceil_div(least, _GPU_GRANULE) * _GPU_GRANULE, index_of(device)
    if size <= _LARGEST_REUSED:
        size = 1 << (size - 1).bit_length()  # few sizes, so that few are kept
    return torch.as_tensor(_GpuMapping(size, index), device=torch.device("cuda", index))


def _host_bytes(size: int) -> Tensor:
    region = mmap.mmap(-1, size + 2 * _GAP_BYTES, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ | mmap.PROT_WRITE)
    inside = torch.frombuffer(region, dtype=torch.uint8, offset=_GAP_BYTES, count=size)
    for gap in (inside.data_ptr() - _GAP_BYTES, inside.data_ptr() + size):
        if _libc.mprotect(ctypes.c_void_p(gap), ctypes.c_size_t(_GAP_BYTES), 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return inside


_libc = ctypes.CDLL(None, use_errno=True)
_unused: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # mapped addresses, by size and GPU


class _GpuMapping:
    """PyTorch wraps this as a tensor with no copy, and holds it until the tensor's storage goes."""

    def __init__(self, size: int, index: int) -> None:
        address = _unused[size, index].pop() if _unused[size, index] else _map(size, index)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        weakref.finalize(self, _release, address, size, index).atexit = False


def _map(size: int, index: int) -> int:
    memory: Any = cuda.CUmemAllocationProp()
    memory.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access: Any = cuda.CUmemAccessDesc()
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for described in (memory, access):
        described.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        described.location.id = index
    with context_of(index):
        handle = checked(cuda.cuMemCreate(size, memory, 0), "allocating memory")
        try:
            reserved = checked(cuda.cuMemAddressReserve(size + 2 * _GAP_BYTES, 0, 0, 0), "reserving addresses")
            address = int(reserved) + _GAP_BYTES
            checked(cuda.cuMemMap(address, size, 0, handle, 0), "mapping memory")
            checked(cuda.cuMemSetAccess(address, size, [access], 1), "opening mapped memory")
        finally:
            cuda.cuMemRelease(handle)  # the memory stays until it is unmapped
    return address


def _release(address: int, size: int, index: int) -> None:
    if size <= _LARGEST_REUSED:
        _unused[size, index].append(address)
        return
    try:
        with context_of(index):
            cuda.cuCtxSynchronize()
            cuda.cuMemUnmap(address, size)
            cuda.cuMemAddressFree(address - _GAP_BYTES, size + 2 * _GAP_BYTES)
    except DriverError:
        pass  # the context died of a kernel's fault, and its memory goes with the process
