"""Internal: a launch's arguments as the bytes that the driver reads."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tunekit.kernels.call import ALIGNMENT
from tunekit.kernels.launch import Pointer, Scalar, Step, Struct, TensorMap
from tunekit.runtime.launch.tensor_maps import Prepared, encode, prepared

_ALIGNMENT, _MAP_BYTES = 64, 128
_put_address = struct.Struct("Q").pack_into

# An argument less its numbers: its pointers and its numbers' codes, or None for a tensor map.
_Form = tuple[tuple[Pointer, ...], str] | None


class ArgumentLayout:
    """Where each argument lies in one block of memory. Launches that differ only in their numbers share one."""

    def __init__(self, steps: Sequence[Sequence[_Form]], tensor_names: tuple[str, ...]) -> None:
        self.places: list[list[int]] = []  # of each step's arguments
        self.map_places: list[int] = []
        self.pointers: list[tuple[int, int, int]] = []  # place, slot of the address, offset
        self.size = 0
        self._names, self._format = tensor_names, ""
        for forms in steps:
            self.places.append([self._append(form) for form in forms])
        self.pack = struct.Struct(self._format).pack  # takes the numbers, and leaves pointers and maps zero

    def _append(self, form: _Form) -> int:
        place = self.size
        if form is None:
            self.map_places.append(place)
            self._format += f"{_MAP_BYTES}x"
        else:
            pointers, codes = form
            for index, (name, offset) in enumerate(pointers):
                if name in self._names:
                    self.pointers.append((place + 8 * index, self._names.index(name), offset))
            self._format += f"{8 * len(pointers)}x{codes}"
        self._format += f"{-struct.calcsize(self._format) % _ALIGNMENT}x"
        self.size = struct.calcsize(self._format)
        return place


_layout_of = lru_cache(maxsize=1024)(ArgumentLayout)


class Arguments:
    """The arguments of all steps, packed once. `bind` copies them and fills in the tensors' addresses."""

    def __init__(self, steps: Sequence[Step], tensor_names: tuple[str, ...]) -> None:
        """`tensor_names` gives the order of the addresses. A pointer to any other tensor is null."""
        self._maps: list[tuple[int, int, int, Prepared]] = []  # slot of the address, offset, its bits that count
        numbers: list[float] = []
        forms_of_steps = []
        for step in steps:
            forms: list[_Form] = []
            for argument in step.arguments:
                if isinstance(argument, TensorMap):
                    bits = -ALIGNMENT if argument.any_address else -1
                    self._maps.append((tensor_names.index(argument.tensor), argument.offset, bits, prepared(argument)))
                    forms.append(None)
                else:
                    pointers, codes, values = argument if isinstance(argument, Struct) else _as_struct(argument)
                    forms.append((tuple(pointers), codes))
                    numbers += values
            forms_of_steps.append(tuple(forms))
        self.layout = _layout_of(tuple(forms_of_steps), tensor_names)
        self._image = self.layout.pack(*numbers)

    def bind(self, addresses: Sequence[int], device: int) -> tuple[object, list[bytes]]:
        """The memory, which must outlive the launches, and for each step the addresses of its parameters there."""
        layout = self.layout
        memory = _buffer_type(layout.size + _ALIGNMENT)()
        start = -ctypes.addressof(memory) % _ALIGNMENT
        base = ctypes.addressof(memory) + start
        struct.pack_into(f"{layout.size}s", memory, start, self._image)
        for place, (slot, offset, bits, tensor_map) in zip(layout.map_places, self._maps, strict=True):
            encode(base + place, (addresses[slot] + offset) & bits, tensor_map, device)
        for place, slot, offset in layout.pointers:
            if slot < len(addresses) and addresses[slot]:
                _put_address(memory, start + place, addresses[slot] + offset)
        return memory, [struct.pack(f"{len(places)}Q", *[base + place for place in places]) for places in layout.places]


def _as_struct(argument: Scalar | Pointer) -> Struct:
    if isinstance(argument, Pointer):
        return Struct((argument,), "", ())
    return Struct((), argument.code, (argument.value,))


@lru_cache(maxsize=64)
def _buffer_type(size: int) -> Any:
    return ctypes.c_char * size
