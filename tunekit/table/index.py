"""Entries sorted by their distance from a problem."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import dist, hypot

from tunekit.problem import Problem, Spec
from tunekit.table.distance import BOUND, OTHER_DIMS, OTHER_MODEL, Point, between_dims, features, point
from tunekit.table.entry import Entry
from tunekit.table.gpus import INTERPRETER, model


@dataclass
class Placed:
    """An entry and its point."""

    entry: Entry
    point: Point
    rank: int  # its place in the table, which breaks ties in favour of the upper layer

    @cached_property
    def as_near(self) -> Entry:
        return replace(self.entry, match="near")


@dataclass
class Group:
    """The entries of one GPU model that have the same features."""

    sms: int
    by_dims: dict[tuple[int, int], list[Placed]] = field(default_factory=dict)


class Index:
    """Some entries, by GPU model and features."""

    def __init__(self, entries: Iterable[Entry], own_model: str) -> None:
        self._own_model = own_model
        self._groups: dict[Spec, dict[str, Group]] = {}
        for rank, entry in enumerate(entries):
            problem, kind = entry.problem, features(entry.problem)
            group = self._groups.setdefault(kind, {}).setdefault(model(entry.gpu), Group(entry.sms))
            placed = Placed(entry, self._point(problem, entry.sms, kind), rank)
            group.by_dims.setdefault((problem.dim, problem.v_dim), []).append(placed)

    def nearest(self, problem: Problem, kinds: Sequence[Spec], sms: int | None) -> Iterator[Placed]:
        """The close entries of each kind in turn, then the rest of each kind within the bound.

        Other head dims are never close, so they are looked at only if the caller reads that far.
        """
        present = [kind for kind in kinds if kind in self._groups]
        for close in (True, False):
            for kind in present:
                for _, _, placed in sorted(self._measured(problem, kind, sms, close)):
                    yield placed

    def _measured(self, problem: Problem, kind: Spec, sms: int | None, close: bool) -> list[tuple[float, int, Placed]]:
        ours, found = (problem.dim, problem.v_dim), []
        least, most = (0.0, OTHER_DIMS) if close else (OTHER_DIMS, BOUND)
        for name, group in self._groups[kind].items():
            here = self._point(problem, sms or group.sms, kind)
            handicap = 0.0 if name == self._own_model else OTHER_MODEL
            for dims in [ours] if close else group.by_dims:
                if (apart := between_dims(ours, dims)) > most:
                    continue
                for placed in group.by_dims.get(dims, ()):
                    if least <= (distance := hypot(apart, dist(here, placed.point))) < most:
                        found.append((distance + handicap, placed.rank, placed))
        return found

    def _point(self, problem: Problem, sms: int, kind: Spec) -> Point:
        return point(problem, None if self._own_model == INTERPRETER else sms, kind)
