"""Joining a forward kernel and a backward kernel for autograd."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Result, Settings
from tunekit.runtime.launch.plan import Plan

Gradients = tuple[Tensor, Tensor, Tensor]  # dQ, dK and dV
Backward = Callable[[Operands, Settings], Gradients]
DIFFERENTIABLE = ("q", "k", "v", "sinks")


@dataclass(frozen=True)
class Training:
    """Runs like a plan, on operands that are laid out for kernels, and gives results that have gradients."""

    forward: Plan  # gives the LSE too
    backward: Backward
    settings: Settings  # those that describe the laid-out operands

    def __call__(self, *tensors: Any) -> Result:
        operands = Operands(*tensors)
        if self.settings.dropout_p:
            operands = with_dropout_seed(operands)
        out, lse = _Attention.apply(self, operands, operands.q, operands.k, operands.v, operands.sinks)
        return (out, lse) if self.settings.return_lse else out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: Training, operands: Operands, *differentiable: Any) -> tuple[Tensor, Tensor]:
        out, lse = training.forward(*operands)
        ctx.training = training
        save(ctx, operands, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        found = gradients(ctx, d_out, d_lse, ctx.training.backward, ctx.training.settings)
        return None, None, *(found.get(name) for name in DIFFERENTIABLE)


def with_dropout_seed(operands: Operands) -> Operands:
    """Drawn on the device from torch's generator, so checkpointing draws it again and a graph's replay draws anew."""
    return operands._replace(dropout_seed=torch.randint(2**62, (2,), device=operands.q.device))


def save(ctx: Any, operands: Operands, out: Tensor, lse: Tensor) -> None:
    ctx.save_for_backward(*operands._replace(saved_out=out, saved_lse=lse))
    ctx.set_materialize_grads(False)


def gradients(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, backward: Backward, settings: Settings
) -> dict[str, Tensor]:
    """By the names in `DIFFERENTIABLE`, of the operands that `save` has kept."""
    saved = Operands(*ctx.saved_tensors)
    assert saved.saved_out is not None
    if d_out is None:
        d_out = torch.zeros_like(saved.saved_out)
    operands = saved._replace(d_out=d_out, d_lse=d_lse)
    dq, dk, dv = backward(operands._replace(sinks=None), settings)  # the LSE includes the sinks
    if saved.sinks is None:
        return {"q": dq, "k": dk, "v": dv}
    return {"q": dq, "k": dk, "v": dv, "sinks": _sinks_gradient(operands)}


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
