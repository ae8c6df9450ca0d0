"""A launch as data. Families describe one; the runtime carries it out."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

_WORKSPACE_ALIGNMENT = 256


class Scalar(NamedTuple):
    code: str  # as in the `struct` module: "i" int32, "q" int64, "f" float
    value: float


class Pointer(NamedTuple):
    tensor: str | None  # an input or result of tensors.py, "workspace", or None for a null pointer
    offset: int = 0  # bytes


class TensorMap(NamedTuple):
    """A tiled TMA descriptor, passed by value. Axes run from the innermost outwards; reads out of bounds give 0."""

    tensor: str
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for every axis but the first
    box: tuple[int, ...]
    swizzle: int = 128  # bytes; 0 for none
    offset: int = 0
    any_address: bool = False  # an address that is not aligned is rounded down, and the kernel then avoids the map


class Struct(NamedTuple):
    """A C struct, passed by value as one parameter: pointers, then numbers."""

    pointers: Sequence[Pointer]
    codes: str  # of the numbers, as in `Scalar`
    values: Sequence[float]

    @property
    def format(self) -> str:
        """For the `struct` module, with the padding that a C compiler adds."""
        return f"{len(self.pointers)}Q{self.codes}" + ("0q" if self.pointers or "q" in self.codes else "")

    def redirected(self, tensor: str, pointer: Pointer) -> "Struct":
        """For a tensor that is not handed in, but made in the workspace."""
        return self._replace(pointers=tuple(pointer if each.tensor == tensor else each for each in self.pointers))


Argument = Scalar | Pointer | TensorMap | Struct


class Step(NamedTuple):
    """One kernel launch."""

    kernel: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: Sequence[Argument]
    early: bool = False  # may start before the stream's previous kernel ends: it must run griddepcontrol.wait


class Launch(NamedTuple):
    """The kernels of one call, in order. The workspace is uninitialised, 256-byte aligned and the call's own."""

    steps: Sequence[Step]
    workspace_bytes: int = 0


class Workspace:
    """Lays out a launch's workspace."""

    def __init__(self, taken: int = 0) -> None:
        self.bytes = taken

    def reserve(self, size: int) -> Pointer:
        """Null for a size of 0."""
        if not size:
            return Pointer(None)
        start = self.bytes + -self.bytes % _WORKSPACE_ALIGNMENT
        self.bytes = start + size
        return Pointer("workspace", start)


def size_of(argument: Argument) -> int:
    if isinstance(argument, TensorMap):
        return 128
    if isinstance(argument, Pointer):
        return 8
    return struct.calcsize(argument.format if isinstance(argument, Struct) else argument.code)
