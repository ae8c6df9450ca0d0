"""A `BlockMask`'s lists: drawing them, and what they mean."""

from collections.abc import Callable

import torch
from torch import Tensor

from tunekit.kernels.call import ceil_div
from tunekit.kernels.tensors import BLOCK_LISTS
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings

_HIDDEN, _PARTIAL, _FULL = 0, 1, 2
_USUALLY_HIDDEN, _PARTIAL_SHARE = 0.25, 0.3  # of all blocks; of the visible ones


def draw_lists(problem: Problem, generator: torch.Generator) -> dict[str, Tensor]:
    """Blocks at random and in any order. As in torch's own lists, what lies beyond a count names further blocks."""
    p = problem
    assert p.block_mask
    shape = (*p.mask_shape[:2], *map(ceil_div, (p.seq, p.kv_seq), p.block_mask))
    visibility, kind, order = torch.rand((3, *shape), generator=generator, device=generator.device)
    visible = visibility >= (_USUALLY_HIDDEN if p.mask_hidden is None else p.mask_hidden)
    is_partial = kind < _PARTIAL_SHARE
    lists = []
    for listed in (visible & is_partial, visible & ~is_partial):
        lists += [listed.sum(-1, dtype=torch.int32), (order - 2 * listed).argsort(-1).int()]
    return dict(zip(BLOCK_LISTS, lists, strict=True))


def visible_by_lists(
    operands: Operands, settings: Settings, mask_mod: Callable[..., Tensor] | None
) -> Callable[..., Tensor]:
    """As a function like a mask_mod: full blocks show every score, and partial ones those that `mask_mod` allows."""
    rows, keys = settings.mask_rows, settings.mask_keys
    assert rows and keys
    batch, heads, seq, _ = operands.q.shape
    states = _states(operands, ceil_div(seq, rows), ceil_div(operands.k.shape[2], keys)).expand(batch, heads, -1, -1)

    def visible(entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        state = states[entry, head, query // rows, key // keys]
        if mask_mod is None:
            return state != _HIDDEN
        return torch.where(state == _PARTIAL, mask_mod(entry, head, query, key), state == _FULL)

    return visible


def _states(operands: Operands, rows: int, columns: int) -> Tensor:
    """Rows of blocks that the lists lack are hidden. What is not listed is written to a spare column."""
    assert operands.partial_counts is not None
    *slices, listed_rows = operands.partial_counts.shape
    states = operands.partial_counts.new_full((*slices, max(rows, listed_rows), columns + 1), _HIDDEN)
    lists = (
        (_PARTIAL, operands.partial_counts, operands.partial_blocks),
        (_FULL, operands.full_counts, operands.full_blocks),
    )
    for state, counts, blocks in lists:
        if counts is not None and blocks is not None:
            is_used = torch.arange(blocks.shape[-1], device=blocks.device) < counts[..., None]
            states.scatter_(-1, blocks.where(is_used & (blocks >= 0), columns).clamp(max=columns).long(), state)
    return states[..., :rows, :columns]
