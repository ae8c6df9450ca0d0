"""The entries that may serve a card, in groups whose timings can be compared, nearest group first."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
_LACKED_FEATURE = 1.5  # the same, for each feature of the call that an entry was measured without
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
    rank: int  # its place in the table, which breaks ties in favour of the upper layer
    group: Group
    nearest: list[tuple[float, int]]  # each entry's distance in sizes, with its place in the group


class Index:
    def __init__(self, entries: Iterable[Entry], own_model: str) -> None:
        grouped = defaultdict(list)
        for entry in entries:
            p = entry.problem
            grouped[features(p), p.dim, p.v_dim, model(entry.gpu), entry.source == SHIPPED_NAME].append(entry)
        self._groups = [Group(members, key[0]) for key, members in grouped.items()]
        self._own_model = own_model
        self._by_spec: Bounded[Spec, list[tuple[float, int, float]]] = Bounded(_MAX_SPECS)

    def neighbours(self, problem: Problem, sms: int | None) -> Iterator[Neighbours]:
        """The groups with an entry within the bound. One is looked at only once it could be the next."""
        found: list[Neighbours] = []
        for least, rank, dims_apart in self._by_spec.get(problem.spec) or self._related(problem):
            while found and found[0].distance < least:
                yield heapq.heappop(found)
            group = self._groups[rank]
            here = group.point(problem, sms or group.entries[0].sms)
            nearest = sorted([(dist(here, there), place) for place, there in enumerate(group.points)])
            if nearest[0][0] < BOUND:
                distance = least - dims_apart + hypot(dims_apart, nearest[0][0])
                heapq.heappush(found, Neighbours(distance, rank, group, nearest))
        yield from sorted(found)

    def _related(self, problem: Problem) -> list[tuple[float, int, float]]:
        """Each group that can serve this spec: its least distance, its rank, and its distance in head dims."""
        related, ours = [], features(problem)
        for rank, group in enumerate(self._groups):
            first = group.entries[0]
            dims_apart = between_dims((problem.dim, problem.v_dim), (first.problem.dim, first.problem.v_dim))
            if dims_apart < inf and (lacked := lacking(ours, group.features)) < inf:
                least = dims_apart + _LACKED_FEATURE * lacked + _OTHER_MODEL * (model(first.gpu) != self._own_model)
                related.append((least, rank, dims_apart))
        return self._by_spec.keep(problem.spec, sorted(related))
