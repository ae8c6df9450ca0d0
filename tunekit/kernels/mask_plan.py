"""The format of a mask's plan, which no kernel's tile, causality or lengths bear on.

A plan covers each batch entry and query head along which the mask varies. A span is 128 keys. A cell is 16 keys of
16 queries, or of the one row of a mask that does not vary by query.

    cells  uint16 [batches][heads][spans][row_cells]
           bit c: cell c of the span has a visible score, one that is true or not -inf
           bit 8 + c: it has a masked score, one that is false or not 0
    bits   uint32 [batches][heads][spans][rows][4], for a boolean mask only
           key k of the span is bit k / 8 * 2 + k % 2 of word k / 2 % 4, as a matmul's accumulator holds it
    or else, for an additive mask, a second set like `cells`
           bit c: the cell has a score whose mask is not FAINT or below
           bit 8 + c: each of its rows has an ordinary score, whose mask is above ORDINARY

Masks hide keys with FAINT, the lowest fp16 number, or less. ORDINARY is -16,384. Beside an ordinary key, a faint one
has a weight of exactly 0 in fp32, as long as the row's scores lie within 49,000 of each other.

Keys and rows beyond the last set no flag and no bit.
"""

from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.problem import Spec

CELL, SPAN = 16, 128
_ALIGNMENT = 256


class PlanLayout(NamedTuple):
    batches: int
    heads: int
    rows: int
    spans: int
    boolean: bool

    @classmethod
    def of(cls, spec: Spec, call: Call) -> "PlanLayout":
        by_batch, by_head, by_row, _ = call.mask_strides
        batches, heads, rows = call.batch if by_batch else 1, call.heads if by_head else 1, call.seq if by_row else 1
        return cls(batches, heads, rows, ceil_div(call.kv_seq, SPAN), spec.mask == "bool")

    @property
    def row_cells(self) -> int:
        return ceil_div(self.rows, CELL)

    @property
    def bits_offset(self) -> int:
        return ceil_div(2 * self.batches * self.heads * self.spans * self.row_cells, _ALIGNMENT) * _ALIGNMENT

    @property
    def bytes(self) -> int:
        bits = 16 * self.batches * self.heads * self.spans * self.rows
        return self.bits_offset + (bits if self.boolean else self.bits_offset)
