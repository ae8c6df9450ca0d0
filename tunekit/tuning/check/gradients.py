"""Attention's gradients by their formula, in float64 and as an ideal kernel would round them."""

import torch
from torch import Tensor

from tunekit.tuning.check.learned import learned_gradient, learned_size
from tunekit.tuning.check.reference import Formula, weights_from
from tunekit.tuning.check.rows import Rows

# dP - D cancels, to exactly 0 where a row sees one key. fp32 sums in another order leave this share of their terms.
_CANCELLATION = 4 * torch.finfo(torch.float32).eps


def differentiated(formula: Formula) -> dict[str, Tensor]:
    """By the names of their gradients: Q, K and V, then a learned mask or a stand-in for what a score_mod learns."""
    q, k, v, mask = formula.operands[:4]
    tensors = {"dq": q, "dk": k, "dv": v}
    if formula.settings.mask_gradient and mask is not None:
        tensors["d_mask"] = mask
    if size := learned_size(formula):
        tensors["d_learned"] = q.new_empty((), dtype=torch.float32).expand(size)
    return tensors


def gradients(formula: Formula, groups: Tensor | None = None, *, ideal: bool = False) -> list[Tensor]:
    """Shaped as `differentiated`. `groups` counts through batch entries and K/V heads: all others add nothing.

    The ideal kernel works in fp32, from the saved output. It rounds its results, and P and dS for its matmuls.
    """
    inputs, dtype = differentiated(formula).values(), torch.float32 if ideal else torch.float64
    totals = [torch.zeros(x.shape, dtype=dtype, device=x.device) for x in inputs]
    with formula.as_written():
        for _, rows in formula.chunks(_rows_of(formula, groups)):
            dq, dk, dv, d_biases = _of_rows(formula, rows, dtype)
            totals[0].index_put_(formula.out_index(rows), dq, accumulate=True)
            totals[1].index_put_(formula.kv_index(rows), dk, accumulate=True)
            totals[2].index_put_(formula.kv_index(rows), dv, accumulate=True)
            if formula.settings.mask_gradient:
                _add_to_mask(totals[3], rows, d_biases)
            if learned_size(formula):
                q, k, _ = formula.load(rows, dtype)
                totals[3] += learned_gradient(formula, rows, formula.products(q, k, rows), d_biases)
    return [total.to(x.dtype) for total, x in zip(totals, inputs, strict=True)] if ideal else totals


def _add_to_mask(total: Tensor, rows: Rows, d_biases: Tensor) -> None:
    """An axis of size 1 takes the sum along it."""
    index = tuple(place % size for place, size in zip(rows, total.shape, strict=False))
    total.index_put_(index, d_biases.sum_to_size(*d_biases.shape[:2], total.shape[3]), accumulate=True)


def _rows_of(formula: Formula, groups: Tensor | None) -> Rows:
    """Every row once. Those beyond the end of a packed sequence see no key, so they add zeros."""
    pairs = torch.arange(formula.batch * formula.heads, device=formula.device)
    if groups is not None:
        pairs = pairs.view(-1, formula.group)[groups].flatten()
    row = torch.arange(formula.seq, device=formula.device).expand(len(pairs), -1)
    return Rows(pairs[:, None] // formula.heads, pairs[:, None] % formula.heads, row)


def _of_rows(formula: Formula, rows: Rows, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """These rows' dQ, what they add to dK and dV, and the gradient of each score's bias."""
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
    d_scores = d_biases = d_weights.sub_(delta[..., None]).mul_(weights)
    if slope is not None:
        d_scores = (d_biases * slope).masked_fill_(weights == 0, 0)  # at a hidden key the slope may be anything

    if ideal:
        gain = 1 / (1 - settings.dropout_p)  # it comes after the rounding, which matters among subnormal numbers
        applied, d_scores = (gain * (x / gain).to(formula.dtype).float() for x in (applied, d_scores))
    return d_scores @ k * settings.scale, d_scores.mT @ q * settings.scale, applied.mT @ d_out, d_biases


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


def cancellation(formula: Formula) -> list[Tensor]:
    """What the order of fp32 sums may change in each gradient, even where the ideal kernel happens to be exact."""
    operands = formula.operands
    assert operands.d_out is not None and operands.saved_out is not None
    terms = (operands.d_out * operands.saved_out).abs().sum(-1, dtype=torch.float32)
    of_a_bias = _CANCELLATION * largest(terms)
    of_a_score = of_a_bias * abs(formula.settings.scale)
    rows_for_a_key = max(1, formula.group * formula.seq // max(formula.kv_seq, 1))
    of_dq, of_dk = of_a_score * largest(operands.k.abs()), of_a_score * largest(operands.q.abs()) * rows_for_a_key**0.5
    noises = [of_dq, of_dk, torch.zeros_like(of_dq)]
    if learned_size(formula):
        noises.append(of_a_bias * terms.numel() ** 0.5)
    if (mask := differentiated(formula).get("d_mask")) is not None:
        rows_for_a_bias = terms.numel() / max(mask.shape[:3].numel(), 1)
        noises.append(of_a_bias * rows_for_a_bias**0.5)
    return noises


def largest(values: Tensor) -> Tensor:
    """The largest finite value, or 0."""
    return values.nan_to_num(0, 0, 0).max().clamp(min=0).double() if values.numel() else values.new_zeros(()).double()
