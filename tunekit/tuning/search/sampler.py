"""The default sampler. It shares the trials among the families, and within one follows a Gaussian process."""

import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from tunekit.tuning.search.candidates import Grid, Point
from tunekit.tuning.search.parameters import FAMILY, candidate_from, distributions, params_of
from tunekit.tuning.search.surrogate import Reuse, Surrogate, scores
from tunekit.tuning.workers.outcomes import Candidate

# The next config has the lowest predicted score less this many standard deviations. Trials alternate between the two:
# the small one refines the best configs, and the large one explores.
_EXPLORATION = (0.5, 2.5)
_WINNER_SCORE, _DEFAULT_SCORE = -2.5, -1.5  # assumed of the starting configs until the first results are in
_LEADERS, _RANDOM_POINTS, _JUMPS = 4, 96, 100  # what a batch is chosen from
_MOST_MODELLED = 128  # trials; the model's cost is cubic in this


class GaussianProcessSampler(optuna.samplers.BaseSampler):
    """Knobs are valid only together, so it chooses a whole config at once, from what the study's trials show."""

    def __init__(self, grids: Mapping[str, Grid], rng: random.Random) -> None:
        self.reuse = Reuse.SLIGHTLY_PREFER
        self._space = distributions((family, grid.values) for family, grid in grids.items())
        self._families = {family: _FamilyModel(grid, rng) for family, grid in grids.items()}
        self._unfinished = list(grids)
        self._learnt: set[int] = set()  # the numbers of the finished trials that the models have seen

    def expect_good(self, winners: Iterable[tuple[str, Point]], defaults: Iterable[tuple[str, Point]]) -> None:
        """Other problems' winners and the families' defaults, near which to look until there are results."""
        assumed = dict.fromkeys(winners, _WINNER_SCORE)
        for start in defaults:
            assumed.setdefault(start, _DEFAULT_SCORE)
        for (family, point), score in assumed.items():
            self._families[family].assumed[point] = score

    def relate(self, slowdowns: Mapping[Candidate, float | None]) -> None:
        for each, slowdown in slowdowns.items():
            if (model := self._families.get(each.family)) and (point := model.grid.point(each.config)):
                model.related[point] = slowdown

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self._learn(study, trial.number)
        while self._unfinished:
            family = max(self._unfinished, key=lambda name: self._share(name) / (len(self._families[name].taken) + 1))
            model = self._families[family]
            if (point := model.propose(self.reuse)) is not None:
                return params_of(Candidate(family, model.grid.config(point)))
            self._unfinished.remove(family)
        raise RuntimeError("every valid config has been tried")

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not a knob of the chosen family")

    def _learn(self, study: optuna.Study, before: int) -> None:
        for trial in study.get_trials(deepcopy=False)[:before]:
            if trial.number in self._learnt:
                continue
            model = self._families[trial.params[FAMILY]]
            point = model.grid.rounded(candidate_from(trial.params, model.grid.values).config)
            if trial.state.is_finished():
                self._learnt.add(trial.number)
                model.learn(point, trial.value)
            elif point not in model.taken:
                model.take(point)

    def _share(self, family: str) -> float:
        """A family's share of the trials, where the fastest family's is 1. It shrinks with its lag and its trials."""
        model = self._families[family]
        best = min(each.best for each in self._families.values())
        if best == math.inf:
            assumed = {name: min(each.assumed.values(), default=0) for name, each in self._families.items()}
            favourite = min(assumed, key=assumed.__getitem__)
            return 1.0 if family == favourite or not any(assumed.values()) else 0.05
        if model.best == math.inf:
            return 0.5 / (len(model.times) + 1)
        return math.exp(-math.log(model.best / best) * math.sqrt(len(model.times)) / 0.12)


class _FamilyModel:
    """One family's trials, and the ranking of its untried configs."""

    def __init__(self, grid: Grid, rng: random.Random) -> None:
        self.grid, self._rng = grid, rng
        self.times: dict[Point, float | None] = {}
        self.best = math.inf
        self.taken: dict[Point, None] = {}  # measured, or on their way
        self.assumed: dict[Point, float] = {}  # scores of the starting configs
        self.related: dict[Point, float | None] = {}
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

    def propose(self, reuse: Reuse) -> Point | None:
        model = self._model or self._new_model()
        exploration = _EXPLORATION[len(self.taken) % 2]
        deviation = np.sqrt(model.variance.clip(0))
        bound = model.mean - exploration * deviation - reuse.value * self._merit
        bound[self._barred] = math.inf
        for index in map(int, np.argsort(bound, kind="stable")):
            if bound[index] == math.inf:
                break
            if self.grid.allows(self._pool[index]):  # the rules run only on what would be chosen
                return self._pool[index]
            self._barred[index] = True
        return self.grid.first_free(self.taken)

    def _new_model(self) -> Surrogate:
        """Of this problem's times. Until there are any, of what other problems suggest."""
        known = scores(self.times) if self.times else self.assumed | scores(self.related)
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

        if len(ranked) > _MOST_MODELLED:
            ranked[_MOST_MODELLED // 2 :] = self._rng.sample(ranked[_MOST_MODELLED // 2 :], _MOST_MODELLED // 2)
        self._model = model = Surrogate(
            self.grid, {point: known[point] for point in ranked}, self._pool, not self.times
        )
        for point in list(self.taken):
            self.take(point)
        return model
