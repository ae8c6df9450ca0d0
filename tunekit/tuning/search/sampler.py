"""Internal: choosing the next configs. An Optuna study whose sampler never repeats itself or leaves the valid ones."""

import math
import random
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tunekit.tuning.search.candidates import Grid, Point
from tunekit.tuning.search.surrogate import Surrogate, scores
from tunekit.tuning.workers.outcomes import Candidate

# What comes off the score of a config that did well on a like problem, and so needs no compile.
AVOID_COMPILED, SLIGHTLY_PREFER_COMPILED, PREFER_COMPILED = -10.0, 0.4, 10.0
# The next config has the lowest predicted score less this many deviations: by turns it refines and explores.
_OPTIMISM = (0.5, 2.5)
_WINNER_SCORE, _DEFAULT_SCORE = -2.5, -1.5  # assumed of the starting configs until the first results are in
_LEADERS, _RANDOM_POINTS, _JUMPS = 4, 96, 100  # what a batch is chosen from
_MODELLED = 128  # the model's cost is cubic in this


class Sampler:
    """Proposes configs of several families, each named by its key in `grids`, and learns from their times."""

    def __init__(self, grids: Mapping[str, Grid], seed: int | str) -> None:
        rng = random.Random(seed)
        self._arms = {family: _Arm(grid, rng) for family, grid in grids.items()}
        self._sampler = _SurrogateSampler(self._arms)
        self._running: dict[Candidate, optuna.Trial] = {}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self._sampler)
        optuna.logging.set_verbosity(verbosity)

    def start_from(self, winners: Iterable[Candidate], most: int) -> None:
        """Propose next up to `most` of other problems' winners, as nearly as they fit, then each family's default."""
        starts: dict[tuple[str, Point], float] = {}
        for winner in winners:
            if len(starts) == most:
                break
            if winner.family in self._arms and (point := self._arms[winner.family].grid.nearest(winner.config)):
                starts[winner.family, point] = _WINNER_SCORE
        for family, arm in self._arms.items():
            if arm.grid.default and (point := arm.grid.nearest(arm.grid.default)):
                starts.setdefault((family, point), _DEFAULT_SCORE)
        for (family, point), score in starts.items():
            self._arms[family].hints[point] = score
        self._sampler.starts = deque(starts)

    def relate(self, slowdowns: Mapping[Candidate, float | None]) -> None:
        """How configs did on like problems, whose binaries serve here too; None for one that did not compile."""
        for each, slowdown in slowdowns.items():
            if (arm := self._arms.get(each.family)) and (point := arm.grid.point(each.config)):
                arm.related[point] = slowdown

    def ask(self, count: int, compiled_bonus: float = SLIGHTLY_PREFER_COMPILED) -> list[Candidate]:
        """Fewer than `count` only when no valid config is left."""
        self._sampler.compiled_bonus = compiled_bonus
        batch = []
        for _ in range(count):
            try:
                trial = self._study.ask()
            except _ExhaustedError:
                break
            family = trial.suggest_categorical("family", list(self._arms))
            grid = self._arms[family].grid
            point = tuple(trial.suggest_int(name, 0, last) if last else 0 for name, last in _axes(family, grid))
            batch.append(Candidate(family, grid.config(point)))
            self._running[batch[-1]] = trial
        return batch

    def tell(self, candidate: Candidate, time_us: float | None) -> None:
        """The time of a config, proposed here or by an earlier run; None if it failed."""
        state = TrialState.FAIL if time_us is None else TrialState.COMPLETE
        if trial := self._running.pop(candidate, None):
            self._study.tell(trial, time_us, state)
        elif (point := (grid := self._arms[candidate.family].grid).point(candidate.config)) is not None:
            axes = dict(_axes(candidate.family, grid))
            params: dict[str, Any] = {"family": candidate.family} | dict(zip(axes, point, strict=True))
            ranges: dict[str, BaseDistribution] = {name: IntDistribution(0, last) for name, last in axes.items()}
            ranges["family"] = CategoricalDistribution(list(self._arms))
            self._study.add_trial(optuna.create_trial(state=state, value=time_us, params=params, distributions=ranges))


def _axes(family: str, grid: Grid) -> list[tuple[str, int]]:
    """Each knob's name in the study, and the position of its last value."""
    return [(f"{family}.{knob}", len(choices) - 1) for knob, choices in grid.values.items()]


class _ExhaustedError(Exception):
    pass


class _SurrogateSampler(optuna.samplers.BaseSampler):
    """Knobs are valid only together, so it settles a whole config before a trial asks for any of them."""

    def __init__(self, arms: Mapping[str, "_Arm"]) -> None:
        self.starts: deque[tuple[str, Point]] = deque()
        self.compiled_bonus = SLIGHTLY_PREFER_COMPILED
        self._arms = dict(arms)
        self._open = dict(arms)
        self._learnt: set[int] = set()
        self._params: dict[str, Any] = {}

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._params[param_name]

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._learn(study)
        family, point = self._choose()
        self._arms[family].take(point)
        names = (name for name, _ in _axes(family, self._arms[family].grid))
        self._params = {"family": family} | dict(zip(names, point, strict=True))

    def _learn(self, study: optuna.Study) -> None:
        for trial in study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL)):
            if trial.number not in self._learnt:
                self._learnt.add(trial.number)
                arm = self._arms[family := trial.params["family"]]
                arm.learn(tuple(trial.params.get(name, 0) for name, _ in _axes(family, arm.grid)), trial.value)

    def _choose(self) -> tuple[str, Point]:
        while self.starts:
            family, point = self.starts.popleft()
            if point not in self._arms[family].taken:
                return family, point
        while self._open:
            family = max(self._open, key=lambda family: self._promise(family) / (len(self._arms[family].taken) + 1))
            if (proposal := self._arms[family].propose(self.compiled_bonus)) is not None:
                return family, proposal
            del self._open[family]
        raise _ExhaustedError

    def _promise(self, family: str) -> float:
        """A family's share of the trials, beside the leader's 1. The more it has had, the less it may lag."""
        arm = self._arms[family]
        if (best := min(each.best for each in self._arms.values())) == math.inf:
            hinted = {name: min(each.hints.values(), default=0) for name, each in self._arms.items()}
            return 1.0 if not any(hinted.values()) or family == min(hinted, key=hinted.__getitem__) else 0.05
        if arm.best == math.inf:
            return 0.5 / (len(arm.times) + 1)
        return math.exp(-math.log(arm.best / best) * math.sqrt(len(arm.times)) / 0.12)


class _Arm:
    """One family's part of a search."""

    def __init__(self, grid: Grid, rng: random.Random) -> None:
        self.grid, self._rng = grid, rng
        self.times: dict[Point, float | None] = {}
        self.best = math.inf
        self.taken: dict[Point, None] = {}  # measured, or on their way
        self.hints: dict[Point, float] = {}
        self.related: dict[Point, float | None] = {}
        self._rest = grid.points()
        # The model, and for each point that it ranks: its place, whether it is out, and how well it did elsewhere.
        self._model: Surrogate | None = None
        self._pool: list[Point] = []
        self._index: dict[Point, int] = {}
        self._barred, self._merit = np.zeros(0, dtype=bool), np.zeros(0)

    def take(self, point: Point) -> None:
        self.taken[point] = None
        if self._model and (index := self._index.get(point)) is not None:
            self._model.expect(index)
            self._barred[index] = True

    def learn(self, point: Point, time_us: float | None) -> None:
        self.taken[point], self.times[point], self._model = None, time_us, None
        self.best = min(self.best, time_us or math.inf)

    def propose(self, compiled_bonus: float) -> Point | None:
        model = self._model or self._new_model()
        outlook = model.mean - _OPTIMISM[len(self.taken) % 2] * model.deviation - compiled_bonus * self._merit
        outlook[self._barred] = math.inf
        for index in map(int, np.argsort(outlook, kind="stable")):
            if outlook[index] == math.inf:
                break
            if self.grid.allows(self._pool[index]):  # the rules run only on what would be chosen
                return self._pool[index]
            self._barred[index] = True
        return next((point for point in self._rest if point not in self.taken), None)

    def _new_model(self) -> Surrogate:
        """Of this problem's times. Until there are any, of what other problems suggest."""
        known = scores(self.times) if self.times else self.hints | scores(self.related)
        ranked = sorted(known, key=known.__getitem__)
        pool = [*self.grid.random_walk(_RANDOM_POINTS, self._rng), *self.related]
        for leader in ranked[:_LEADERS]:
            pool += self.grid.neighbours(leader)
            pool += (self.grid.jump(leader, self._rng.choice((2, 3)), self._rng) for _ in range(_JUMPS))
        self._pool = [point for point in dict.fromkeys([*pool, *self.taken]) if point not in self.times]
        self._index = {point: index for index, point in enumerate(self._pool)}
        slowdowns = np.array([self.related.get(point, math.inf) for point in self._pool], dtype=np.float64)
        self._barred = np.isnan(slowdowns)
        self._merit = np.nan_to_num(slowdowns**-4)

        if len(ranked) > _MODELLED:
            ranked[_MODELLED // 2 :] = self._rng.sample(ranked[_MODELLED // 2 :], _MODELLED // 2)
        self._model = model = Surrogate(
            self.grid, {point: known[point] for point in ranked}, self._pool, not self.times
        )
        for point in list(self.taken):
            self.take(point)
        return model
