"""What the Hopper families share: swizzled rows, and registers that warpgroups trade."""

from typing import NamedTuple

from tunekit.kernels.call import Strides
from tunekit.kernels.launch import TensorMap

ROW = 128  # bytes in a row of a swizzled chunk


class Registers(NamedTuple):
    producer: int
    consumer: int


def rows_map(
    tensor: str, element: int, shape: tuple[int, int, int, int], strides: Strides, box: tuple[int, int], ragged: bool
) -> TensorMap:
    """For boxes of (rows, bytes) from a (batch, heads, rows, dim). Axes: column, row, the sliding axis, head, batch."""
    batches, heads, rows, dim = shape
    box_rows, box_bytes = box
    batch, head, row = strides[0] * element, strides[1] * element, strides[2] * element
    sizes = (dim, box_rows, rows + 1, heads, batches) if ragged else (dim, rows, 1, heads, batches)
    offset = -box_rows * row if ragged else 0
    return TensorMap(
        tensor, element, sizes, (row, row, head, batch), (box_bytes // element, box_rows, 1, 1, 1), ROW, offset
    )
