"""Internal: what the trials of one problem say: each family's best, the search's progress, each knob's effect."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from tunekit.kernels.family import Config, Value
from tunekit.problem import Problem
from tunekit.table import Entry
from tunekit.table.gpus import model
from tunekit.tuning.store.log import Trial, current

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Timed(NamedTuple):
    """A trial that passed."""

    time_us: float
    number: int  # its place among the problem's trials, from 1
    family: str
    config: Config


class Level(NamedTuple):
    """The trials with one value of a knob. Times are multiples of the family's best."""

    value: Value
    trials: int
    best: float
    median: float


class Effect(NamedTuple):
    knob: str
    importance: float
    levels: list[Level]


class Failure(NamedTuple):
    status: str
    family: str
    trials: int
    example: Trial


@dataclass
class Study:
    """One problem on one GPU."""

    gpu: str
    problem: Problem
    name: str = ""
    entry: Entry | None = None
    trials: list[Trial] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.name or str(self.problem)

    @cached_property
    def timed(self) -> list[Timed]:
        """In the order measured."""
        numbered = enumerate(self.trials, 1)
        return [Timed(t.time_us, n, t.family, t.config) for n, t in numbered if t.status == "ok" and t.time_us]

    @cached_property
    def families(self) -> dict[str, list[Timed]]:
        """Each family's trials, fastest first; the fastest family first."""
        return grouped(sorted(self.timed), lambda trial: trial.family)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def studies(trials: Iterable[Trial], entries: Iterable[Entry]) -> dict[str, list[Study]]:
    """By GPU, in the order searched."""
    found: dict[tuple[str, Problem], Study] = {}
    for (gpu, problem), own in grouped(current(trials), lambda trial: (trial.gpu, trial.problem)).items():
        found[model(gpu), problem] = Study(gpu, problem, own[-1].labels.get("name", ""), trials=own)
    for entry in entries:
        study = found.setdefault((model(entry.gpu), entry.problem), Study(entry.gpu, entry.problem))
        study.entry, study.name = entry, entry.name or study.name
    return grouped(found.values(), lambda study: study.gpu)


def mean_speedup(group: Iterable[Study]) -> float | None:
    """The geometric mean over SDPA, of the problems that it can compute."""
    speedups = [study.entry.speedup for study in group if study.entry and study.entry.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def statuses(group: Iterable[Study]) -> Counter[str]:
    return Counter(trial.status for study in group for trial in study.trials)


def failures(group: Iterable[Study]) -> list[Failure]:
    """The kinds of failure, wrong results first and then by count. Reasons that differ only in numbers are one kind."""
    failed = (trial for study in group for trial in study.trials if trial.status != "ok")
    kinds = grouped(failed, lambda t: (t.status, t.family, re.sub(r"-?\d[\d.e+-]*", "", first_line(t.reason))))
    found = [Failure(status, family, len(trials), trials[0]) for (status, family, _), trials in kinds.items()]
    return sorted(found, key=lambda failure: (failure.status != "wrong", -failure.trials))


def first_line(reason: str | None) -> str:
    return (reason or "").partition("\n")[0][:300]


def best_by_tile(trials: Sequence[Timed]) -> dict[tuple[Value, Value], float]:
    """The best time of each (block_m, block_n) among one family's trials."""
    tiled = (trial for trial in trials if "block_m" in trial.config and "block_n" in trial.config)
    tiles = grouped(tiled, lambda trial: (trial.config["block_m"], trial.config["block_n"]))
    return {tile: min(own).time_us for tile, own in tiles.items()}


def effects(trials: Sequence[Timed]) -> list[Effect]:
    """Of each knob that varies among one family's trials, the most important first."""
    best, found = min(trials).time_us, []
    for knob in dict.fromkeys(knob for trial in trials for knob in trial.config):
        times = defaultdict(list)
        for trial in trials:
            if knob in trial.config:
                times[trial.config[knob]].append(trial.time_us / best)
        if len(times) > 1:
            levels = [Level(v, len(times[v]), min(times[v]), statistics.median(times[v])) for v in in_order(times)]
            found.append(Effect(knob, _importance(list(times.values())), levels))
    return sorted(found, key=lambda effect: -effect.importance)


def in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(set(values), key=lambda value: (isinstance(value, str), value))


def _importance(groups: list[list[float]]) -> float:
    """The share of the variance of log time that lies between the groups, less what chance alone would put there."""

    def squares(times: list[float]) -> float:
        logs = list(map(math.log, times))
        mean = statistics.fmean(logs)
        return sum((value - mean) ** 2 for value in logs)

    everything = [time for group in groups for time in group]
    total, freedom = squares(everything), len(everything) - len(groups)
    if not total or not freedom:
        return 0.0
    return max(0.0, 1 - (sum(map(squares, groups)) / freedom) / (total / (len(everything) - 1)))
