"""Internal: whether a result is right. The allowed error is worked out for each set of inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands, Options
from tunekit.tuning.check.reference import Formula, Rows

_LSE_RELATIVE = 8 * torch.finfo(torch.float32).eps  # a few fp32 roundings, as from working in base 2
_LEAST_ROWS, _EDGE_ROWS = 64, 4


class Verdict(NamedTuple):
    error: float  # the output's largest absolute difference from the reference
    used: float  # the largest share of the allowed error, over output and LSE
    fault: str | None


class Expected:
    """The reference on some rows of a call, and how far a right kernel may be from it.

    The output may be off by twice the error of the ideal kernel, plus one rounding of the largest output.
    The LSE may be off by twice the ideal kernel's error, plus one rounding of the sum of the weights.
    """

    def __init__(self, formula: Formula, rows: Rows) -> None:
        self.out_index, self.lse_index = formula.out_index(rows), formula.lse_index(rows)
        self.out, self.lse = formula.evaluate(rows)
        ideal = formula.evaluate(rows, ideal=True)
        limits = torch.finfo(formula.operands.v.dtype)
        rounding = limits.eps / 2
        largest = _largest(self.out.abs()).clamp(min=limits.smallest_normal)
        self.allowed = 2 * _largest((ideal.out - self.out).abs()) + rounding * largest
        slack = _LSE_RELATIVE * _finite(self.lse.abs())
        self.lse_allowed = 2 * _largest((ideal.lse - self.lse).abs() - slack) + rounding + slack

    def judge(self, out: Tensor, lse: Tensor | None = None) -> Verdict:
        if not self.out.numel():
            return Verdict(0.0, 0.0, None)
        error = distance(out[self.out_index], self.out).max()
        lse_used = torch.zeros_like(error)
        if lse is not None:
            lse_used = (distance(lse[self.lse_index], self.lse) / self.lse_allowed).max()
        worst, out_share, lse_share = torch.stack([error, error / self.allowed, lse_used]).tolist()
        fault = None
        if out_share > 1:
            fault = _worst_element("out", out, self.out_index, self.out, self.allowed)
        elif lse is not None and lse_share > 1:
            fault = _worst_element("lse", lse, self.lse_index, self.lse, self.lse_allowed)
        return Verdict(worst, max(out_share, lse_share), fault)


def assert_right(result: Tensor | tuple[Tensor, Tensor], operands: Operands, options: Options) -> None:
    """Raise AssertionError, naming the worst element, unless every row of an output or (output, LSE) is right."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    formula, shape = Formula(operands, options), operands.q.shape[:-1]
    if (out.shape, out.dtype) != (wanted := ((*shape, operands.v.shape[-1]), operands.v.dtype)):
        raise AssertionError(f"the output is {tuple(out.shape)} {out.dtype}, not {wanted[0]} {wanted[1]}")
    if lse is not None and (lse.shape, lse.dtype) != (shape[::-1] if formula.packed else shape, torch.float32):
        raise AssertionError(f"the LSE is {tuple(lse.shape)} {lse.dtype}")
    if fault := Expected(formula, formula.every_row()).judge(out.detach(), lse).fault:
        raise AssertionError(fault)


def sample_rows(formula: Formula, scores: int, seed: int) -> Rows | None:
    """Rows whose reference costs about this many scores, or None if that pays for every row.

    They are spread over as many heads as can be. Each head gives its first and last rows and one from each of many
    even stretches, drawn anew for each head, so that together they meet every tile and every place in a tile.
    """
    pairs, seq, dim = formula.batch * formula.heads, formula.seq, formula.operands.q.shape[-1]
    affordable = scores // (formula.kv_seq * formula.cost_of_a_score)
    reading = dim // formula.cost_of_a_score  # a head's K and V cost as much to read as this many rows to compute
    rows = min(seq, max(_LEAST_ROWS, affordable // pairs))
    chosen = min(pairs, max(2, affordable // max(rows, reading)))
    if (chosen, rows) == (pairs, seq):
        return None

    generator = torch.Generator().manual_seed(seed)

    def spread(lists: int, count: int, among: int, edge: int) -> Tensor:
        steps = torch.arange(count) * among + torch.randint(among, (lists, count), generator=generator)
        picks = steps // count if count < among else torch.arange(among).repeat(lists, 1)
        ends = torch.arange(min(edge, count))
        picks[:, ends], picks[:, -1 - ends] = ends, among - 1 - ends
        return picks.to(formula.device)

    return formula.rows(spread(1, chosen, pairs, 1)[0], spread(chosen, rows, seq, _EDGE_ROWS))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _largest(values: Tensor) -> Tensor:
    """The largest finite value, or 0."""
    return _finite(values).max().clamp(min=0) if values.numel() else values.new_zeros(())


def distance(got: Tensor, wanted: Tensor) -> Tensor:
    """Infinite where only one is NaN; 0 where both are NaN or the same infinity."""
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _worst_element(name: str, whole: Tensor, index: tuple[Tensor, ...], wanted: Tensor, allowed: Tensor) -> str:
    got, allowed = whole[index], allowed.expand_as(wanted)
    at = unravel(int((distance(got, wanted) / allowed).argmax()), wanted.shape)
    place = [int(axis.expand(wanted.shape[:2])[at[:2]]) for axis in index] + list(at[2:])
    return f"{name}{place} is {float(got[at]):.6g}, not {float(wanted[at]):.6g} within {float(allowed[at]):.2g}"


def unravel(flat: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
