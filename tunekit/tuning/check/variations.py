"""Changes to drawn inputs that the same binary must serve, and that no `Problem` can name.

A variation is the function of its name. Each leaves alone a call that lacks what it changes, so any of them can be
applied to any call. They stand in an order in which they combine.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.inputs.mask_plan import plan_in_torch
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.tuning.check.isolated import copy_into

Inputs = tuple[Operands, Settings]
_SPARE_ROWS = 7


def larger_scale(operands: Operands, settings: Settings) -> Inputs:
    return operands, settings._replace(scale=1.7 * settings.scale)


def negative_scale(operands: Operands, settings: Settings) -> Inputs:
    return operands, settings._replace(scale=-settings.scale)


def zero_scale(operands: Operands, settings: Settings) -> Inputs:
    return operands, settings._replace(scale=0.0)


def patchy_mask(operands: Operands, settings: Settings) -> Inputs:
    """Squares that are wholly hidden, wholly visible or noise; one lone hidden score; and a row that sees nothing."""
    if (mask := operands.mask) is None:
        return operands, settings
    generator = torch.Generator().manual_seed(mask.numel())
    side = 128 if mask.shape[3] > 256 else 32
    row, key = (torch.arange(size) // side for size in mask.shape[2:])
    square = torch.randint(3, (*mask.shape[:2], int(row[-1]) + 1, int(key[-1]) + 1), generator=generator)
    square[..., 0, 0], square[..., -1, -1] = 1, 2  # so that not all is hidden
    kind = square[:, :, row[:, None], key]
    visible = (kind == 1) | ((kind == 2) & (torch.rand(mask.shape, generator=generator) < 0.7))
    visible[..., -1, mask.shape[3] // 2] = False
    visible[..., 1:2, :] = False
    if mask.dtype == torch.bool:
        return operands._replace(mask=visible.to(mask.device)), settings
    bias = torch.randn(mask.shape, generator=generator).masked_fill_(kind == 1, 0).masked_fill_(~visible, -math.inf)
    return operands._replace(mask=bias.to(mask)), settings


def slopes_by_entry(operands: Operands, settings: Settings) -> Inputs:
    if operands.alibi_slopes is None or operands.q.dim() == 3:
        return operands, settings
    factors = torch.linspace(1, -0.1, len(operands.q), device=operands.q.device)
    return operands._replace(alibi_slopes=factors[:, None] * operands.alibi_slopes), settings


def low_scores(operands: Operands, settings: Settings) -> Inputs:
    """Near -120, so that exp(0 - LSE) overflows for a zero-filled key beyond the end."""
    if operands.k.itemsize > 1 and settings.scale:
        operands.q[..., 0], operands.k[..., 0] = 32, -120 / 32 / settings.scale
    return operands, settings


def huge_scores(operands: Operands, settings: Settings) -> Inputs:
    """In the billions. Q and K are small whole numbers and nothing is added, so rounding changes no ranking."""
    generator = torch.Generator().manual_seed(0)
    for tensor in (operands.q, operands.k):
        tensor.copy_(torch.randint(-2, 3, tensor.shape, generator=generator).float())
    if operands.alibi_slopes is not None:
        operands.alibi_slopes.zero_()
    if operands.mask is not None and operands.mask.is_floating_point():
        operands.mask.masked_fill_(operands.mask.isfinite(), 0)
    unit = math.prod(float(scale.max()) for scale in (operands.q_scale, operands.k_scale) if scale is not None)
    return operands, settings._replace(scale=1.1e9 / unit)


def fewer_operands(operands: Operands, settings: Settings) -> Inputs:
    """A padded batch with no `q_lengths`; no scale for Q; and one scale for all heads of K and of V."""
    if operands.q.dim() == 4 and operands.kv_lengths is not None:
        operands = _without_padding(operands, "q", "d_out")._replace(q_lengths=None)
    if operands.q_scale is not None:
        settings = settings._replace(scale=settings.scale * float(operands.q_scale[0]))
    k_scale, v_scale = (None if scale is None else scale[:1] for scale in (operands.k_scale, operands.v_scale))
    return operands._replace(q_scale=None, k_scale=k_scale, v_scale=v_scale), settings


def no_key_lengths(operands: Operands, settings: Settings) -> Inputs:
    if operands.q.dim() == 4 and operands.q_lengths is not None:
        operands = _without_padding(operands, "k", "v")._replace(kv_lengths=None)
    return operands, settings


def spare_rows(operands: Operands, settings: Settings) -> Inputs:
    """Packed tensors go on beyond their last sequence, with NaN."""
    if operands.q_lengths is None:
        return operands, settings

    def longer(tensor: Tensor) -> Tensor:
        spare = tensor.new_empty((_SPARE_ROWS, *tensor.shape[1:])).view(torch.uint8).fill_(0xFF)
        return torch.cat([tensor.view(torch.uint8), spare]).view(tensor.dtype)

    return _changed(operands, lambda x: longer(x) if x.dim() == 3 else x, "q", "k", "v", "d_out"), settings


def freed_pages(operands: Operands, settings: Settings) -> Inputs:
    """The pages that lie wholly before every query's window hold NaN."""
    table, keys = operands.page_table, operands.kv_lengths
    if table is None or keys is None or settings.window_left is None or settings.max_seqlens is None:
        return operands, settings
    if settings.shared_prefix:  # another request may still see them
        return operands, settings
    page_end = torch.arange(1, table.shape[1] + 1, device=table.device) * operands.k.shape[1]
    freed = table[page_end <= (keys - settings.max_seqlens[0] - settings.window_left)[:, None]]
    for pool in (operands.k, operands.v):
        pool.view(torch.uint8)[freed] = 0xFF
    return operands, settings


def lse_gradient(operands: Operands, settings: Settings) -> Inputs:
    if operands.d_out is None:
        return operands, settings
    shape = operands.q.shape[:-1]
    d_lse = torch.randn(shape[::-1] if len(shape) == 2 else shape, generator=torch.Generator().manual_seed(0))
    return operands._replace(d_lse=d_lse.to(operands.q.device)), settings


def fp32_mask(operands: Operands, settings: Settings) -> Inputs:
    """The one change that calls for another binary."""
    return _changed(operands, lambda mask: mask.float() * 1.001 if mask.is_floating_point() else mask, "mask"), settings


def transposed_mask(operands: Operands, settings: Settings) -> Inputs:
    return _changed(operands, lambda mask: mask.mT.contiguous().mT, "mask"), settings


def gaps(operands: Operands, settings: Settings) -> Inputs:
    """Slices of larger tensors, each with strides of its own. A mask's rows and a page table's lose their alignment."""
    for gap, name in enumerate(("q", "k", "v", "d_out"), 1):
        operands = _changed(operands, lambda x, gap=gap: _spaced(x, gap * ALIGNMENT // x.itemsize), name)  # type: ignore[misc]
    return _changed(operands, lambda tensor: _spaced(tensor, 3), "mask", "page_table"), settings


def broadcast(operands: Operands, settings: Settings) -> Inputs:
    """Strides of 0: V over its heads and, where no lengths differ, K over the batch and dO over its rows.

    A learned mask is expanded over the batch, which leaves its gradient whole.
    """

    def over(axis: int) -> Callable[[Tensor], Tensor]:
        return lambda tensor: tensor.narrow(axis, 0, 1).expand_as(tensor)

    operands = _changed(operands, over(1 if operands.page_table is None else 2), "v")
    if settings.mask_gradient:
        operands = _changed(operands, over(0), "mask")
    if operands.q_lengths is None and operands.kv_lengths is None:
        operands = _changed(_changed(operands, over(0), "k"), over(2), "d_out")
    return operands, settings


def planned_mask(operands: Operands, settings: Settings) -> Inputs:
    """A boolean mask's plan is made beforehand, as for all the layers of a model."""
    if operands.mask is None or operands.mask.dtype != torch.bool:
        return operands, settings
    stored = operands.mask if operands.mask.stride(0) else operands.mask[:1]
    plan = plan_in_torch(stored.expand(-1, -1, -1, operands.k.shape[2]))
    return operands._replace(mask_plan=plan), settings


def no_full_lists(operands: Operands, settings: Settings) -> Inputs:
    """A `BlockMask` with only partial blocks: those that were full."""
    partial = operands._replace(partial_counts=operands.full_counts, partial_blocks=operands.full_blocks)
    return partial._replace(full_counts=None, full_blocks=None), settings


def _changed(operands: Operands, change: Callable[[Tensor], Tensor], *names: str) -> Operands:
    present = {name: tensor for name in names if (tensor := getattr(operands, name)) is not None}
    return operands._replace(**{name: change(tensor) for name, tensor in present.items()})


def _without_padding(operands: Operands, *names: str) -> Operands:
    return _changed(operands, lambda tensor: tensor.float().nan_to_num(1).to(tensor.dtype), *names)


def _spaced(tensor: Tensor, gap: int) -> Tensor:
    """A copy with its axes in the same order, and `gap` elements after each run along every axis but the innermost."""
    strides, step = [0] * tensor.dim(), 1
    for axis in sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis)):
        strides[axis] = step
        step = step * tensor.shape[axis] + gap
    return copy_into(tensor.new_empty_strided(tensor.shape, strides), tensor)
