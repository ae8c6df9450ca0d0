"""The order of preference among a table's configs, the families' defaults and PyTorch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from tunekit.kernels.family import Family, Variant
from tunekit.kernels.registry import fastest_suited, supporting
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load
from tunekit.problem import Problem, Spec, resized
from tunekit.select.bundled import Default
from tunekit.select.prediction import Forecast, Measured, Pick, Predictor, proposed, sdpa_time
from tunekit.select.untuned import (
    default_beats_sdpa,
    flash_attention_takes,
    lead_over_flash,
    sdpa_keeps_all_scores,
    sdpa_lacks_cudnn,
)
from tunekit.select.variants import Variants, carried_over
from tunekit.table import SHIPPED_NAME, TORCH, Entry, Table
from tunekit.table.distance import BOUND, is_alike, point
from tunekit.table.index import Group

_SDPA_ERROR = 1.1  # SDPA's time is predicted less well than ours, so where it never won, it must seem this far ahead
# A mask, dropout or determinism slows SDPA by at least this much more than our kernels. It counts only where the
# entries lack the feature.
_UNMEASURED_SDPA_FEATURE = 1.3
_UNMEASURED_MASK_GRADIENT = 2.0  # likewise. SDPA writes a gradient for every score, and sums them afterwards
_SDPA_PLANNING_US = 3.0  # each decode step with no mask has a new length, which costs SDPA far more on the host
_UNTUNED_LOSS = 1.1  # a default config may be this much slower than a tuned one
_BROAD = 4  # a card whose entries have this many head dims has been surveyed, and not only tuned for one model

Lengths = tuple[int, int]  # of the queries and of the keys


class Ranking:
    """`at_hand` tells whether a variant's binary is there. It is given only where nothing may be compiled."""

    def __init__(
        self,
        table: Table,
        families: Iterable[Family] = (),
        bundled_defaults: Sequence[Default] = (),
        warn: Callable[[str], None] = lambda message: None,
        at_hand: Callable[[Variant], bool] | None = None,
    ) -> None:
        self._table, self._bundled_defaults, self._warn, self._at_hand = table, bundled_defaults, warn, at_hand
        self.variants = Variants(families)
        self._predictors: dict[tuple[Group, Target], Predictor] = {}
        self._kernels_usually_win = cache(self._count_wins)  # it reads the whole table

    def picks(
        self, forms: Sequence[Problem], fused: bool, target: Target, lengths: Lengths | None = None
    ) -> Iterator[Pick]:
        """They end at PyTorch if it has a `fused` kernel.

        `forms` are the ways to pose the call, simplest first. `lengths` stand in for its own in a prediction.
        """
        reason = "the table has no entry near this problem"
        for problem, forecast in self._forecasts(forms, target, lengths):
            if sdpa_lacks_cudnn(target) and _is_behind_a_default(problem, forecast, target):
                continue
            sdpa_us = self._time_to_beat(problem, forecast, target) if fused else math.inf
            ahead = [pick for pick in forecast.kernels if pick.time_us <= sdpa_us]
            if not ahead and forecast.is_whole and sdpa_us < math.inf:
                yield forecast.sdpa
                return
            runnable = [pick for pick in ahead if self._can_run(pick.variant)]
            is_own = forecast.entry.source != SHIPPED_NAME and forecast.entry.problem.spec == problem.spec
            yield from runnable or (ahead if is_own else [])  # a user's entry that lacks its binaries is reported
            reason = "no config of the table's entries works here"
            if self._at_hand:
                reason += " without compiling, and compile=False"
        yield from self._defaults(forms[0], fused, target, reason)

    def stand_ins(self, pick: Pick) -> list[Variant]:
        """What other sizes near the pick's entry can be given."""
        if pick.entry is None or pick.variant is None:
            return []
        spec, measured = pick.variant.spec, self._measured(pick.entry, pick.variant.target)
        variants = [carried_over(variant, spec) for _, variant in proposed(measured)]
        return [variant for variant in variants if variant]

    def _forecasts(
        self, forms: Sequence[Problem], target: Target, lengths: Lengths | None = None
    ) -> Iterator[tuple[Problem, Forecast]]:
        """The exact entry's, then that of each group of entries, nearest first. Each comes with the form it is for."""
        exact = [(problem, entry) for problem in forms if (entry := self._table.exact(problem, target.gpu))]
        for problem, entry in sorted(exact, key=lambda pair: pair[1].source == SHIPPED_NAME):
            yield problem, self._as_measured(entry, problem.spec, target)
        rounded = [resized(problem, *lengths, problem.layout) for problem in forms] if lengths else forms
        for neighbours in self._table.index(target.gpu, target.arch).neighbours(rounded, target.sms):
            problem, group = neighbours.problem, neighbours.group
            closest = group.as_near[neighbours.nearest[0][1]]
            if closest.problem in forms and closest.sms == target.sms:  # it was measured on another model
                yield closest.problem, self._as_measured(closest, closest.problem.spec, target)
                continue
            if (group, target) not in self._predictors:
                self._predictors[group, target] = Predictor(group, lambda each: self._measured(each, target))
            yield problem, self._predictors[group, target].forecast(Load.of(problem, target), neighbours)

    def _as_measured(self, entry: Entry, spec: Spec, target: Target) -> Forecast:
        kernels = []
        for choice, _ in self._measured(entry, target):
            if isinstance(variant := self.variants.as_stored(choice, spec, target), Variant):
                reason = f"{'the winner' if choice is entry else 'a runner-up'} of the table's {entry.match} entry"
                kernels.append(Pick(variant, reason, entry, choice, time_us=choice.time_us))
        rivals = "every config" if entry.family == TORCH else "the configs that work here"
        sdpa = Pick(None, f"SDPA beat {rivals} in the table's entry", entry, time_us=sdpa_time(entry))
        return Forecast(entry, kernels, sdpa)

    def _measured(self, entry: Entry, target: Target) -> Measured:
        measured = []
        for choice in entry.leaders:
            variant = self.variants.as_stored(choice, entry.problem.spec, target)
            if isinstance(variant, Variant):
                measured.append((choice, variant))
            elif choice is entry and choice.family != TORCH:
                self._warn(f"skipping a {choice.family} entry of the table: {variant}")
        return measured

    def _time_to_beat(self, problem: Problem, forecast: Forecast, target: Target) -> float:
        """SDPA's, with what it costs beyond its kernel."""
        time_us, entry = forecast.sdpa.time_us, forecast.entry
        if sdpa_lacks_cudnn(target) and sdpa_keeps_all_scores(problem):
            return math.inf
        if sdpa_lacks_cudnn(target) and flash_attention_takes(problem):
            is_predicted = entry.match == "near"
            return time_us / lead_over_flash(forecast.distance, forecast.sdpa.borrowed) if is_predicted else time_us
        if entry.match == "near" and entry.family != TORCH:
            time_us *= _SDPA_ERROR
        if forecast.sdpa.borrowed and entry.problem.spec.features != problem.spec.features:
            lacks_gradient = problem.mask_gradient and not entry.problem.mask_gradient
            time_us *= _UNMEASURED_MASK_GRADIENT if lacks_gradient else _UNMEASURED_SDPA_FEATURE
        is_users_own = entry.match == "exact" and entry.source != SHIPPED_NAME
        if problem.seq == 1 and not problem.mask and not is_users_own:
            time_us += _SDPA_PLANNING_US
        is_lost = forecast.kernels and forecast.kernels[0].time_us > time_us
        if is_lost and problem.backward and not is_users_own:
            time_us += self._lead_us(problem.forward, target)
        return time_us

    def _lead_us(self, forward: Problem, target: Target) -> float:
        """What our forward pass gains. That is lost too, where SDPA serves the backward pass."""
        for _, forecast in self._forecasts([forward], target):
            if forecast.kernels and forecast.sdpa.time_us < math.inf:
                return max(0.0, forecast.sdpa.time_us - forecast.kernels[0].time_us)
        return 0.0

    def _defaults(self, problem: Problem, fused: bool, target: Target, reason: str) -> Iterator[Pick]:
        if not fused:
            for variant in self._default_variants(problem, target):
                yield Pick(variant, f"the family's default: {reason}, and PyTorch has no fused kernel for it")
            return
        if evidence := self._why_a_default_wins(problem, target):
            for variant in filter(self._can_run, self._default_variants(problem, target)):
                yield Pick(variant, f"the family's default, as {evidence}")
        yield Pick(None, reason)

    def _why_a_default_wins(self, problem: Problem, target: Target) -> str | None:
        if sdpa_lacks_cudnn(target):  # there, wins over its slow back end say nothing of its fast one
            return "SDPA has only a slow back end for it on this GPU" if default_beats_sdpa(problem) else None
        usually_win = self._kernels_usually_win(target, problem.backward, bool(problem.mask))
        return "kernels beat SDPA in most entries for this GPU" if usually_win else None

    def _default_variants(self, problem: Problem, target: Target) -> Iterator[Variant]:
        """A bundle's first, since they need no compiler; far ones only where nothing else is to be had."""

        def distance(default: Default) -> float:
            return math.dist(point(problem, target.sms, spec), point(default.problem, target.sms, spec))

        spec = problem.spec
        bundled = [d for d in self._bundled_defaults if d.arch == target.arch and is_alike(d.problem, problem)]
        for default in sorted(bundled, key=distance):
            variant = self.variants.as_stored(default, spec, target)
            if isinstance(variant, Variant) and (self._at_hand or distance(default) <= BOUND):
                yield variant
        for family in sorted(supporting(spec, target), key=lambda family: not family.suits(problem)):
            default = Default(target.arch, problem, family.name, family.default(problem, target))
            if isinstance(variant := self.variants.as_stored(default, spec, target), Variant):
                yield variant

    def _count_wins(self, target: Target, backward: bool, masked: bool) -> bool:
        """Whether an untuned kernel should beat SDPA. A mask slows SDPA so much that little evidence is needed."""
        entries = self._table.serving(target.gpu, target.arch)
        entries = [entry for entry in entries if entry.problem.backward == backward]
        is_surveyed = len({entry.problem.dim for entry in entries}) >= _BROAD
        lead = 1 if masked else _UNTUNED_LOSS
        wins = sum(sdpa_time(entry) > lead * entry.time_us for entry in entries)
        return (is_surveyed or masked) and 2 * wins > len(entries)

    def _can_run(self, variant: Variant | None) -> bool:
        return self._at_hand is None or variant is None or self._at_hand(variant)


def _is_behind_a_default(problem: Problem, forecast: Forecast, target: Target) -> bool:
    """Whether these entries, of a card where SDPA lacks cuDNN, lack a feature that changes which config wins."""
    measured = forecast.entry.problem
    if problem.mask and not measured.mask:
        return True  # a default leaves room for the mask, which the plain winners on such a card may not
    if not problem.paged or measured.paged:
        return False
    fastest = fastest_suited(problem, target)
    return all(pick.variant and pick.variant.family is not fastest for pick in forecast.kernels)
