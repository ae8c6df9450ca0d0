"""Whether the results of a call are right. The allowed error is worked out for each set of inputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.tuning.check.gradients import cancellation, differentiated, gradients, largest
from tunekit.tuning.check.reference import Formula, Functions
from tunekit.tuning.check.rows import Index, Rows
from tunekit.tuning.workers.outcomes import Measure

SAMPLED_SCORES = 2**25  # a few milliseconds of float64 on an H100
_LSE_ROUNDINGS = 8  # in fp32, as from working in base 2
_MATMUL_STEP = 16  # columns, after each of which the tensor cores truncate a score: wide heads have more roundings
_TANH_RELATIVE = 2.0**-16  # of the GPU's tanh instruction, which a softcap passes on to the scores
_FLUSHED = 2.0**-120  # a GPU flushes fp32 factors below 2**-126 to zero, and bf16 reaches further
_LEAST_ROWS, _EDGE_ROWS = 64, 4

Place = tuple[str, tuple[int, ...]]  # a result's name, and the index of one of its elements


class Verdict(NamedTuple):
    measures: tuple[Measure, ...]
    fault: str | None


class Wanted(NamedTuple):
    """Some rows of one result, in float64, and how far a right kernel may be from them."""

    name: str
    rows: Index
    values: Tensor
    allowed: Tensor  # one number, or one for each value

    def nearest_to_failing(self, result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of the element that uses most of its allowance: its position in `values`, its error and that allowance."""
        errors, allowed = distance(result[self.rows], self.values), self.allowed.expand_as(self.values)
        position = (errors / allowed if self.allowed.dim() else errors).argmax()
        return position.double(), errors.take(position), allowed.take(position)

    def describe(self, result: Tensor, position: int, allowed: float) -> str:
        at, rows = unravel(position, self.values.shape), torch.broadcast_tensors(*self.rows)
        axes = rows[0].dim()
        place = [int(axis[at[:axes]]) for axis in rows] + list(at[axes:])
        got, wanted = float(result[tuple(place)]), float(self.values[at])
        return f"{self.name}{place} is {got:.6g}, not {wanted:.6g} within {allowed:.2g}"


class Expectation(ABC):
    """What an operation's results must be, in their order."""

    wanted: list[Wanted]
    is_sample: bool = False

    @abstractmethod
    def widened(self, places: Sequence[Place]) -> "Expectation":
        """One that covers these elements too."""

    def judge(self, *results: Tensor | None) -> Verdict:
        return self.start_judging(*results)()

    def start_judging(self, *results: Tensor | None) -> Callable[[], Verdict]:
        """Gives the device its work. Only the function that it returns waits for it."""
        pairs = zip(self.wanted, results, strict=False)
        given = [(wanted, result) for wanted, result in pairs if result is not None and wanted.values.numel()]
        figures = [torch.stack(wanted.nearest_to_failing(result)) for wanted, result in given]

        def verdict() -> Verdict:
            measures, faults = [], []
            for (wanted, result), figure in zip(given, figures, strict=True):
                position, error, allowed = figure.tolist()
                measures.append(Measure(wanted.name, error, allowed))
                if error > allowed:
                    faults.append(wanted.describe(result, int(position), allowed))
            return Verdict(tuple(measures), faults[0] if faults else None)

        return verdict


class Expected(Expectation):
    """The output and the LSE on some rows.

    The output may be off by twice the error of the ideal kernel, plus one rounding of the largest output.
    The LSE may be off by twice the ideal kernel's error, plus one rounding of the sum of the weights.
    """

    def __init__(self, formula: Formula, rows: Rows | None = None) -> None:
        self.is_sample = rows is not None
        self._formula, self._rows = formula, rows or formula.every_row()
        exact, ideal = formula.evaluate(self._rows), formula.evaluate(self._rows, ideal=True)
        allowed = 2 * largest((ideal.out - exact.out).abs()) + _one_rounding(exact.out, formula.dtype)
        steps = formula.operands.q.shape[-1] / _MATMUL_STEP
        relative = max(_LSE_ROUNDINGS, steps) * torch.finfo(torch.float32).eps + (
            _TANH_RELATIVE if formula.settings.softcap else 0
        )
        slack = relative * exact.lse.abs().nan_to_num(0, 0, 0)
        lse_allowed = 2 * largest((ideal.lse - exact.lse).abs() - slack) + torch.finfo(formula.dtype).eps / 2 + slack
        self.wanted = [
            Wanted("out", formula.out_index(self._rows), exact.out, allowed),
            Wanted("lse", formula.lse_index(self._rows), exact.lse, lse_allowed),
        ]

    def widened(self, places: Sequence[Place]) -> Expectation:
        formula, parts = self._formula, [self._rows]
        for name, index in places:
            of_row = index[:-1] if name == "out" else index[::-1] if formula.packed else index
            entry, head, row = torch.tensor(formula.locate(of_row, formula.q_start), device=formula.device)
            parts.append(Rows(entry.view(1, 1), head.view(1, 1), row.expand(1, self._rows.row.shape[1])))
        return Expected(formula, Rows(*map(torch.cat, zip(*parts, strict=True))))


class ExpectedGradients(Expectation):
    """The gradients of some groups, which count through batch entries and K/V heads.

    Each may be off by three times the error of the ideal kernel, plus one rounding of its largest value.
    """

    def __init__(self, formula: Formula, groups: Tensor | None = None) -> None:
        self.is_sample = groups is not None
        self._formula = formula
        self._chosen = torch.full((formula.batch, formula.kv_heads), groups is None, device=formula.device)
        if groups is not None:
            self._chosen.view(-1)[groups] = True
            for axis in _summed_axes(formula):
                self._chosen |= self._chosen.any(axis, keepdim=True)
            groups = self._chosen.flatten().nonzero()[:, 0]
        operands, by_head = formula.operands, self._chosen.repeat_interleave(formula.group, 1)
        of_queries = self._rows_among(by_head, operands.q, operands.q_lengths)
        of_keys = self._rows_among(self._chosen, operands.k, operands.kv_lengths)
        exact, ideal = gradients(formula, groups), gradients(formula, groups, ideal=True)
        tensors, places = differentiated(formula), [of_queries, of_keys, of_keys]
        if (learned := tensors.get("d_learned")) is not None:
            places.append((torch.arange(len(learned), device=formula.device),))
        if (mask := tensors.get("d_mask")) is not None:
            places.append(self._rows_among(by_head[: mask.shape[0], : mask.shape[1]], mask, None))
        self.wanted = []
        each = zip(tensors, places, exact, ideal, cancellation(formula), strict=False)
        for name, rows, exact_gradient, ideal_gradient, noise in each:
            values = exact_gradient[rows]
            of_ideal = largest((ideal_gradient[rows] - values).abs())
            allowed = 3 * of_ideal + _one_rounding(values, formula.dtype) + noise
            self.wanted.append(Wanted(name, rows, values, allowed))

    def _rows_among(self, chosen: Tensor, tensor: Tensor, offsets: Tensor | None) -> Index:
        """The rows of the chosen (batch entry, head) pairs, and the packed rows that belong to no sequence."""
        if not self._formula.packed:
            return chosen[..., None].expand(tensor.shape[:-1]).nonzero(as_tuple=True)
        assert offsets is not None
        row = torch.arange(len(tensor), dtype=offsets.dtype, device=tensor.device)
        with_outsiders = torch.nn.functional.pad(chosen, (0, 0, 1, 1), value=True)
        return with_outsiders[torch.searchsorted(offsets, row, right=True)].nonzero(as_tuple=True)

    def widened(self, places: Sequence[Place]) -> Expectation:
        formula, chosen = self._formula, self._chosen.clone()
        for name, index in places:
            of_keys = name in ("dk", "dv")
            entry, head, _ = formula.locate(index[:-1], formula.kv_start if of_keys else formula.q_start)
            chosen[entry, head if of_keys else head // formula.group] = True
        return ExpectedGradients(formula, chosen.flatten().nonzero()[:, 0])


def _summed_axes(formula: Formula) -> list[int]:
    """Of the batch and the heads, those over which a mask's gradient is summed. A sample must hold them whole."""
    mask = differentiated(formula).get("d_mask")
    return [axis for axis in (0, 1) if mask is not None and mask.shape[axis] == 1]


def expect(
    operands: Operands, settings: Settings, sample_seed: int | None = None, functions: Functions | None = None
) -> Expectation:
    """Of the backward pass if the operands hold `d_out`. With a seed, a large call is covered by a sample."""
    formula = Formula(operands, settings, functions)
    if operands.d_out is None:
        return Expected(formula, None if sample_seed is None else sample_rows(formula, SAMPLED_SCORES, sample_seed))
    groups = None if sample_seed is None else sample_groups(formula, SAMPLED_SCORES, sample_seed)
    return ExpectedGradients(formula, groups)


def sample_rows(formula: Formula, scores: int, seed: int) -> Rows | None:
    """Rows whose reference costs about this many scores, or None if that pays for every row.

    They are spread over as many heads as can be. Each head gives its first and last rows and one from each of many
    even stretches, drawn anew for each head, so that together they meet every tile and every place in a tile.
    """
    pairs, seq, dim = formula.batch * formula.heads, formula.seq, formula.operands.q.shape[-1]
    affordable = scores // (max(formula.kv_seq, 1) * formula.cost_of_a_score)
    reading = dim // formula.cost_of_a_score  # a head's K and V cost as much to read as this many rows to compute
    rows = min(seq, max(_LEAST_ROWS, affordable // pairs))
    chosen = min(pairs, max(2, affordable // max(rows, reading)))
    if (chosen, rows) == (pairs, seq):
        return None
    generator = torch.Generator().manual_seed(seed)
    heads = _spread(generator, 1, chosen, pairs, edge=1)[0]
    return formula.rows(heads.to(formula.device), _spread(generator, chosen, rows, seq, _EDGE_ROWS).to(formula.device))


def sample_groups(formula: Formula, scores: int, seed: int) -> Tensor | None:
    """As `sample_rows`, but whole groups of heads, and at least one: a key's gradient is a sum over all their rows."""
    groups, rows = formula.batch * formula.kv_heads, max(formula.seq, formula.operands.q.shape[-1])
    chosen = max(1, scores // (formula.group * rows * max(formula.kv_seq, 1)))
    if chosen >= groups or "d_learned" in differentiated(formula):  # any score may add to any of its elements
        return None
    sharing_a_mask = math.prod((formula.batch, formula.kv_heads)[axis] for axis in _summed_axes(formula))
    chosen = max(1, chosen // sharing_a_mask)
    picks = _spread(torch.Generator().manual_seed(seed), 1, chosen, groups, edge=int(chosen > 2))
    distinct: Tensor = picks[0].unique()
    return distinct.to(formula.device)


def _spread(generator: torch.Generator, lists: int, count: int, among: int, edge: int) -> Tensor:
    """Lists of `count` numbers below `among`: one from each even stretch, with the first and last `edge` among them."""
    steps = torch.arange(count) * among + torch.randint(among, (lists, count), generator=generator)
    picks = steps // count if count < among else torch.arange(among).repeat(lists, 1)
    ends = torch.arange(min(edge, count))
    picks[:, ends], picks[:, -1 - ends] = ends, among - 1 - ends
    return picks


def _one_rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return limits.eps / 2 * largest(values.abs()).clamp(min=limits.smallest_normal) + _FLUSHED


def distance(got: Tensor, wanted: Tensor) -> Tensor:
    """Infinite where only one is NaN; 0 where both are NaN or the same infinity."""
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def unequal_bits(one: Tensor, other: Tensor) -> Tensor:
    bits = torch.int16 if one.itemsize == 2 else torch.int32
    return one.view(bits) != other.view(bits)


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def start_finding(names: Iterable[str], flags: Iterable[Tensor], complaint: str) -> Callable[[], str | None]:
    """Of the first flagged element of any result. Only the function that it returns waits for the device."""
    firsts = [(name, flagged.shape, *flagged.flatten().max(0)) for name, flagged in zip(names, flags, strict=False)]

    def find() -> str | None:
        for name, shape, found, position in firsts:
            if found:
                return f"{name}{list(unravel(int(position), shape))} {complaint}"
        return None

    return find
