"""The bits of a `BlockMask`'s partial blocks that a launch works out ahead: see common/mask_bits.cuh.j2."""

from collections.abc import Iterator
from typing import NamedTuple

from tunekit.kernels.block_mask import BlockMap
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.functions.program import program_of
from tunekit.kernels.mask_plan import SPAN
from tunekit.problem import Spec

STORE_THREADS = 64
_STORE_BLOCKS = 4096  # enough to fill a card
_UNIT = 256  # bytes
_SQUARE_BYTES = SPAN * SPAN // 8
_SPANS_FOR_EACH_READER = 4  # so the bits take at most a quarter of what an output of 128 columns does
_MOST_ELEMENTS = 2**31  # the kernels count slots and words in 32 bits


class StoredBits(NamedTuple):
    """Fields of `Params`. The last three are places in the plan, in units of 256 bytes."""

    stored_batches: int
    stored_heads: int
    stored_spans: int
    square_rows: int  # of all those batch entries and heads
    slots_at: int
    bits_at: int
    plan_end: int

    @classmethod
    def of(cls, spec: Spec, call: Call) -> "StoredBits":
        blocks = BlockMap.of(spec, call)
        reads = program_of(spec.mask_mod)[-1].arguments if spec.mask_mod else frozenset()
        batches = call.batch if "batch" in reads else blocks.batches
        heads = call.heads if "head" in reads else blocks.heads
        lines, places = (call.kv_seq, call.seq) if spec.backward else (call.seq, call.kv_seq)
        rows, spans = batches * heads * ceil_div(lines, SPAN), ceil_div(places, SPAN)

        readers = call.batch * call.heads // (batches * heads)
        stored = min(spans, _SPANS_FOR_EACH_READER * readers)
        repays_a_launch = readers > 1 and min(lines, places) >= SPAN and reads & {"query", "key"}
        if not repays_a_launch or rows * max(spans, stored * _SQUARE_BYTES // 4) >= _MOST_ELEMENTS:
            stored = 0
        slots_at = ceil_div(blocks.bytes, _UNIT)
        bits_at = slots_at + (ceil_div(4 * rows * spans, _UNIT) if stored else 0)
        return cls(batches, heads, stored, rows, slots_at, bits_at, bits_at + rows * stored * _SQUARE_BYTES // _UNIT)

    @property
    def store_grid(self) -> tuple[int, int, int]:
        return self.square_rows, min(self.stored_spans, ceil_div(_STORE_BLOCKS, self.square_rows), 32), 1

    @property
    def plan_bytes(self) -> int:
        return _UNIT * self.plan_end


def violations(spec: Spec, streamed: int) -> Iterator[str]:
    """`streamed` is the keys of a block, or in the backward pass its queries."""
    if spec.block_mask and SPAN % streamed:
        yield f"with a BlockMask, the blocks that pass a tile must divide {SPAN}, as a thread's bits are one word"
