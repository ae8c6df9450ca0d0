"""Internal: a mask's plan, made by torch's own operations. kernels/mask_plan.py has the format."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunekit.kernels.call import ceil_div
from tunekit.kernels.mask_plan import CELL, FAINT, SPAN, PlanLayout


def plan_in_torch(mask: Tensor) -> Tensor:
    """`mask` is (batches, heads, rows, keys), of size 1 on those of the first three along which it is broadcast."""
    batches, heads, rows, keys = mask.shape
    layout = PlanLayout(batches, heads, rows, ceil_div(keys, SPAN), mask.dtype == torch.bool)
    visible, masked = (mask, ~mask) if layout.boolean else (mask != -math.inf, mask != 0)
    first = _flags(layout, _in_any_row(visible), _in_any_row(masked))
    if not layout.boolean:
        ordinary = ~(mask.float() <= FAINT)
        return torch.cat([first, _flags(layout, _in_any_row(ordinary), _cells(ordinary, missing_row=True).all(-2))])
    # A key's place in its span is (byte of the word, pair of bits in the byte, word, bit of the pair).
    by_word = _spans(visible).unflatten(-1, (4, 4, 4, 2)).movedim(-2, -4)
    return torch.cat([first, _bytes(by_word.flatten(-2)).flatten()])


def _spans(scores: Tensor) -> Tensor:
    """As (batches, heads, spans, rows, SPAN)."""
    spans: Tensor = pad(scores, (0, -scores.shape[3] % SPAN)).unflatten(3, (-1, SPAN))
    return spans.transpose(2, 3)


def _cells(scores: Tensor, missing_row: bool) -> Tensor:
    """Whether each row of a cell has any: (batches, heads, spans, row cells, row in the cell, cell of the span)."""
    rows = _spans(scores).unflatten(4, (-1, CELL)).any(-1)
    cells: Tensor = pad(rows, (0, 0, 0, -scores.shape[2] % CELL), value=missing_row).unflatten(3, (-1, CELL))
    return cells


def _in_any_row(scores: Tensor) -> Tensor:
    return _cells(scores, missing_row=False).any(-2)


def _flags(layout: PlanLayout, low: Tensor, high: Tensor) -> Tensor:
    flags = _bytes(torch.stack([low, high], -2)).flatten()
    return pad(flags, (0, layout.bits_offset - len(flags)))


def _bytes(bits: Tensor) -> Tensor:
    """Packs the last axis, of 8, with its first element as the lowest bit."""
    return (bits.to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)
