"""The configs worth measuring on one problem. A space has millions of points, so none of this lists them."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from tunekit.kernels.family import Config, Value
from tunekit.kernels.target import Target
from tunekit.problem import Problem
from tunekit.tuning.search.space import Space

Point = tuple[int, ...]  # for each knob, the position of its value
_LISTED = 512  # a grid of at most this many points is cheaper to list than to walk in
_STEPS_BETWEEN_SAMPLES = 8
_STARTS = 32  # random points, from the closest of which a free point is looked for
# A census looks at every box until it has seen this many, and then at a sample of this size for each further knob.
_COUNTED_BOXES, _SAMPLED_BOXES = 100_000, 8_000


class Grid:
    """All combinations of some knobs' values, less those for which `why_not` gives a reason."""

    def __init__(
        self,
        values: Mapping[str, tuple[Value, ...]],
        why_not: Callable[[Config], str | None],
        default: Config | None = None,
    ) -> None:
        self.values = {name: tuple(sorted(choices)) for name, choices in values.items()}
        self.why_not = why_not
        self.default = default
        self.shape = tuple(map(len, self.values.values()))
        self._varied = [knob for knob, size in enumerate(self.shape) if size > 1]
        self._allowed: dict[Point, bool] = {}

    def config(self, point: Point) -> dict[str, Value]:
        return {name: choices[index] for (name, choices), index in zip(self.values.items(), point, strict=True)}

    def point(self, config: Config) -> Point | None:
        """None for a config outside the grid."""
        point = self.rounded(config)
        return point if self.config(point) == config else None

    def allows(self, point: Point) -> bool:
        if point not in self._allowed:
            self._allowed[point] = self.why_not(self.config(point)) is None
        return self._allowed[point]

    def holds(self, config: Config) -> bool:
        return (point := self.point(config)) is not None and self.allows(point)

    def nearest(self, config: Config) -> Point | None:
        """An allowed point at most one knob away from the closest values that the grid has."""
        point = self.rounded(config)
        return next(filter(self.allows, itertools.chain([point], self.neighbours(point))), None)

    def first_free(self, taken: Container[Point]) -> Point | None:
        """An allowed point that is not taken, if one is left."""
        known = (point for point, allowed in self._allowed.items() if allowed)
        return next((point for point in itertools.chain(known, self.points()) if point not in taken), None)

    def nearest_free(self, wanted: Point, taken: Container[Point], rng: random.Random) -> Point:
        """An allowed point that is not taken, and that differs from `wanted` in few knobs. One must be left."""

        def free(point: Point) -> bool:
            return point not in taken and self.allows(point)

        def differences(point: Point) -> int:
            return sum(ours != theirs for ours, theirs in zip(point, wanted, strict=True))

        if free(wanted):
            return wanted
        neighbours = self.neighbours(wanted)
        rng.shuffle(neighbours)
        if neighbour := next(filter(free, neighbours), None):
            return neighbour
        others = filter(free, self.random_walk(_STARTS, rng))
        point = min(others, key=differences, default=None) or self.first_free(taken)
        assert point is not None
        for knob in rng.sample(self._varied, len(self._varied)):
            if free(closer := (*point[:knob], wanted[knob], *point[knob + 1 :])):
                point = closer
        return point

    def any(self) -> bool:
        return self.nearest({}) is not None or next(self.points(), None) is not None

    def why_none(self) -> str | None:
        """For a grid with no allowed point: what rules out the one closest to the default."""
        return self.why_not(self.config(self.rounded({})))

    def neighbours(self, point: Point) -> list[Point]:
        """The points, allowed or not, that differ in one knob; small steps first."""
        moves = [(knob, index) for knob, size in enumerate(self.shape) for index in range(size) if index != point[knob]]
        moves.sort(key=lambda move: abs(move[1] - point[move[0]]))
        return [(*point[:knob], index, *point[knob + 1 :]) for knob, index in moves]

    def jump(self, point: Point, knobs: int, rng: random.Random) -> Point:
        """A point, allowed or not, with new random values for up to this many knobs."""
        moved = list(point)
        for knob in rng.choices(self._varied, k=knobs) if self._varied else ():
            moved[knob] = int(rng.random() * self.shape[knob])
        return tuple(moved)

    def random_walk(self, count: int, rng: random.Random) -> list[Point]:
        """Up to `count` allowed points, about evenly drawn, by a random walk that never leaves the allowed ones."""
        if math.prod(self.shape) <= _LISTED:
            points = list(self.points())
            return rng.sample(points, min(count, len(points)))
        known = [point for point, allowed in self._allowed.items() if allowed]
        if (here := rng.choice(known) if known else next(self.points(), None)) is None:
            return []
        seen = []
        for _ in range(count):
            for _ in range(_STEPS_BETWEEN_SAMPLES):
                # Some knobs can only move together.
                if self.allows(step := self.jump(here, rng.choice((1, 2, 3, 4)), rng)):
                    here = step
            seen.append(here)
        return list(dict.fromkeys(seen))

    def points(self) -> Iterator[Point]:
        """Every allowed point, those like the default first."""
        start = self.rounded({})
        orders = {
            name: sorted(range(len(choices)), key=first.__ne__)
            for (name, choices), first in zip(self.values.items(), start, strict=True)
        }
        probe = _Probe({name: [self.values[name][index] for index in order] for name, order in orders.items()})
        while True:
            # A verdict holds for all values of the knobs that the rules did not read.
            if self.why_not(probe) is None:
                read = probe.read
                yield from itertools.product(
                    *([own[read[name]]] if name in read else own for name, own in orders.items())
                )
            if not probe.advance():
                return

    def census(self) -> tuple[Counter[str | None], bool]:
        """How many points each reason rules out, and under None how many are allowed; and whether that is exact.

        The grid is cut into boxes, a knob at a time, until the rules read no knob that a box leaves open. Where the
        boxes become too many, an even sample stands for them all.
        """
        probe, rng = _Probe(self.values), random.Random(0)
        counts: Counter[str | None] = Counter()
        boxes: list[tuple[dict[str, int], int]] = [({}, math.prod(self.shape))]  # the fixed knobs, and the size
        weight, left = 1.0, _COUNTED_BOXES
        while boxes:
            if len(boxes) > (most := max(left, _SAMPLED_BOXES)):
                step = len(boxes) / most
                boxes = [boxes[int((index + rng.random()) * step)] for index in range(most)]
                weight *= step
            left -= len(boxes)
            parts = []
            for fixed, size in boxes:
                probe.read = dict(fixed)
                reason = self.why_not(probe)
                if knob := next(
                    (name for name in probe.read if name not in fixed and len(self.values[name]) > 1), None
                ):
                    ways = len(self.values[knob])
                    parts += [(fixed | {knob: index}, size // ways) for index in range(ways)]
                else:
                    counts[reason] += round(size * weight)
            boxes = parts
        return counts, weight == 1

    def rounded(self, config: Config) -> Point:
        """The point, allowed or not, with the closest values. A knob that `config` lacks gets the default's."""

        def position(choices: tuple[Value, ...], value: Value | None) -> int:
            if value in choices:
                return choices.index(value)
            gaps = [abs(each - value) if isinstance(each, int) and isinstance(value, int) else 0 for each in choices]
            return gaps.index(min(gaps))

        default = self.default or {}
        return tuple(position(choices, config.get(name, default.get(name))) for name, choices in self.values.items())


class _Probe(Mapping[str, Value]):
    """A config that notes which knobs a rule reads, and then counts through their values like an odometer."""

    def __init__(self, values: Mapping[str, Sequence[Value]]) -> None:
        self._values = values
        self.read: dict[str, int] = {}

    def __getitem__(self, name: str) -> Value:
        return self._values[name][self.read.setdefault(name, 0)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def advance(self) -> bool:
        while self.read:
            name, index = self.read.popitem()
            if index + 1 < len(self._values[name]):
                self.read[name] = index + 1
                return True
        return False


class Candidates(Grid):
    """The configs of a space that work on this problem and card, and that are not redundant there."""

    def __init__(self, space: Space, problem: Problem, target: Target) -> None:
        family, spec = space.family, problem.spec
        self.family = family

        def invalid(config: Config) -> str | None:
            return family.why_invalid(spec, config, target)

        def skipped(config: Config) -> str | None:
            return invalid(config) or next(family.redundancies(problem, config, target), None)

        if unsupported := family.why_unsupported(spec, target):
            super().__init__(space.values, lambda _: unsupported)
            return
        default = family.complete(family.default(problem, target))
        values = {name: space.values.get(name, (value,)) for name, value in default.items()}
        # A knob that the user has set to one value keeps it, so that a clash with the problem is reported.
        values |= {name: (value,) for name, value in family.pinned(spec).items() if len(values[name]) > 1}
        super().__init__(values, skipped, default)
        # A space narrowed to nothing but redundant configs no longer holds the ones that they would repeat.
        if not self.any():
            super().__init__(self.values, invalid, default)

    def __iter__(self) -> Iterator[dict[str, Value]]:
        return map(self.config, self.points())

    def sample(self, count: int, rng: random.Random) -> list[dict[str, Value]]:
        """`count` different configs at random, or all where there are fewer."""
        points = dict.fromkeys(self.random_walk(2 * count, rng))
        if len(points) < count:
            points |= dict.fromkeys(itertools.islice(self.points(), count))
        return [self.config(point) for point in list(points)[:count]]
