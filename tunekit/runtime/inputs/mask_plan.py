"""A mask's plan, made by torch's own operations. kernels/mask_plan.py has the format."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunekit.kernels.call import ceil_div
from tunekit.kernels.mask_plan import CELL, FAINT, ORDINARY, SPAN, PlanLayout


def plan_in_torch(mask: Tensor) -> Tensor:
    """`mask` is (batches, heads, rows, keys), of size 1 on those of the first three along which it is broadcast."""
    batches, heads, rows, keys = mask.shape
    layout = PlanLayout(batches, heads, rows, ceil_div(keys, SPAN), mask.dtype == torch.bool)
    if layout.boolean:
        bits = _bytes(_in_bit_order(_spans(mask)).unflatten(-1, (-1, 8)))
        return _joined(layout, _flags(_in_any_row(mask), _in_any_row(~mask)), bits)
    above_faint, ordinary = ~(mask.float() <= FAINT), mask.float() > ORDINARY
    first = _flags(_in_any_row(mask != -math.inf), _in_any_row(mask != 0))
    second = _flags(_in_any_row(above_faint), _cells(ordinary, missing_row=True).all(-2))
    return _joined(layout, first, pad(second.flatten(), (0, layout.bits_offset - second.numel())))


def _in_bit_order(span: Tensor) -> Tensor:
    """With the last axis, a span's keys, in the order of their bits in the plan."""
    # A key's place in its span is (byte of the word, pair of bits in the byte, word, bit of the pair).
    by_word: Tensor = span.unflatten(-1, (4, 4, 4, 2)).movedim(-2, -4)
    return by_word.flatten(-4)


def _joined(layout: PlanLayout, cells: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([pad(cells.flatten(), (0, layout.bits_offset - cells.numel())), rest.flatten()])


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


def _flags(low: Tensor, high: Tensor) -> Tensor:
    return _bytes(torch.stack([low, high], -2))


def _bytes(bits: Tensor) -> Tensor:
    """Packs the last axis, of 8, with its first element as the lowest bit."""
    return (bits.to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)
