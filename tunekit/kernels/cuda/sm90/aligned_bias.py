"""A bias that the copy engine cannot take is first copied into rows that it can: see align_bias.cuh."""

from typing import NamedTuple

from tunekit.kernels.call import ALIGNMENT, Call, ceil_div
from tunekit.kernels.cuda.sm90.common import ROW
from tunekit.kernels.launch import Argument, Launch, Pointer, Step, Struct, TensorMap
from tunekit.kernels.target import Target
from tunekit.problem import Spec

_THREADS = 256
_MOST_BYTES = 2**28  # of a copy. The threads load a larger bias themselves, which takes no memory
_SMALL_HEAD_BYTES = 2**14  # the forward pass finds so small a bias in L1, sooner than the copy engine can bring it
_LONG_ROW = 4 * ROW  # bytes. From here on, rows start at whole lines of L2
_WORKSPACE_ALIGNMENT = 256


class AlignedBias(NamedTuple):
    sizes: tuple[int, int, int]  # batches, heads and rows: 1 where the bias does not vary
    row_bytes: int
    element_bytes: int

    @property
    def bytes(self) -> int:
        batches, heads, rows = self.sizes
        return batches * heads * rows * self.row_bytes

    @property
    def strides(self) -> tuple[int, int, int, int]:
        batches, heads, rows = self.sizes
        by_row = self.row_bytes // self.element_bytes
        return heads * rows * by_row * (batches > 1), rows * by_row * (heads > 1), by_row, 1

    def before(self, launch: Launch, call: Call) -> Launch:
        """`launch` is that of a call with the copy's strides. It is made to read the copy."""
        offset = ceil_div(launch.workspace_bytes, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        copy = Pointer("workspace", offset)
        numbers = (*call.mask_strides, *self.sizes, call.kv_seq, self.row_bytes // ALIGNMENT)
        grid = (ceil_div(self.bytes // ALIGNMENT, _THREADS), 1, 1)
        steps = [Step("align_bias", grid, _THREADS, 0, [Struct((Pointer("mask"), copy), "qqqqiiiii", numbers)], True)]
        for step in launch.steps:
            steps.append(step._replace(arguments=[_reading(copy, argument) for argument in step.arguments]))
        return Launch(steps, offset + self.bytes)


def suits_copy_engine(spec: Spec, call: Call) -> bool:
    *outer, key = call.mask_strides
    aligned = all(stride * spec.mask_bytes % ALIGNMENT == 0 for stride in outer)
    repeats_a_row = outer[2] == 0 and call.seq > 1  # the copy engine would fetch it from L2 once for each query
    return key == 1 and aligned and not repeats_a_row


def aligned_bias(spec: Spec, call: Call, target: Target) -> AlignedBias | None:
    """None where no copy is needed, or none pays."""
    by_batch, by_head, by_row, by_key = call.mask_strides
    if not by_row or not by_key or suits_copy_engine(spec, call):
        return None
    element_bytes = spec.mask_bytes
    row_bytes = call.kv_seq * element_bytes
    row_bytes += -row_bytes % (ROW if row_bytes >= _LONG_ROW else ALIGNMENT)
    sizes = (call.batch if by_batch else 1, call.heads if by_head else 1, call.seq)
    copy = AlignedBias(sizes, row_bytes, element_bytes)
    is_read_once = sizes[:2] == (call.batch, call.heads)
    most_bytes = target.l2_bytes if is_read_once and not spec.backward else _MOST_BYTES
    stays_in_l1 = call.seq * row_bytes <= _SMALL_HEAD_BYTES and not spec.backward
    return None if stays_in_l1 or copy.bytes > most_bytes else copy


def _reading(copy: Pointer, argument: Argument) -> Argument:
    if isinstance(argument, TensorMap) and argument.tensor == "mask":
        return argument._replace(tensor="workspace", offset=copy.offset)
    if isinstance(argument, Struct):
        return argument._replace(pointers=tuple(copy if each.tensor == "mask" else each for each in argument.pointers))
    return argument
