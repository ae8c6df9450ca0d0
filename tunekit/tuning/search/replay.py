"""The samplers on recorded trials. It needs no GPU, and none of today's templates or rules."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.kernels.family import Config
from tunekit.problem import Problem
from tunekit.tuning.search.candidates import Grid
from tunekit.tuning.search.study import ConfigStudy, checked_sampler
from tunekit.tuning.store.log import read_logs
from tunekit.tuning.store.records import Trial
from tunekit.tuning.workers.outcomes import Candidate

TRIALS = 48
BATCH = 8  # fixed, so that a seed gives the same search on every machine
CLOSE = 1.02


@dataclass(frozen=True)
class Recording:
    """The trials of one problem on one GPU. What was not recorded counts as invalid."""

    gpu: str
    problem: Problem
    name: str
    times: dict[Candidate, float | None]
    default: Candidate | None = None

    def best(self, among: Iterable[Candidate] | None = None) -> tuple[float, Candidate] | None:
        timed = [(time, each) for each in (self.times if among is None else among) if (time := self.times[each])]
        return min(timed, key=lambda pair: pair[0], default=None)

    def search(self, trials: int, seed: int, sampler: str = "gp", *, with_default: bool = True) -> list[Candidate]:
        """The configs that a cold search tries, in order."""
        families = dict.fromkeys(candidate.family for candidate in self.times)
        grids = {family: self._grid(family, with_default) for family in families}
        study = ConfigStudy(grids, seed, checked_sampler(sampler))
        study.start_from([], 0)
        tried: list[Candidate] = []
        while batch := study.ask(min(BATCH, trials - len(tried))):
            for candidate in batch:
                study.tell(candidate, self.times[candidate])
            tried += batch
        return tried

    def hit_rate(self, trials: int, seeds: range, sampler: str = "gp", *, with_default: bool = True) -> float:
        """The share of searches that end within `CLOSE` of the recording's best."""
        goal = CLOSE * min(filter(None, self.times.values()))
        found = (self.best(self.search(trials, seed, sampler, with_default=with_default)) for seed in seeds)
        return sum(time <= goal for time, _ in filter(None, found)) / len(seeds)

    def _grid(self, family: str, with_default: bool) -> Grid:
        configs = [candidate.config for candidate in self.times if candidate.family == family]
        values = {knob: tuple({config[knob] for config in configs}) for knob in configs[0]}
        recorded = {tuple(config[knob] for knob in values) for config in configs}

        def why_not(config: Config) -> str | None:
            return None if tuple(map(config.__getitem__, values)) in recorded else "not recorded"

        default = self.default if with_default and self.default and self.default.family == family else None
        grid = Grid(values, why_not, default.config if default else None)
        grid.nearest(configs[0])  # a known valid point spares the search for one
        return grid


def read_recordings(source: Path) -> list[Recording]:
    history = read_logs(source)
    groups: dict[tuple[str, Problem], list[Trial]] = defaultdict(list)
    for trial in history.trials:
        groups[trial.gpu, trial.problem].append(trial)
    defaults = {
        (final.gpu, final.problem): Candidate(contestant.family, contestant.config)
        for final in history.finals
        for contestant in final.contestants
        if "default" in contestant.roles
    }
    recordings = []
    for key, trials in groups.items():
        knobs = {trial.family: trial.config.keys() for trial in trials}  # a family's knobs as last recorded
        times = {
            Candidate(trial.family, trial.config): trial.time_us if trial.status == "ok" else None
            for trial in trials
            if trial.config.keys() == knobs[trial.family]
        }
        if any(times.values()):
            recordings.append(Recording(*key, trials[-1].labels.get("name") or str(key[1]), times, defaults.get(key)))
    if not recordings:
        raise TunekitError(f"{source} holds no timed trials to replay")
    return recordings
