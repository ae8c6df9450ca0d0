"""Allowing in training what SDPA allows, where it saves other tensors for the backward pass than the kernels do.

SDPA saves no boolean mask, only the additive one that it makes of it. Its math back end saves none of the caller's
tensors, nor the output, and has a second derivative. So a program may write to those before `backward()`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.dispatch import route_of
from tunekit.runtime.inputs.layout import without_expansion
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.torch_private.sdpa_operator import math_backend, unpatched


def with_a_copy_of_the_mask(settings: Settings, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *_: None) -> Tensor:
    return _attend(settings, q, k, v, _copy(mask, torch.preserve_format))


def like_the_math_backend(
    settings: Settings, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *_: None
) -> Tensor:
    """The copies also change layouts. A mask whose keys are not contiguous, as T5's, would be copied in each pass."""
    copies = [_copy(tensor, torch.preserve_format) for tensor in (q, k, v)]
    if mask is not None:
        copies.append(_copy(mask, torch.contiguous_format))
    out = _attend(settings, *copies)
    if settings.dropout_p:  # the math back end cannot drop the kernel's weights again
        return out.clone(memory_format=torch.contiguous_format)
    return _TwiceDifferentiable.apply(settings, out, *copies)  # type: ignore[no-any-return]


def _attend(settings: Settings, *tensors: Tensor) -> Tensor:
    """The caller has counted the call, and the recorder has heard of it."""
    (_, _, run), operands = unpatched(route_of, tensors, settings)
    return run(*operands)  # type: ignore[no-any-return]


def _copy(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """Expanded axes stay expanded, unless each element needs a gradient of its own."""
    if tensor.requires_grad or 0 not in tensor.stride():
        return tensor.clone(memory_format=layout)
    return without_expansion(tensor).clone(memory_format=layout).expand_as(tensor)


class _TwiceDifferentiable(torch.autograd.Function):
    """A copy of a kernel's output. A backward pass that is itself recorded takes the math back end instead."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, out: Tensor, *tensors: Tensor) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*tensors)
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, d_out, *(None for _ in needed)
        tensors = ctx.saved_tensors
        learned = [tensor for tensor, is_needed in zip(tensors, needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(_by_math(ctx.settings, *tensors), learned, d_out, create_graph=True))
        return None, None, *(next(gradients) if is_needed else None for is_needed in needed)


def _by_math(settings: Settings, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    options = {"is_causal": settings.is_causal, "scale": settings.scale, "enable_gqa": settings.enable_gqa}
    return math_backend(q, k, v, mask, **options)[0]  # type: ignore[no-any-return]
