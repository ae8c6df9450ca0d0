"""Internal: a mask's plan, made by torch's own operations. kernels/mask_plan.py has the format."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunekit.kernels.call import ceil_div
from tunekit.kernels.mask_plan import CELL, SPAN, PlanLayout


def plan_in_torch(mask: Tensor) -> Tensor:
    """`mask` is (batches, heads, rows, keys), of size 1 on those of the first three along which it is broadcast."""
    batches, heads, rows, keys = mask.shape
    layout = PlanLayout(batches, heads, rows, ceil_div(keys, SPAN), mask.dtype == torch.bool)
    visible, masked = (mask, ~mask) if layout.boolean else (mask != -math.inf, mask != 0)
    flags = torch.stack([_cell_flags(visible), _cell_flags(masked)], -1).flatten()
    parts = [pad(flags, (0, layout.bits_offset - len(flags)))]
    if layout.boolean:
        # A key's place in its span is (byte of the word, pair of bits in the byte, word, bit of the pair).
        by_word = _spans(visible).unflatten(-1, (4, 4, 4, 2)).movedim(-2, -4)
        parts.append(_bytes(by_word.flatten(-2)).flatten())
    return torch.cat(parts)


def _spans(scores: Tensor) -> Tensor:
    """As (batches, heads, spans, rows, SPAN)."""
    spans: Tensor = pad(scores, (0, -scores.shape[3] % SPAN)).unflatten(3, (-1, SPAN))
    return spans.transpose(2, 3)


def _cell_flags(scores: Tensor) -> Tensor:
    whole_cells = pad(scores, (0, 0, 0, -scores.shape[2] % CELL))
    cells = _spans(whole_cells).unflatten(4, (-1, CELL)).unflatten(3, (-1, CELL))
    return _bytes(cells.any(-1).any(-2))


def _bytes(bits: Tensor) -> Tensor:
    """Packs the last axis, of 8, with its first element as the lowest bit."""
    return (bits.to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)
