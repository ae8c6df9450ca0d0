"""Joining a forward kernel and a backward kernel for autograd."""

import math
from typing import Any

import torch
from torch import Tensor

from tunekit.kernels.tensors import GRADIENTS
from tunekit.runtime.backward import backward_op, learned_tensors, serve_backward
from tunekit.runtime.eligibility import DIFFERENTIABLE
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Result, Settings
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.schema import flattened


def with_gradients(forward: Plan, settings: Settings, *tensors: Any) -> Result:
    """Runs a plan that gives the LSE too, on operands that are laid out for it, which `settings` describe."""
    operands = Operands(*tensors)
    if settings.dropout_p:
        operands = with_dropout_seed(operands)
    out, lse = _Attention.apply(forward, operands, settings, *[getattr(operands, name) for name in DIFFERENTIABLE])
    return (out, lse) if settings.return_lse else out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, operands: Operands, settings: Settings, *_: Any) -> tuple[Tensor, Tensor]:
        out, lse = plan(*operands)
        save(ctx, operands, settings, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *map(gradients(ctx, d_out, d_lse).get, DIFFERENTIABLE)


def with_dropout_seed(operands: Operands) -> Operands:
    """Drawn on the device from torch's generator, so checkpointing draws it again and a graph's replay draws anew."""
    return operands._replace(dropout_seed=torch.randint(2**62, (2,), device=operands.q.device))


def save(ctx: Any, operands: Operands, settings: Settings, out: Tensor, lse: Tensor) -> None:
    ctx.settings = settings
    ctx.save_for_backward(*operands._replace(saved_out=out, saved_lse=lse))
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> dict[str, Tensor]:
    """By their names, of the operands that `save` has kept."""
    if d_out is None and d_lse is None:
        return {}
    saved = Operands(*ctx.saved_tensors)
    assert saved.saved_out is not None
    saved = saved._replace(d_out=torch.zeros_like(saved.saved_out) if d_out is None else d_out, d_lse=d_lse)
    operands = saved if saved.sinks is None else saved._replace(sinks=None)  # the LSE includes them
    learned = saved.mask is not None and saved.mask.requires_grad
    settings = ctx.settings._replace(mask_gradient=True) if learned else ctx.settings
    if torch.is_grad_enabled():  # a second derivative
        results = backward_op(*flattened(operands, settings))
    else:
        results = serve_backward(operands, settings, or_by_operator=True)
    found = dict(zip(GRADIENTS, results, strict=False))
    if learned:
        found["mask"] = results[-1]
    if captured := learned_tensors(operands, settings):
        parts = results[-1].split([tensor.numel() for tensor in captured.values()])
        found |= {name: part.view_as(tensor) for (name, tensor), part in zip(captured.items(), parts, strict=True)}
    return found if saved.sinks is None else found | {"sinks": _sinks_gradient(saved)}


def _sinks_gradient(operands: Any) -> Tensor:
    """-sum(exp(sink - LSE) * (D - dLSE)) over each head's rows, with D = rowsum(dO * O)."""
    lse: Tensor = operands.saved_lse
    takes_part = lse > -math.inf
    deltas = (operands.d_out.float() * operands.saved_out).sum(-1)
    if operands.q.ndim == 3:
        token = torch.arange(lse.shape[1], device=lse.device)
        takes_part = takes_part & (token >= operands.q_lengths[0]) & (token < operands.q_lengths[-1])
        deltas = deltas.transpose(0, 1)
    if operands.d_lse is not None:
        deltas = deltas - operands.d_lse
    terms = torch.where(takes_part, -torch.exp(operands.sinks[:, None] - lse) * deltas, 0)
    return terms.sum(-1).reshape(-1, lse.shape[-2]).sum(0)
