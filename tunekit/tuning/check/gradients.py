"""Attention's gradients by their formula, in float64 and as an ideal kernel would round them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.tuning.check.reference import Formula, weights_from
from tunekit.tuning.check.rows import Rows

# dP - D cancels, to exactly 0 where a row sees one key. fp32 sums in another order leave this share of their terms.
_CANCELLATION = 4 * torch.finfo(torch.float32).eps


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor


def gradients(formula: Formula, groups: Tensor | None = None, *, ideal: bool = False) -> Gradients:
    """Shaped as Q, K and V. `groups` counts through batch entries and K/V heads: all others are left at zero.

    The ideal kernel works in fp32, from the saved output. It rounds P, dS and its results to the dtype.
    """
    operands, dtype = formula.operands, torch.float32 if ideal else torch.float64
    total = Gradients(*(torch.zeros(x.shape, dtype=dtype, device=x.device) for x in operands[:3] if x is not None))
    with formula.as_written():
        for _, rows in formula.chunks(_rows_of(formula, groups)):
            part, kv_index = _of_rows(formula, rows, dtype), formula.kv_index(rows)
            total.dq.index_put_(formula.out_index(rows), part.dq, accumulate=True)
            total.dk.index_put_(kv_index, part.dk, accumulate=True)
            total.dv.index_put_(kv_index, part.dv, accumulate=True)
    return Gradients(*(gradient.to(formula.dtype) for gradient in total)) if ideal else total


def _rows_of(formula: Formula, groups: Tensor | None) -> Rows:
    """Every row once. Those beyond the end of a packed sequence see no key, so they add zeros."""
    pairs = torch.arange(formula.batch * formula.heads, device=formula.device)
    if groups is not None:
        pairs = pairs.view(-1, formula.group)[groups].flatten()
    row = torch.arange(formula.seq, device=formula.device).expand(len(pairs), -1)
    return Rows(pairs[:, None] // formula.heads, pairs[:, None] % formula.heads, row)


def _of_rows(formula: Formula, rows: Rows, dtype: torch.dtype) -> Gradients:
    """These rows' dQ, and what they add to dK and dV."""
    operands, settings, ideal = formula.operands, formula.settings, dtype == torch.float32
    assert operands.d_out is not None and operands.saved_out is not None
    q, k, v = formula.load(rows, dtype)
    d_out = formula.load_rows(operands.d_out, rows, dtype)

    scores, slope = _modified_with_slope(formula, formula.products(q, k, rows), rows)
    scores = formula.biased(scores, rows)
    weights = weights_from(scores, formula.with_sinks(scores.logsumexp(-1), rows))

    applied, d_weights = weights, d_out @ v.mT
    if settings.dropout_p:
        factors = formula.dropout_factors(rows, dtype)
        applied, d_weights = weights * factors, d_weights.mul_(factors)
    out = formula.load_rows(operands.saved_out, rows, dtype) if ideal else applied @ v
    delta = (d_out * out).sum(-1)
    if operands.d_lse is not None:
        delta -= operands.d_lse[formula.lse_index(rows)].masked_fill(formula.is_padding(rows), 0)
    d_scores = d_weights.sub_(delta[..., None]).mul_(weights)
    if slope is not None:
        d_scores.mul_(slope).masked_fill_(weights == 0, 0)  # at a hidden key the slope may be anything

    if ideal:
        gain = 1 / (1 - settings.dropout_p)  # it comes after the rounding, which matters among subnormal numbers
        applied, d_scores = (gain * (x / gain).to(formula.dtype).float() for x in (applied, d_scores))
    return Gradients(d_scores @ k * settings.scale, d_scores.mT @ q * settings.scale, applied.mT @ d_out)


def _modified_with_slope(formula: Formula, scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor | None]:
    """And the derivative of each, unless nothing modifies them."""
    if not (formula.settings.softcap or formula.functions.score_mod):
        return scores, None
    with torch.enable_grad():
        modified = formula.modified(scores.requires_grad_(), rows)
        if not modified.requires_grad:
            return modified, torch.zeros_like(modified)
        (slope,) = torch.autograd.grad(modified.sum(), scores, materialize_grads=True)
    return modified.detach(), slope


def cancellation(formula: Formula) -> tuple[Tensor, Tensor]:
    """What the order of fp32 sums may change in dQ and in dK, even where the ideal kernel happens to be exact."""
    operands = formula.operands
    assert operands.d_out is not None and operands.saved_out is not None
    terms = (operands.d_out * operands.saved_out).abs().sum(-1, dtype=torch.float32)
    of_a_score = _CANCELLATION * abs(formula.settings.scale) * largest(terms)
    rows_for_a_key = max(1, formula.group * formula.seq // max(formula.kv_seq, 1))
    return of_a_score * largest(operands.k.abs()), of_a_score * largest(operands.q.abs()) * rows_for_a_key**0.5


def largest(values: Tensor) -> Tensor:
    """The largest finite value, or 0."""
    return values.nan_to_num(0, 0, 0).max().clamp(min=0).double() if values.numel() else values.new_zeros(()).double()
