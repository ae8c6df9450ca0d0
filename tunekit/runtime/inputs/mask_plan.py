"""A boolean mask's plan, made by torch's own operations. kernels/mask_plan.py has the format."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunekit.kernels.call import ceil_div
from tunekit.kernels.mask_plan import CELL, SPAN, PlanLayout


def plan_in_torch(mask: Tensor) -> Tensor:
    """`mask` is (batches, heads, rows, keys), of size 1 on those of the first three along which it is broadcast."""
    batches, heads, rows, keys = mask.shape
    layout = PlanLayout(batches, heads, rows, ceil_div(keys, SPAN), boolean=True)
    cells = _bytes(torch.stack([_in_any_row(mask), _in_any_row(~mask)], -2)).flatten()
    bits = _bytes(_in_bit_order(_spans(mask)).unflatten(-1, (-1, 8))).flatten()
    return torch.cat([pad(cells, (0, layout.bits_offset - cells.numel())), bits])


def _in_bit_order(span: Tensor) -> Tensor:
    """With the last axis, a span's keys, in the order of their bits in the plan."""
    # A key's place in its span is (byte of the word, pair of bits in the byte, word, bit of the pair).
    by_word: Tensor = span.unflatten(-1, (4, 4, 4, 2)).movedim(-2, -4)
    return by_word.flatten(-4)


def _spans(scores: Tensor) -> Tensor:
    """As (batches, heads, spans, rows, SPAN)."""
    spans: Tensor = pad(scores, (0, -scores.shape[3] % SPAN)).unflatten(3, (-1, SPAN))
    return spans.transpose(2, 3)


def _in_any_row(scores: Tensor) -> Tensor:
    """Whether a cell has any: (batches, heads, spans, row cells, cell of the span)."""
    rows = _spans(scores).unflatten(4, (-1, CELL)).any(-1)
    cells: Tensor = pad(rows, (0, 0, 0, -scores.shape[2] % CELL)).unflatten(3, (-1, CELL))
    return cells.any(-2)


def _bytes(bits: Tensor) -> Tensor:
    """Packs the last axis, of 8, with its first element as the lowest bit."""
    return (bits.to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)
