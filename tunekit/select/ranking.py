"""The order of preference among a table's configs, the families' defaults and PyTorch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tunekit.bounded import Bounded
from tunekit.errors import TunekitError
from tunekit.kernels.family import Config, Family, Value, Variant
from tunekit.kernels.registry import BUILT_IN, built_in, supporting
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec
from tunekit.select.bundled import Default
from tunekit.select.fit import Fit
from tunekit.table import SHIPPED_NAME, TORCH, Choice, Entry, Table
from tunekit.table.distance import BOUND, features, point
from tunekit.table.migration import migrated

MAX_CONFIGS = 4096  # whose verdict under the rules is remembered
MAX_ENTRIES = 1024  # whose kinds of tile are
# How much more a feature slows SDPA than it slows our kernels, at the least. On an H100 a mask costs SDPA a factor of
# 1.7 or more, but almost nothing in a decode; its deterministic backward pass falls back to FlashAttention-2.
_SDPA_HANDICAP = {"mask": 1.3, "dropout": 1.1, "deterministic": 1.5}
_DECODE_HANDICAP, _DECODE_ROWS = 1.1, 8
_HOST_LEAD_US = 3.0  # each decode step with no mask has a new length, which costs SDPA far more than this on the host


class Pick(NamedTuple):
    """A variant, or None for PyTorch. Reasons hold no sizes: `stats` counts by them."""

    variant: Variant | None
    reason: str
    entry: Entry | None = None
    choice: Choice | None = None  # the entry's winner or runner-up that this is
    borrowed: bool = False  # the entry was measured without some of the call's features, or in the other dtype


class Question(NamedTuple):
    """One way to pose a call."""

    problem: Problem
    spec: Spec  # the problem's, with the width of the call's mask
    target: Target
    fused: bool  # whether SDPA can serve it, with no score matrix in memory


class Ranking:
    """`at_hand` tells whether a variant's binary is there. It is given only where nothing may be compiled."""

    def __init__(
        self,
        table: Table,
        families: Iterable[Family],
        bundled_defaults: Sequence[Default],
        warn: Callable[[str], None],
        at_hand: Callable[[Variant], bool] | None,
    ) -> None:
        self._table, self._bundled_defaults, self._warn, self._at_hand = table, bundled_defaults, warn, at_hand
        self._families = {family.name: family for family in families}
        # By an object's identity. Each value holds that object, so its identity is not reused.
        self._verdicts: Bounded[tuple[int, Spec, Target], tuple[Choice, Variant | None]] = Bounded(MAX_CONFIGS)
        self._fits: Bounded[int, Fit] = Bounded(MAX_ENTRIES)
        self._proven: Bounded[tuple[str, Target], bool] = Bounded(MAX_ENTRIES)

    def picks(self, questions: Sequence[Question]) -> Iterator[Pick]:
        """The first question is the simplest form of the call. The picks end at PyTorch, where it has a kernel."""
        reason = "the table has no entry near this problem"
        for question in sorted(questions, key=self._must_borrow) if len(questions) > 1 else questions:
            for entry in self._candidates(question):
                for pick in self._of_entry(entry, question):
                    yield pick
                    if pick.variant is None:
                        return
                reason = "no config of the table's entries works here"
                if self._at_hand:
                    reason += " without compiling, and compile=False"
        yield from self._without_entry(questions[0], reason)

    def stand_ins(self, pick: Pick) -> list[Variant]:
        """What other sizes near the pick's entry can be given."""
        if pick.entry is None or pick.variant is None:
            return []
        entry, spec, target = pick.entry, pick.variant.spec, pick.variant.target
        return [variant for each in self._fit(entry).choices if (variant := self._usable(entry, each, spec, target))]

    def variant(self, name: str, spec: Spec, config: Config, target: Target, borrowed: bool = False) -> Variant | str:
        """The variant, or why the rules refuse it."""
        name, config = migrated(name, config, spec)  # so a paged call can borrow a contiguous one's config
        family = self._families.get(name) or (built_in(name) if name in BUILT_IN else None)
        if family is None:
            return "this tunekit has no such family"
        return _checked_variant(family, spec, tuple(config.items()), target, borrowed)

    def _candidates(self, question: Question) -> Iterator[Entry]:
        target = question.target
        return self._table.candidates(question.problem, target.gpu, target.arch, target.sms, borrow=True)

    def _must_borrow(self, question: Question) -> bool:
        entry = next(self._candidates(question), None)
        return entry is None or entry.problem.spec.features != question.spec.features

    def _of_entry(self, entry: Entry, question: Question) -> Iterator[Pick]:
        problem, spec, target, fused = question
        borrowed = _is_borrowed(entry, spec)
        kind = "borrowed" if borrowed else entry.match
        # Without a compiler, only the user's own entries are expected to have binaries.
        optional = self._at_hand is not None and (borrowed or entry.source == SHIPPED_NAME)

        if entry.match == "near" and (best := self._fit(entry).best(problem, target.sms)) is not entry:
            variant = self._usable(entry, best, spec, target)
            if variant and self._can_run(variant):
                reason = f"the runner-up of the table's {kind} entry whose tiles suit these sizes best"
                yield Pick(variant, reason, entry, best, borrowed)

        handicap = _sdpa_handicap(entry, problem) if borrowed else 1.0
        lead_us = _HOST_LEAD_US if problem.seq == 1 and not spec.mask else 0.0
        for choice in entry.leaders:
            if choice.family == TORCH:
                beaten = handicap == 1 and not lead_us
            else:
                beaten = choice is not entry and choice.time_us > handicap * (entry.sdpa_us or math.inf) + lead_us
            if fused and beaten:
                other_dims = (entry.problem.dim, entry.problem.v_dim) != (spec.dim, spec.v_dim)
                # The better configs may be for other head dims or lack a binary, and a further entry's may do.
                if not (optional or (other_dims and choice is not entry)):
                    rivals = "every config" if choice is entry else "the configs that work here"
                    yield Pick(None, f"SDPA beat {rivals} in the table's entry", entry, None, borrowed)
                return
            variant = self._usable(entry, choice, spec, target)
            if variant and (not optional or self._can_run(variant)):
                place = "the winner" if choice is entry else "a runner-up"
                yield Pick(variant, f"{place} of the table's {kind} entry", entry, choice, borrowed)

    def _without_entry(self, question: Question, reason: str) -> Iterator[Pick]:
        problem, spec, target, fused = question
        if not fused:
            for name, config in self._defaults(problem, spec, target):
                if isinstance(variant := self.variant(name, spec, config, target), Variant):
                    yield Pick(variant, f"the family's default: {reason}, and PyTorch has no fused kernel for it")
            return
        # A mask slows SDPA so much that even an untuned kernel wins, in a family that beats it with no mask.
        for family in _supporting(spec, target) if spec.mask else ():
            if family.language == "cuda" and self._is_proven(family, target):
                variant = self.variant(family.name, spec, family.default(problem, target), target)
                if isinstance(variant, Variant) and self._can_run(variant):
                    yield Pick(variant, f"the family's default: {reason}, and a mask slows SDPA")
        yield Pick(None, reason)

    def _defaults(self, problem: Problem, spec: Spec, target: Target) -> Iterator[tuple[str, Config]]:
        """A bundle's first, since they need no compiler; far ones only where nothing else is to be had."""

        def distance(default: Default) -> float:
            return math.dist(point(problem, target.sms, spec), point(default.problem, target.sms, spec))

        bundled = [d for d in self._bundled_defaults if d.arch == target.arch and _is_alike(d.problem, problem)]
        for default in sorted(bundled, key=distance):
            if self._at_hand or distance(default) <= BOUND:
                yield default.family, default.config
        for family in _supporting(spec, target):
            yield family.name, family.default(problem, target)

    def _is_proven(self, family: Family, target: Target) -> bool:
        """Whether the family won most of this card's entries for its operation."""
        if (proven := self._proven.get((family.name, target))) is None:
            entries = self._table.serving(target.gpu, target.arch)
            winners = [entry.family for entry in entries if entry.problem.spec.operation == family.operation]
            proven = self._proven.keep((family.name, target), 2 * winners.count(family.name) > len(winners))
        return proven

    def _can_run(self, variant: Variant) -> bool:
        return self._at_hand is None or self._at_hand(variant)

    def _fit(self, entry: Entry) -> Fit:
        return self._fits.get(id(entry)) or self._fits.keep(id(entry), Fit(entry))

    def _usable(self, entry: Entry, choice: Choice, spec: Spec, target: Target) -> Variant | None:
        key = (id(choice), spec, target)
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._verdicts.keep(key, (choice, self._judge(entry, choice, spec, target)))
        return verdict[1]

    def _judge(self, entry: Entry, choice: Choice, spec: Spec, target: Target) -> Variant | None:
        if choice.family == TORCH:
            return None
        variant = self.variant(choice.family, spec, choice.config, target, _is_borrowed(entry, spec))
        if isinstance(variant, Variant):
            return variant
        # A config that only another head dim or another feature rules out is no fault of the table.
        if choice is entry:
            fault = self.variant(choice.family, entry.problem.spec, choice.config, target)
            if isinstance(fault, str):
                self._warn(f"skipping a {choice.family} entry of the table: {fault}")
        return None


def _is_alike(ours: Problem, theirs: Problem) -> bool:
    return (ours.dim, ours.v_dim, features(ours)) == (theirs.dim, theirs.v_dim, features(theirs))


def _is_borrowed(entry: Entry, spec: Spec) -> bool:
    theirs = entry.problem.spec
    return theirs[2:] != spec[2:] and (theirs.dtype != spec.dtype or theirs.features != spec.features)


def _sdpa_handicap(entry: Entry, problem: Problem) -> float:
    """By how much a config may have lost to SDPA in the entry, and still win with the features that the call adds."""
    added = problem.spec.features - entry.problem.spec.features
    handicap = math.prod(_SDPA_HANDICAP.get(feature, 1.0) for feature in added)
    return min(handicap, _DECODE_HANDICAP) if problem.seq <= _DECODE_ROWS else handicap


_supporting = lru_cache(maxsize=MAX_ENTRIES)(supporting)


@lru_cache(maxsize=MAX_CONFIGS)
def _checked_variant(
    family: Family, spec: Spec, knobs: tuple[tuple[str, Value], ...], target: Target, borrowed: bool
) -> Variant | str:
    try:
        config = family.complete(dict(knobs))
    except TunekitError as error:
        return str(error)
    if reason := family.why_unsupported(spec, target):
        return reason
    for each in family.adapted(spec, config, target) if borrowed else [config]:
        if not (reason := family.why_not(spec, each, target)):
            return Variant(family, spec, each, target)
    return reason or "the family lends no config to these features"
