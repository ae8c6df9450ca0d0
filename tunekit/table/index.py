"""The entries that may serve a card, in groups whose timings can be compared, nearest group first."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import dist, hypot, inf
from typing import NamedTuple

from tunekit.bounded import Bounded
from tunekit.problem import Problem, Spec
from tunekit.table.distance import BOUND, Point, between_dims, features, lacking, point
from tunekit.table.entry import SHIPPED_NAME, Entry
from tunekit.table.gpus import INTERPRETER, model

_OTHER_MODEL = 1.0  # how much nearer an entry of another GPU model must be, to come before one of this model
_LACKED_FEATURE = 2.5  # the same, for each feature of the call that an entry was measured without
_MAX_SPECS = 256


@dataclass(eq=False)
class Group:
    """The entries of one GPU model, head dims and features: either a user's, or shipped ones."""

    entries: list[Entry]
    features: Spec

    def point(self, problem: Problem, sms: int) -> Point:
        return point(problem, None if self.entries[0].gpu == INTERPRETER else sms, self.features)

    @cached_property
    def points(self) -> list[Point]:
        return [self.point(entry.problem, entry.sms) for entry in self.entries]

    @cached_property
    def as_near(self) -> list[Entry]:
        return [replace(entry, match="near") for entry in self.entries]


class Neighbours(NamedTuple):
    """A group, as one problem sees it."""

    distance: float  # of its nearest entry, with what other head dims, fewer features and another model add
    rank: int  # breaks ties, in favour of the upper layer
    problem: Problem
    group: Group
    nearest: list[tuple[float, int]]  # each entry's distance in sizes, with its place in the group


class _Relative(NamedTuple):
    """A group that can serve a spec."""

    least_distance: float
    between_dims: float
    group: Group
    form: int  # which of the call's forms has that spec


class Index:
    def __init__(self, entries: Iterable[Entry], own_model: str) -> None:
        grouped = defaultdict(list)
        for entry in entries:
            p = entry.problem
            grouped[features(p), p.dim, p.v_dim, model(entry.gpu), entry.source == SHIPPED_NAME].append(entry)
        self._groups = [Group(members, key[0]) for key, members in grouped.items()]
        self._own_model = own_model
        self._relatives: Bounded[tuple[Spec, ...], list[_Relative]] = Bounded(_MAX_SPECS)

    def neighbours(self, forms: Sequence[Problem], sms: int | None) -> Iterator[Neighbours]:
        """The groups with an entry near one of a call's forms. One is looked at only once it could be the next."""
        specs = tuple(form.spec for form in forms)
        if (relatives := self._relatives.get(specs)) is None:
            relatives = self._relatives.keep(specs, sorted(self._related(forms), key=lambda each: each.least_distance))
        found: list[Neighbours] = []
        for rank, (least, dims_apart, group, form) in enumerate(relatives):
            while found and found[0].distance < least:
                yield heapq.heappop(found)
            here = group.point(forms[form], sms or group.entries[0].sms)
            nearest = sorted([(dist(here, there), place) for place, there in enumerate(group.points)])
            if nearest[0][0] < BOUND:
                distance = least - dims_apart + hypot(dims_apart, nearest[0][0])
                heapq.heappush(found, Neighbours(distance, rank, forms[form], group, nearest))
        yield from sorted(found)

    def _related(self, forms: Sequence[Problem]) -> Iterator[_Relative]:
        for form, problem in enumerate(forms):
            ours = features(problem)
            for group in self._groups:
                first = group.entries[0]
                dims_apart = between_dims((problem.dim, problem.v_dim), (first.problem.dim, first.problem.v_dim))
                if dims_apart < inf and (lacked := lacking(ours, group.features)) < inf:
                    is_other_model = model(first.gpu) != self._own_model
                    least = dims_apart + _LACKED_FEATURE * lacked + _OTHER_MODEL * is_other_model
                    yield _Relative(least, dims_apart, group, form)
