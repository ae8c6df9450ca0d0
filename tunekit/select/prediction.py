"""The times that a group of entries predicts for a call.

A config's time is its cost at the call's sizes, times the factor by which it exceeded its cost in the nearest entries.
So the cost carries a timing over to other sizes, and the timings supply all that the cost leaves out.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tunekit.kernels.family import Variant
from tunekit.kernels.tiling import Load, Tiling
from tunekit.select.cost import cost_us, fitted_rates
from tunekit.select.variants import best_of_each_kind, carried_over
from tunekit.table import TORCH, Choice, Entry
from tunekit.table.distance import is_alike
from tunekit.table.index import Group, Neighbours

_WITNESSES = 10  # the nearest entries, whose timings count and whose good configs are the candidates
_GOOD = 2.0  # a config that is this much slower than an entry's best kernel is not proposed by it
_TIE = 0.02  # among configs this close, the one that wins most often serves: each further binary costs a compile

Measured = list[tuple[Choice, Variant]]  # the kernels of an entry that work on the card, fastest first


class Pick(NamedTuple):
    """A variant, or None for PyTorch. Reasons hold no sizes: `stats` counts by them."""

    variant: Variant | None
    reason: str
    entry: Entry | None = None  # the nearest that measured it
    choice: Choice | None = None  # that entry's winner or runner-up that this is
    borrowed: bool = False  # the entry was measured at other head dims, or without some of the call's features
    time_us: float = math.inf  # as measured or predicted, if it is known


class Forecast(NamedTuple):
    entry: Entry  # the nearest
    kernels: list[Pick]  # best first
    sdpa: Pick
    is_whole: bool = True  # whether the rules let the nearest entry's best kernel serve the call


class _Evidence(NamedTuple):
    """What one entry says. Factors are logarithms of a time over its cost."""

    level: float  # the mean factor of its kernels
    factors: dict[str, float]  # beyond that, by `_name`
    proposals: list[tuple[str, Choice, Variant]]


class Predictor:
    """For one group and card. An entry is worked through when a call first comes near it."""

    def __init__(self, group: Group, measured: Callable[[Entry], Measured]) -> None:
        self._group, self._measured = group, measured
        self._evidence: dict[int, _Evidence] = {}
        wins = Counter(
            _name(choice)
            for entry in group.entries
            for choice in entry.leaders
            if choice.time_us <= (1 + _TIE) * entry.time_us
        )
        most = max(wins.values())
        self._preference = {name: 1 - _TIE * count / most for name, count in wins.items()}

    def forecast(self, load: Load, neighbours: Neighbours) -> Forecast:
        entries, nearest = self._group.as_near, neighbours.nearest[:_WITNESSES]
        witnesses = [(1 / (distance**2 + 0.2), self._evidence_of(place, load)) for distance, place in nearest]
        level = sum(weight * each.level for weight, each in witnesses) / sum(weight for weight, _ in witnesses)

        def factor(name: str) -> float:
            total = weights = 0.0
            for weight, each in witnesses:
                if name in each.factors:
                    total += weight * each.factors[name]
                    weights += weight
            return math.exp(level + total / weights) if weights else math.inf

        problem, closest = load.problem, entries[nearest[0][1]]
        borrowed = not is_alike(closest.problem, problem)
        source = f"as predicted from the table's {'borrowed' if borrowed else 'near'} entries"
        kernels: dict[str, Pick] = {}
        for (_, place), (_, evidence) in zip(nearest, witnesses, strict=True):
            for name, choice, measured in evidence.proposals:
                if name not in kernels and (variant := carried_over(measured, problem.spec)):
                    time_us = _kernel_cost(load, variant) * factor(name) * self._preference.get(name, 1)
                    reason = f"the fastest config, {source}"
                    kernels[name] = Pick(variant, reason, entries[place], choice, borrowed, time_us)
        sdpa = Pick(None, f"SDPA is faster, {source}", closest, None, borrowed, _sdpa_cost(load) * factor(TORCH))
        is_whole = all(name in kernels for name, _, _ in witnesses[0][1].proposals[:1])
        return Forecast(closest, sorted(kernels.values(), key=lambda pick: pick.time_us), sdpa, is_whole)

    def _evidence_of(self, place: int, call: Load) -> _Evidence:
        if evidence := self._evidence.get(place):
            return evidence
        entry = self._group.entries[place]
        load = Load.of(entry.problem, call.target._replace(sms=entry.sms), is_measured=True)
        measured, factors = self._measured(entry), {}
        for choice, variant in measured:
            factors[_name(choice)] = math.log(choice.time_us / _kernel_cost(load, variant))
        level = sum(factors.values()) / max(1, len(factors))
        if (time_us := sdpa_time(entry)) < math.inf:
            factors[TORCH] = math.log(time_us / _sdpa_cost(load))
        proposals = [(_name(choice), choice, variant) for choice, variant in proposed(measured)]
        evidence = _Evidence(level, {name: each - level for name, each in factors.items()}, proposals)
        return self._evidence.setdefault(place, evidence)


def proposed(measured: Measured) -> Measured:
    """The kernels that an entry offers to other sizes. Costs compare well only within one family."""
    choices = [choice for choice, _ in measured]
    good = [each for each in choices if each.family == choices[0].family and each.time_us <= _GOOD * choices[0].time_us]
    offered = {id(choice) for choice in best_of_each_kind(good)}
    return [(choice, variant) for choice, variant in measured if id(choice) in offered]


def sdpa_time(entry: Entry) -> float:
    """Never less than the winner's: SDPA may have been timed only for comparison, or have lost a tie."""
    return entry.time_us if entry.family == TORCH else max(entry.sdpa_us or math.inf, entry.time_us)


def sdpa_tiling(load: Load) -> Tiling:
    is_decode = load.problem.seq == 1
    return load.plain_tiling(64 if is_decode or load.problem.backward else 128, 128, is_decode, is_decode)


def _sdpa_cost(load: Load) -> float:
    return cost_us(load, sdpa_tiling(load), fitted_rates()[f"sdpa_{load.problem.spec.operation}"])


def _kernel_cost(load: Load, variant: Variant) -> float:
    return cost_us(load, variant.family.tiling(load, variant.config), fitted_rates()[variant.family.operation])


def _name(choice: Choice) -> str:
    return f"{choice.family} {choice.config}"
