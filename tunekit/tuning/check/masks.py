"""Masks of a given broadcast shape that hide a given share of the scores, as models' masks do."""

import math

import torch
from torch import Tensor

from tunekit.problem import Problem

_BISECTIONS = 20
_LEAST_TRIANGLE = 0.25  # a causal triangle that hides less than this is hardly one: the queries are few


def draw_mask(problem: Problem, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """An additive mask is a normal bias, and -inf where it hides.

    With neither `mask_axes` nor `mask_hidden` nothing is known of the mask, and one score in six is hidden at random.
    """
    p, device, shape = problem, generator.device, problem.mask_shape

    def bias() -> Tensor:
        return torch.empty(shape, dtype=torch.float32 if p.mask == "additive_fp32" else dtype, device=device).normal_(
            generator=generator
        )

    if p.mask_axes is None and p.mask_hidden is None:
        noise = bias()
        return noise > -1 if p.mask == "bool" else noise.masked_fill_(noise < -1, -math.inf)
    first, end = (bound.to(device) for bound in _visible_keys(shape, p.mask_hidden or 0.0))
    key = torch.arange(shape[-1], device=device)
    visible = (key >= first) & (key < end)
    return visible if p.mask == "bool" else bias().masked_fill_(~visible, -math.inf)


def _visible_keys(shape: tuple[int, ...], hidden: float) -> tuple[Tensor, Tensor]:
    """The first key that each row sees and the end of those that it sees, both (batch, heads, rows, 1)."""
    low, high = 0.0, 2.0 * shape[0] * shape[1]
    row, keys = torch.arange(shape[2]).view(-1, 1), shape[3]
    diagonal = (row + keys - shape[2]).clamp(min=0)
    triangle = 1 - float((diagonal + 1).double().mean()) / keys
    causal = _LEAST_TRIANGLE <= triangle <= hidden + 0.01

    def bounds(padding: float) -> tuple[Tensor, Tensor]:
        """Padding grows evenly along the batch: on the left of a causal mask, and otherwise on the right."""
        slices = shape[0] * shape[1]
        shares = (padding * (torch.arange(slices) + 0.5) / slices).clamp(max=1).view(*shape[:2], 1, 1)
        if keys == 1:  # such a mask hides whole rows
            end = (row + 0.5 < (1 - shares) * shape[2]).long()
            return torch.zeros_like(end), end
        padded = (shares * (keys - 1)).round().long().expand(-1, -1, shape[2], -1)
        if causal:
            return torch.minimum(padded, diagonal), (diagonal + 1).expand_as(padded)
        return torch.zeros_like(padded), keys - padded

    for _ in range(_BISECTIONS + shape[0].bit_length() if hidden else 0):
        middle = (low + high) / 2
        first, end = bounds(middle)
        if 1 - float((end - first).double().mean()) / keys <= hidden:
            low = middle
        else:
            high = middle
    return bounds(low)
