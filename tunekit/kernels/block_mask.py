"""What the families share in serving a `BlockMask`.

Each launch first turns the mask's lists into a map in its workspace, with a byte for each block: 0 if it is hidden, 1
if it is partial and 2 if it is full. Tiles look themselves up there, so they need not have the blocks' size, and the
backward pass needs no lists by key.
"""

from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.problem import Spec


class BlockMap(NamedTuple):
    batches: int
    heads: int
    rows: int
    columns: int

    @classmethod
    def of(cls, spec: Spec, call: Call) -> "BlockMap":
        assert spec.block_mask
        by_batch, by_head, _, _ = call.mask_strides
        rows, columns = map(ceil_div, (call.seq, call.kv_seq), spec.block_mask)
        return cls(call.batch if by_batch else 1, call.heads if by_head else 1, rows, columns)

    @property
    def all_rows(self) -> int:
        return self.batches * self.heads * self.rows

    @property
    def bytes(self) -> int:
        return self.all_rows * self.columns


def suiting(tile: int, block: int, least: int) -> int:
    """The largest power of two from `least` to `tile` that divides a block's side, so that no tile straddles two.

    Where there is none, a tile that is no longer than the side wastes least.
    """
    dividing, within = block & -block, 1 << block.bit_length() - 1
    return min(1 << tile.bit_length() - 1, dividing if dividing >= least else max(within, least))
