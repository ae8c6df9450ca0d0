"""A launch's arguments as the bytes that the driver reads."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tunekit.kernels.call import ALIGNMENT
from tunekit.kernels.launch import Argument, Pointer, Scalar, Step, TensorMap
from tunekit.runtime.launch.driver import as_pointer
from tunekit.runtime.launch.raw_calls import call_again, driver_function, map_arguments

_ALIGNMENT, _MAP_BYTES = 64, 128
_put_address = struct.Struct("Q").pack_into


class Arguments:
    """The arguments of all steps, laid out once. `bind` copies them and fills in the tensors' addresses."""

    def __init__(self, steps: Sequence[Step], tensor_names: tuple[str, ...]) -> None:
        """`tensor_names` gives the order of the addresses. A pointer to any other tensor is null."""
        self._names = tensor_names
        self._image = bytearray()
        self._pointers: list[tuple[int, int, int]] = []  # place in the image, slot of the address, offset
        self._maps: list[tuple[int, int, int, int, Any]] = []  # the same, and the address's bits that count
        self._places = [[self._append(argument) for argument in step.arguments] for step in steps]

    def _append(self, argument: Argument) -> int:
        place = len(self._image)
        if isinstance(argument, TensorMap):
            bits = -ALIGNMENT if argument.any_address else -1
            slot = self._names.index(argument.tensor)
            self._maps.append((place, slot, argument.offset, bits, map_arguments(argument)))
            self._image += bytes(_MAP_BYTES)
            return place
        pointers: Sequence[Pointer] = ()
        if isinstance(argument, Scalar):
            self._image += struct.pack(*argument)
        elif isinstance(argument, Pointer):
            pointers = [argument]
            self._image += bytes(8)
        else:
            pointers = argument.pointers
            self._image += struct.pack(argument.format, *bytes(len(pointers)), *argument.values)
        self._image += bytes(-len(self._image) % _ALIGNMENT)
        self._pointers += _slots(place, tuple(pointers), self._names)
        return place

    def bind(self, addresses: Sequence[int], device: int) -> tuple[object, list[bytes]]:
        """The memory, which must outlive the launches, and for each step the addresses of its parameters there."""
        memory = bytearray(len(self._image) + _ALIGNMENT)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        start = -base % _ALIGNMENT
        base += start
        memory[start : start + len(self._image)] = self._image
        for place, slot, offset, bits, (element, rank, others) in self._maps:
            encode, address = driver_function("cuTensorMapEncodeTiled"), (addresses[slot] + offset) & bits
            arguments = (as_pointer(base + place), element, rank, as_pointer(address)) + others  # noqa: RUF005 (faster)
            if encode(*arguments):
                call_again(encode, arguments, device, "encoding a tensor map")
        for place, slot, offset in self._pointers:
            if slot < len(addresses) and addresses[slot]:
                _put_address(memory, start + place, addresses[slot] + offset)
        return memory, [struct.pack(f"{len(places)}Q", *map(base.__add__, places)) for places in self._places]


@lru_cache(maxsize=1024)  # searching the names for each pointer would add a fifteenth to a new length
def _slots(place: int, pointers: tuple[Pointer, ...], names: tuple[str, ...]) -> list[tuple[int, int, int]]:
    return [(place + 8 * i, names.index(name), offset) for i, (name, offset) in enumerate(pointers) if name in names]
