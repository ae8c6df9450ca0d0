"""A launch's arguments as the bytes that the driver reads."""

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tunekit.kernels.call import ALIGNMENT
from tunekit.kernels.launch import Pointer, Scalar, Step, Struct, TensorMap
from tunekit.runtime.launch.driver import as_pointer
from tunekit.runtime.launch.raw_calls import call_again, driver_function, map_arguments

_ALIGNMENT, _MAP_BYTES = 64, 128
_Slots = list[tuple[int, int]]  # for each pointer, the place of its tensor among the addresses, and its offset


class ArgumentBytes:
    """The arguments of all steps, laid out once. `bind` writes them down with the tensors' addresses."""

    def __init__(self, steps: Sequence[Step], tensor_names: tuple[str, ...]) -> None:
        """`tensor_names` gives the order of the addresses. A pointer to any other tensor is null."""
        self._absent = (0,) * (len(tensor_names) + 1)
        self._structs: list[tuple[int, str, _Slots, Sequence[float]]] = []  # place, format, pointers and numbers
        self._maps: list[tuple[int, int, int, int, Any]] = []  # place, slot, offset, the address's bits that count
        self._places: list[list[int]] = []
        layout: list[str | int] = []
        end = 0
        for step in steps:
            self._places.append(places := [])
            layout.append(step.kernel)
            for argument in step.arguments:
                if isinstance(argument, TensorMap):
                    size, bits = _MAP_BYTES, -ALIGNMENT if argument.any_address else -1
                    slot = tensor_names.index(argument.tensor)
                    self._maps.append((end, slot, argument.offset, bits, map_arguments(argument)))
                else:
                    fields = _as_struct(argument)
                    size = struct.calcsize(form := fields.format)
                    self._structs.append((end, form, _slots(tuple(fields.pointers), tensor_names), fields.values))
                places.append(end)
                layout.append(size)
                end += size + -size % _ALIGNMENT
        self._bytes = end + _ALIGNMENT
        self.layout = tuple(layout)  # each kernel's name, followed by the sizes of its arguments

    def bind(self, addresses: tuple[int, ...], device: int) -> tuple[object, list[bytes]]:
        """The memory, which must outlive the launches, and for each step the addresses of its parameters there."""
        memory = array("B", bytes(self._bytes))
        start = -memory.buffer_info()[0] % _ALIGNMENT
        base = memory.buffer_info()[0] + start
        addresses += self._absent
        encode: Any = self._maps and driver_function("cuTensorMapEncodeTiled")
        for place, slot, offset, bits, (element, rank, others) in self._maps:
            address = (addresses[slot] + offset) & bits
            arguments = (as_pointer(base + place), element, rank, as_pointer(address)) + others  # noqa: RUF005 (faster)
            if encode(*arguments):
                call_again(encode, arguments, device, "encoding a tensor map")
        for place, form, slots, values in self._structs:
            pointers = [addresses[slot] and addresses[slot] + offset for slot, offset in slots]
            struct.pack_into(form, memory, start + place, *pointers, *values)
        return memory, [array("Q", map(base.__add__, places)).tobytes() for places in self._places]


def _as_struct(argument: Scalar | Pointer | Struct) -> Struct:
    if isinstance(argument, Struct):
        return argument
    if isinstance(argument, Pointer):
        return Struct((argument,), "", ())
    return Struct((), argument.code, (argument.value,))


@lru_cache(maxsize=1024)  # searching the names for each pointer would add a fifteenth to a new length
def _slots(pointers: tuple[Pointer, ...], names: tuple[str, ...]) -> _Slots:
    return [(names.index(name) if name in names else -1, offset) for name, offset in pointers]
