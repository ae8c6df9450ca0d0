"""The calls that torch's own `flex_attention` serves, behind a guard for rows whose scores are all huge.

Its kernels overflow on the lowest finite score. Its backward pass rebuilds the weights from an fp32 LSE, in which a
huge row has lost its sum.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention as torch_flex

from tunekit.runtime.eligibility import why_only_pytorch_can
from tunekit.runtime.fallback import SCORES_VANISH, may_be_nonzero, where_huge
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.torch_private import flex_function

ScoreMod = Callable[..., Tensor]
_LOWEST = -(2.0**126)  # stays finite in base 2
_LSE_ERROR = 2.0**-21  # relative, from its way through base 2


class FlexCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: ScoreMod | None = None
    block_mask: torch_flex.BlockMask | None = None
    scale: float | None = None
    enable_gqa: bool = False
    return_lse: bool = False
    kernel_options: Any = None  # for torch's own kernel
    return_aux: Any = None

    def result(self, out: Tensor, lse: Tensor, max_scores: Tensor | None = None) -> Any:
        """In the form that these arguments ask for."""
        if self.return_aux is not None:
            return out, torch_flex.AuxOutput(lse if self.return_aux.lse else None, max_scores)
        return (out, lse) if self.return_lse else out


def by_torch(arguments: FlexCall) -> Any:
    score_mod, aux = arguments.score_mod, arguments.return_aux
    if score_mod is None or not _can_be_guarded(arguments):
        return _attend(arguments)
    request = torch_flex.AuxRequest(lse=True, max_scores=aux is not None and aux.max_scores)
    guarded = arguments._replace(score_mod=_finite_in_base_2(score_mod), return_lse=False, return_aux=request)
    out, (lse, max_scores) = _attend(guarded)
    if out.requires_grad:
        shift = where_huge(lse.detach())
        if may_be_nonzero(shift):
            out, (lse, _) = _attend(guarded._replace(score_mod=_shifted(_finite_in_base_2(score_mod), shift)))
            lse = lse + shift
    return arguments.result(out, lse, max_scores)


def _can_be_guarded(arguments: FlexCall) -> bool:
    """Faulty arguments get torch's own error. Its compiled kernels for the CPU give no LSE."""
    if not all(isinstance(tensor, Tensor) and tensor.dtype != torch.float64 for tensor in arguments[:3]):
        return False
    if arguments.return_lse and arguments.return_aux is not None:
        return False
    return arguments.query.is_cuda if is_dynamo_compiling() else not why_only_pytorch_can(Operands(*arguments[:3]))


def _finite_in_base_2(score_mod: ScoreMod) -> ScoreMod:
    def bounded(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = score_mod(score, batch, head, query, key).float()
        return torch.where((score < _LOWEST) & (score > -math.inf), score - score.detach() + _LOWEST, score)

    return bounded


def _shifted(score_mod: ScoreMod, shift: Tensor) -> ScoreMod:
    """Where a row's scores have vanished, those at its top become exactly 0, and keep their gradients."""

    def shifted(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        top = shift[batch, head, query]
        score = score_mod(score, batch, head, query, key) - top
        is_at_top = (top.abs() > SCORES_VANISH) & (score.abs() <= top.abs() * _LSE_ERROR)
        return torch.where(is_at_top, score - score.detach(), score)

    return shifted


def _attend(arguments: FlexCall) -> Any:
    on_gpu = isinstance(arguments.query, Tensor) and arguments.query.is_cuda
    function = _compiled() if on_gpu and not is_dynamo_compiling() else flex_function.original
    return function(*arguments[:-1], return_aux=arguments.return_aux)


@cache
def _compiled() -> Callable[..., Any]:
    """Uncompiled, it would hold every score in memory."""
    return torch.compile(flex_function.original)
