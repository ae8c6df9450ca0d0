"""The times that a group of entries predicts for a call.

A config's time is its cost at the call's sizes, times the factor by which it exceeded its cost in the nearest entries.
So the cost carries a timing over to other sizes, and the timings supply all that the cost leaves out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from tunekit.bounded import Bounded
from tunekit.kernels.family import Variant
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load, Tiling
from tunekit.problem import Problem, Spec
from tunekit.select.cost import cost_us, fitted_rates
from tunekit.select.variants import best_of_each_kind, carried_over
from tunekit.table import TORCH, Choice, Entry
from tunekit.table.distance import is_alike
from tunekit.table.index import Group, Neighbours

_WITNESSES = 10  # the nearest entries, whose timings count and whose configs are the candidates
_TIE = 0.02  # among configs this close, the one that wins most often serves: each further binary costs a compile
_MAX_SPECS = 64  # that borrow from one group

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
    distance: float = 0  # of the nearest entry's sizes


class _Evidence(NamedTuple):
    """What one entry says. Factors are logarithms of a time over its cost."""

    level: float  # the mean factor of its kernels
    factors: list[tuple[str, float]]  # beyond that, by `_name`
    proposals: Measured


class _Offer(NamedTuple):
    """What one entry proposes to the calls of one spec."""

    variants: dict[str, tuple[Variant, Entry, Choice]]  # by `_name`
    is_whole: bool
    borrowed: bool


class Predictor:
    """For one group and card. An entry is worked through when a call first comes near it."""

    def __init__(self, group: Group, measured: Callable[[Entry], Measured]) -> None:
        self._group, self._measured = group, measured
        self._evidence: dict[int, _Evidence] = {}
        self._offers: Bounded[Spec, dict[int, _Offer]] = Bounded(_MAX_SPECS)
        wins = Counter(
            _name(choice)
            for entry in group.entries
            for choice in entry.leaders
            if choice.time_us <= (1 + _TIE) * entry.time_us
        )
        most = max(wins.values())
        self._preference = {name: 1 - _TIE * count / most for name, count in wins.items()}

    def forecast(self, load: Load, neighbours: Neighbours) -> Forecast:
        problem, nearest = load.problem, neighbours.nearest[:_WITNESSES]
        factors = self._factors(nearest, load.target)
        offers = self._offers.get(problem.spec) or self._offers.keep(problem.spec, {})
        variants: dict[str, tuple[Variant, Entry, Choice]] = {}
        for _, place in reversed(nearest):
            offer = offers.get(place) or offers.setdefault(place, self._offer(place, problem))
            variants |= offer.variants

        closest, (_, is_whole, borrowed) = self._group.as_near[nearest[0][1]], offers[nearest[0][1]]
        source = f"as predicted from the table's {'borrowed' if borrowed else 'near'} entries"
        reason, kernels = f"the fastest config, {source}", []
        for name, (variant, entry, choice) in variants.items():
            if variant.family.suits(problem):
                time_us = _kernel_cost(load, variant) * factors[name] * self._preference.get(name, 1)
                kernels.append(Pick(variant, reason, entry, choice, borrowed, time_us))
        if variants and not kernels:  # they are all meant for other sizes, so none has lost to SDPA
            is_whole = False
        sdpa_us = _sdpa_cost(load) * factors[TORCH] if TORCH in factors else math.inf
        sdpa = Pick(None, f"SDPA is faster, {source}", closest, None, borrowed, sdpa_us)
        return Forecast(closest, sorted(kernels, key=attrgetter("time_us")), sdpa, is_whole, nearest[0][0])

    def _factors(self, nearest: list[tuple[float, int]], target: Target) -> dict[str, float]:
        """Each contestant's time over its cost: a mean of these entries', by the inverse square of their distance."""
        totals, weights = defaultdict[str, float](float), defaultdict[str, float](float)
        levels = all_weights = 0.0
        for distance, place in nearest:
            level, factors, _ = self._evidence.get(place) or self._work_through(place, target)
            weight = 1 / (distance**2 + 0.2)
            levels += weight * level
            all_weights += weight
            for name, factor in factors:
                totals[name] += weight * factor
                weights[name] += weight
        return {name: math.exp(levels / all_weights + total / weights[name]) for name, total in totals.items()}

    def _work_through(self, place: int, target: Target) -> _Evidence:
        entry = self._group.entries[place]
        load = Load.of(entry.problem, target._replace(sms=entry.sms), is_measured=True)
        measured, factors = self._measured(entry), {}
        for choice, variant in measured:
            factors[_name(choice)] = math.log(choice.time_us / _kernel_cost(load, variant))
        level = sum(factors.values()) / max(1, len(factors))
        if (time_us := sdpa_time(entry)) < math.inf:
            factors[TORCH] = math.log(time_us / _sdpa_cost(load))
        evidence = _Evidence(level, [(name, each - level) for name, each in factors.items()], proposed(measured))
        return self._evidence.setdefault(place, evidence)

    def _offer(self, place: int, problem: Problem) -> _Offer:
        entry, proposals = self._group.as_near[place], self._evidence[place].proposals
        variants = {}
        for choice, measured in proposals:
            if variant := carried_over(measured, problem.spec):
                variants[_name(choice)] = variant, entry, choice
        is_whole = all(_name(choice) in variants for choice, _ in proposals[:1])
        return _Offer(variants, is_whole, borrowed=not is_alike(entry.problem, problem))


def proposed(measured: Measured) -> Measured:
    """The kernels that an entry offers to other sizes. One that lost by far may have had the wrong tile for it."""
    offered = {id(choice) for choice in best_of_each_kind(choice for choice, _ in measured)}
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
    family, rates = variant.family, fitted_rates()
    return cost_us(load, family.tiling(load, variant.config), rates.get(family.name) or rates[family.operation])


def _name(choice: Choice) -> str:
    return f"{choice.family} {choice.config}"
