"""The plan of a `BlockMask`, in the format of kernels/mask_plan.py. No kernel is compiled for it.

The mask's function is evaluated only in the tiles of 128 x 128 scores that its blocks leave undecided. The time goes
to launching torch's operations and to passes over those scores, so both are kept few.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.kernels.call import ceil_div
from tunekit.kernels.functions.program import parse
from tunekit.kernels.mask_plan import CELL, SPAN, PlanLayout
from tunekit.runtime.flex.evaluate import evaluate
from tunekit.runtime.inputs.mask_plan import in_bit_order, joined

_HIDDEN, _PARTIAL, _FULL = 0, 1, 2
_HIDDEN_CELLS, _FULL_CELLS = -0x0100, 0x00FF  # a span's flags, as an int16
_TILES_AT_ONCE = 4096  # a temporary of 32-bit values then takes 256 MB
_FOUR_TRUE = 0x01010101  # four booleans, read as an int32
_GATHER_BITS = 0x0102040810204080  # times eight booleans read as an int64, it moves the n-th to bit n of the top byte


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


def make_mask_plan(blocks: Blocks, *, may_synchronise: bool) -> Tensor:
    """Finding the undecided tiles takes one synchronisation. Without it, every tile is evaluated."""
    blocks = blocks._replace(tensors=[tensor.contiguous() for tensor in blocks.tensors])
    layout = blocks.layout
    states = _block_states(blocks)
    full, undecided = _tile_states(blocks, states)
    tiles = undecided.nonzero() if may_synchronise else _every_index(undecided)
    all_are_partial = may_synchronise and all(size % SPAN == 0 for size in (*blocks.block_size, *blocks.shape[2:]))

    evaluated = []
    for first in range(0, len(tiles), _TILES_AT_ONCE):
        chunk = tiles[first : first + _TILES_AT_ONCE]
        visible, unmasked = _scores(blocks, None if all_are_partial else states, chunk)
        evaluated.append((chunk.unbind(1), _cell_flags(visible, unmasked), _packed(visible).view(torch.int64)))

    plan, cells, bits = _decided_plan(layout, full)  # launched while the GPU is busy with the scores
    for places, own_cells, own_bits in evaluated:
        cells[places] = own_cells
        bits[places] = own_bits
    if layout.rows % SPAN == 0:
        return plan
    cells = cells.flatten(3, 4)[:, :, :, : layout.row_cells]
    bits = bits.flatten(3, 4)[:, :, :, : layout.rows]
    return joined(layout, cells.view(torch.uint8), bits.view(torch.uint8))


def _block_states(blocks: Blocks) -> Tensor:
    """(batches, heads, row blocks, key blocks). Rows of blocks that the lists lack are hidden."""
    batches, heads, *lengths = blocks.shape
    rows, columns = map(ceil_div, lengths, blocks.block_size)
    *outer, listed_rows = blocks.lists[0].shape
    states = blocks.lists[0].new_zeros((*outer, max(rows, listed_rows), columns + 1), dtype=torch.uint8)
    for state, counts, indices in zip((_PARTIAL, _FULL), blocks.lists[::2], blocks.lists[1::2], strict=False):
        is_unused = torch.arange(indices.shape[-1], device=indices.device) >= counts[..., None]
        states.scatter_(-1, indices.clamp(0, columns).masked_fill_(is_unused, columns).long(), state)
    return states[..., :rows, :columns].expand(batches, heads, rows, columns)


def _tile_states(blocks: Blocks, states: Tensor) -> tuple[Tensor, Tensor]:
    """Which tiles are full, and which undecided, both as (batches, heads, spans, tiles of rows)."""
    rows, keys = blocks.shape[2:]
    if tuple(blocks.block_size) == (SPAN, SPAN):
        least = most = states.mT
    else:
        of_rows = _blocks_of_tiles(rows, blocks.block_size[0], states.device)
        of_keys = _blocks_of_tiles(keys, blocks.block_size[1], states.device)
        overlapped = states[:, :, of_rows[None, :, :, None], of_keys[:, None, None, :]].flatten(-2)
        least, most = overlapped.aminmax(dim=-1)
    full = least == _FULL
    undecided = (most != _HIDDEN) ^ full
    if keys % SPAN:  # nothing beyond the last key or row may be flagged
        undecided[:, :, -1].fill_(True)
    if rows % SPAN:
        undecided[:, :, :, -1].fill_(True)
    return full, undecided


def _blocks_of_tiles(length: int, block: int, device: torch.device) -> Tensor:
    """For each tile along an axis, the blocks that it overlaps, some of them perhaps twice."""
    samples = [0] if block % SPAN == 0 else [*range(0, SPAN, block), SPAN - 1]
    offsets = (torch.arange(len(samples), device=device) * min(block, SPAN)).clamp(max=SPAN - 1)
    places = torch.arange(0, length, SPAN, device=device)[:, None] + offsets
    return places.clamp(max=length - 1) // block


def _decided_plan(layout: PlanLayout, full: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The plan if each tile were whole, and either full or hidden. Then views of each tile's cells and bits in it."""
    whole = layout._replace(rows=full.shape[-1] * SPAN)
    plan = full.new_zeros(whole.bytes, dtype=torch.uint8)
    cells = plan.view(torch.int16)[: full.numel() * SPAN // CELL].view(*full.shape, SPAN // CELL)
    bits = plan[whole.bits_offset :].view(torch.int64).view(*full.shape, SPAN, SPAN // 64)
    cells.fill_(_HIDDEN_CELLS).masked_fill_(full[..., None], _FULL_CELLS)
    bits.masked_fill_(full[..., None, None], -1)
    return plan, cells, bits


def _every_index(tensor: Tensor) -> Tensor:
    """What `nonzero` would give for a tensor with no zero."""
    return torch.cartesian_prod(*[torch.arange(size, device=tensor.device) for size in tensor.shape])


def _scores(blocks: Blocks, states: Tensor | None, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Which scores of these tiles are visible, and which are so or do not exist.

    Both are (tiles, SPAN, SPAN), with the keys in the order of the plan's bits. With no `states`, each tile is
    whole and lies in one partial block.
    """
    (rows, keys), (block_rows, block_keys) = blocks.shape[2:], blocks.block_size
    batch, head, span, row_tile = tiles.int()[:, :, None, None].unbind(1)
    within = torch.arange(SPAN, dtype=torch.int32, device=tiles.device)
    query = within[:, None].add(row_tile, alpha=SPAN)
    key = in_bit_order(within).add(span, alpha=SPAN)
    exists = None
    if rows % SPAN or keys % SPAN:
        exists = (query < rows) & (key < keys)
        query, key = query.clamp(max=rows - 1), key.clamp(max=keys - 1)

    no_score = torch.zeros((), device=tiles.device)
    allowed = evaluate(parse(blocks.text), blocks.numbers, blocks.tensors, no_score, batch, head, query, key)
    allowed = allowed.expand(len(tiles), SPAN, SPAN)
    if states is not None:
        row_block = (query[:, :1] if block_rows % SPAN == 0 else query) // block_rows
        key_block = (key[:, :, :1] if block_keys % SPAN == 0 else key) // block_keys
        state = states[batch, head, row_block, key_block]
        allowed = torch.where(state == _PARTIAL, allowed, state == _FULL)
    visible = allowed.contiguous()
    return (visible, visible) if exists is None else (visible & exists, visible | ~exists)


def _cell_flags(visible: Tensor, unmasked: Tensor) -> Tensor:
    """(tiles, cells of rows). In bit order, each of a row's four words has four keys of each cell in turn."""
    by_cell = (-1, SPAN // CELL, CELL * 4, SPAN // CELL)
    has_visible = visible.view(torch.int32).view(by_cell).amax(2) != 0
    has_masked = unmasked.view(torch.int32).view(by_cell).amin(2) != _FOUR_TRUE
    return _packed(torch.cat([has_visible, has_masked], -1)).view(torch.int16).squeeze(-1)


def _packed(booleans: Tensor) -> Tensor:
    """Eight of the last axis to a byte, with the first as the lowest bit."""
    products = booleans.view(torch.int64) * _GATHER_BITS
    return products.view(torch.uint8)[..., 7::8].contiguous()
