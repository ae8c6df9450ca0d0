"""One problem's Optuna study. Whichever sampler it has, each trial is a valid config that is new."""

import copy
import random
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tunekit.errors import TunekitError, unknown
from tunekit.tuning.search.candidates import Grid, Point
from tunekit.tuning.search.parameters import (
    FAMILY,
    candidate_from,
    distributions,
    finished_trial,
    new_study,
    parameter,
    params_of,
)
from tunekit.tuning.search.sampler import GaussianProcessSampler
from tunekit.tuning.search.surrogate import Reuse
from tunekit.tuning.workers.outcomes import Candidate

SAMPLERS = ("gp", "tpe", "random")


def checked_sampler(choice: object) -> str | BaseSampler:
    if isinstance(choice, BaseSampler):
        return choice
    if not isinstance(choice, str):
        raise TunekitError(f"sampler must be {', '.join(SAMPLERS)} or an Optuna sampler object, not {choice!r:.60}")
    if (name := choice.strip().lower()) not in SAMPLERS:
        raise unknown("sampler", choice, SAMPLERS)
    return name


def _new_sampler(name: str, grids: Mapping[str, Grid], rng: random.Random) -> BaseSampler:
    if name == "gp":
        return GaussianProcessSampler(grids, rng)
    seed = rng.getrandbits(32)
    return TPESampler(seed=seed) if name == "tpe" else RandomSampler(seed=seed)


class ConfigStudy:
    """Proposes configs of several families, each named by its key in `grids`, and learns from their times."""

    def __init__(self, grids: Mapping[str, Grid], seed: int | str, sampler: str | BaseSampler = "gp") -> None:
        self._grids, rng = grids, random.Random(seed)
        self._space = distributions((family, grid.values) for family, grid in grids.items())
        if isinstance(sampler, str):
            sampler = _new_sampler(sampler, grids, rng)
        self._gaussian_process = sampler if isinstance(sampler, GaussianProcessSampler) else None
        self._valid = _ValidConfigs(sampler, grids, self._space, rng)
        self._starts: deque[tuple[str, Point]] = deque()
        self._running: dict[Candidate, optuna.Trial] = {}
        self.study = new_study(sampler=self._valid)
        # Optuna's grid samplers call this when they run out, and it raises outside `optimize`.
        self.study.stop = lambda: None  # type: ignore[method-assign]

    def start_from(self, winners: Iterable[Candidate], most: int) -> None:
        """Propose next up to `most` of other problems' winners, as nearly as they fit, then each family's default."""
        borrowed: dict[tuple[str, Point], None] = {}
        for winner in winners:
            if len(borrowed) == most:
                break
            if (grid := self._grids.get(winner.family)) and (point := grid.nearest(winner.config)):
                borrowed[winner.family, point] = None
        defaults = [
            (family, point)
            for family, grid in self._grids.items()
            if grid.default and (point := grid.nearest(grid.default))
        ]
        self._starts = deque([*borrowed, *defaults])
        if self._gaussian_process:
            self._gaussian_process.expect_good(borrowed, defaults)

    def relate(self, slowdowns: Mapping[Candidate, float | None]) -> None:
        """How configs did on problems whose binaries serve here too; None for one that did not compile."""
        if self._gaussian_process:
            self._gaussian_process.relate(slowdowns)

    def ask(self, count: int, reuse: Reuse = Reuse.SLIGHTLY_PREFER) -> list[Candidate]:
        """Fewer than `count` only when no valid config is left."""
        if self._gaussian_process:
            self._gaussian_process.reuse = reuse
        batch: list[Candidate] = []
        while len(batch) < count and self._valid.any_left():
            self._enqueue_a_start()
            trial = self.study.ask()
            knobs = self._grids[self._suggest(trial, FAMILY)].values
            for knob in knobs:
                self._suggest(trial, parameter(knob))
            candidate = self._valid.take(candidate_from(trial.params, knobs))
            self._running[candidate] = trial
            batch.append(candidate)
        return batch

    def tell(self, candidate: Candidate, time_us: float | None) -> None:
        """The time of a config, proposed here or by an earlier run; None if it failed."""
        if trial := self._running.pop(candidate, None):
            self.study.tell(trial, time_us, TrialState.FAIL if time_us is None else TrialState.COMPLETE)
        elif self._grids[candidate.family].point(candidate.config) is not None:
            self.study.add_trial(finished_trial(self._valid.take(candidate), time_us, self._space))

    def _enqueue_a_start(self) -> None:
        while self._starts:
            family, point = self._starts.popleft()
            if point not in self._valid.taken[family]:
                self.study.enqueue_trial(params_of(Candidate(family, self._grids[family].config(point))))
                return

    def _suggest(self, trial: optuna.Trial, name: str) -> Any:
        return trial.suggest_categorical(name, self._space[name].choices)  # type: ignore[attr-defined]


class _ValidConfigs(BaseSampler):
    """Draws a whole config from another sampler. If it is invalid or taken, the nearest free one goes in its place."""

    def __init__(
        self, sampler: BaseSampler, grids: Mapping[str, Grid], space: dict[str, BaseDistribution], rng: random.Random
    ) -> None:
        self._sampler, self._grids, self._space, self._rng = sampler, grids, space, rng
        self.taken: dict[str, set[Point]] = {family: set() for family in grids}
        self._unfinished = list(grids)  # the families that are not known to be used up

    def take(self, candidate: Candidate) -> Candidate:
        """Returns it with values of the knobs' own types: to Optuna, True and 1 are one choice."""
        grid = self._grids[candidate.family]
        point = grid.rounded(candidate.config)
        self.taken[candidate.family].add(point)
        return Candidate(candidate.family, grid.config(point))

    def any_left(self) -> bool:
        self._unfinished = [
            family for family in self._unfinished if self._grids[family].first_free(self.taken[family]) is not None
        ]
        return bool(self._unfinished)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        drawn = self._draw(study, trial)
        family = drawn.family if drawn.family in self._unfinished else self._rng.choice(self._unfinished)
        grid = self._grids[family]
        point = grid.nearest_free(grid.rounded(drawn.config), self.taken[family], self._rng)
        return params_of(Candidate(family, grid.config(point)))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        try:
            return self._sampler.sample_independent(study, trial, param_name, param_distribution)
        except ValueError as error:  # a GridSampler's, where its grid lacks a knob
            sampler = type(self._sampler).__name__
            raise TunekitError(f"{sampler} cannot choose {param_name}: {error}") from error

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._sampler.before_trial(study, trial)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._sampler.after_trial(study, trial, state, values)

    def _draw(self, study: optuna.Study, trial: FrozenTrial) -> Candidate:
        """As a trial would draw: the sampler's joint choice, then the other parameters one by one."""
        trial = copy.deepcopy(study.get_trials(deepcopy=False)[trial.number])
        # A user's sampler serves every problem of a search, and may remember the parameters of another.
        inferred = self._sampler.infer_relative_search_space(study, trial)
        shared = {name: each for name, each in inferred.items() if self._space.get(name) == each}
        joint = self._sampler.sample_relative(study, trial, shared)

        def draw(name: str) -> Any:
            distribution = self._space[name]
            if distribution.single():
                value = distribution.to_external_repr(0)
            elif name in joint:
                value = joint[name]
            else:
                value = self.sample_independent(study, trial, name, distribution)
            trial.params[name], trial.distributions[name] = value, distribution
            return value

        family = draw(FAMILY)
        knobs = self._grids[family].values if family in self._grids else {}
        return Candidate(family, {knob: draw(parameter(knob)) for knob in knobs})
