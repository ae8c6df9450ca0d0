"""Internal: the plan of a `BlockMask`, in the format of kernels/mask_plan.py. No kernel is compiled for it.

The mask's function is evaluated only in the tiles of 128 x 128 scores that its blocks leave undecided.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunekit.kernels.call import ceil_div
from tunekit.kernels.functions.program import parse
from tunekit.kernels.mask_plan import CELL, SPAN, PlanLayout
from tunekit.runtime.flex.evaluate import evaluate
from tunekit.runtime.inputs.mask_plan import boolean_parts, joined

_HIDDEN, _PARTIAL, _FULL = 0, 1, 2
_TILES_AT_ONCE = 4096  # a temporary of 32-bit values then takes 256 MB


class Blocks(NamedTuple):
    """A `BlockMask` with its function traced, for scores of this shape."""

    lists: Sequence[Tensor]  # the counts and indices of the partial blocks, and then those of the full ones, if any
    tensors: Sequence[Tensor]  # these three as in `Traced`
    numbers: Sequence[Any]
    text: str
    block_size: Sequence[int]
    shape: Sequence[int]  # batch entries and heads, or 1 where they are all alike; then queries and keys

    @property
    def layout(self) -> PlanLayout:
        batches, heads, rows, keys = self.shape
        return PlanLayout(batches, heads, rows, (keys + SPAN - 1) // SPAN, boolean=True)


def make_plan(blocks: Blocks, *, may_synchronise: bool) -> Tensor:
    """Finding the undecided tiles takes one synchronisation. Without it, every tile is evaluated."""
    layout, device = blocks.layout, blocks.lists[0].device
    states = _block_states(blocks)
    full, undecided = _tile_states(blocks, states)
    cells = torch.zeros((*full.shape, SPAN // CELL, 2), dtype=torch.uint8, device=device)
    all_or_none = full.to(torch.uint8) * 255
    cells[..., 0] = all_or_none[..., None]
    cells[..., 1] = ~all_or_none[..., None]
    bits = all_or_none[..., None, None].repeat(1, 1, 1, 1, SPAN, SPAN // 8)

    tiles = undecided.flatten().nonzero()[:, 0] if may_synchronise else torch.arange(full.numel(), device=device)
    for first in range(0, len(tiles), _TILES_AT_ONCE):
        chunk = tiles[first : first + _TILES_AT_ONCE]
        own_cells, own_bits = boolean_parts(*_visible_and_masked(blocks, states, chunk, full.shape))
        cells.flatten(0, 3)[chunk] = own_cells[:, 0, 0]
        bits.flatten(0, 3)[chunk] = own_bits[:, 0, 0]
    return joined(layout, cells.flatten(3, 4)[:, :, :, : layout.row_cells], bits.flatten(3, 4)[:, :, :, : layout.rows])


def _block_states(blocks: Blocks) -> Tensor:
    """(batches, heads, row blocks, key blocks). Rows of blocks that the lists lack are hidden."""
    batches, heads, *lengths = blocks.shape
    rows, columns = map(ceil_div, lengths, blocks.block_size)
    states = blocks.lists[0].new_zeros((*blocks.lists[0].shape, columns + 1), dtype=torch.uint8)
    for state, counts, indices in zip((_PARTIAL, _FULL), blocks.lists[::2], blocks.lists[1::2], strict=False):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        states.scatter_(-1, torch.where(is_listed, indices.clamp(0, columns), columns).long(), state)
    return pad(states, (0, -1, 0, rows - states.shape[-2])).expand(batches, heads, rows, columns)


def _tile_states(blocks: Blocks, states: Tensor) -> tuple[Tensor, Tensor]:
    """Which tiles are full, and which undecided, both as (batches, heads, spans, tiles of rows)."""
    rows, keys = blocks.shape[2:]
    of_rows = _blocks_of_tiles(rows, blocks.block_size[0], states.device)
    of_keys = _blocks_of_tiles(keys, blocks.block_size[1], states.device)
    overlapped = states[:, :, of_rows[None, :, :, None], of_keys[:, None, None, :]].flatten(-2)
    least, most = overlapped.aminmax(dim=-1)
    full = least == _FULL
    undecided = (most != _HIDDEN) & ~full
    undecided[:, :, keys // SPAN :].fill_(True)  # nothing beyond the last key or row may be flagged
    undecided[:, :, :, rows // SPAN :].fill_(True)
    return full.contiguous(), undecided


def _blocks_of_tiles(length: int, block: int, device: torch.device) -> Tensor:
    """For each tile along an axis, the blocks that it overlaps, some of them perhaps twice."""
    samples = [0] if block % SPAN == 0 else [*range(0, SPAN, block), SPAN - 1]
    offsets = (torch.arange(len(samples), device=device) * min(block, SPAN)).clamp(max=SPAN - 1)
    places = torch.arange(0, length, SPAN, device=device)[:, None] + offsets
    return places.clamp(max=length - 1) // block


def _visible_and_masked(blocks: Blocks, states: Tensor, tiles: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The scores of these tiles, each as (tiles, 1, SPAN, SPAN)."""
    (rows, keys), (block_rows, block_keys) = blocks.shape[2:], blocks.block_size
    _, heads, spans, row_tiles = grid
    tile = tiles.view(-1, 1, 1, 1).int()
    plane, within = tile // (spans * row_tiles), torch.arange(SPAN, dtype=torch.int32, device=tiles.device)
    batch, head = plane // heads, plane % heads
    query, key = tile % row_tiles * SPAN + within[:, None], tile // row_tiles % spans * SPAN + within
    exists = (query < rows) & (key < keys)
    query, key = query.clamp(max=rows - 1), key.clamp(max=keys - 1)

    no_score = torch.zeros((), device=tiles.device)
    allowed = evaluate(parse(blocks.text), blocks.numbers, blocks.tensors, no_score, batch, head, query, key)
    row_block = (query[:, :, :1] if block_rows % SPAN == 0 else query) // block_rows
    key_block = (key[..., :1] if block_keys % SPAN == 0 else key) // block_keys
    state = states[batch, head, row_block, key_block]
    visible = ((state == _FULL) | ((state == _PARTIAL) & allowed)) & exists
    return visible, visible ^ exists
