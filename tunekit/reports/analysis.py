"""What the trials say, worked out on data frames: each family's best, the failures, each knob's effect."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from tunekit.problem import Problem
from tunekit.table import Entry
from tunekit.table.gpus import model
from tunekit.terminal import printable
from tunekit.tuning.store.records import Final, History, Trial, current

ENOUGH_TRIALS = 8  # of a family, before its best is compared with another's or its knobs are ranked
_COLUMNS = ("problem", "family", "config", "status", "reason", "time_us", "error")


@dataclass
class ProblemResults:
    """One problem on one GPU."""

    problem: Problem
    name: str
    trials: pd.DataFrame  # in the order measured: `_COLUMNS`, and `number`, from 1
    entry: Entry | None
    final: Final | None  # the race that made the entry, if its log is there

    @property
    def title(self) -> str:
        return printable(self.name) or str(self.problem)

    @cached_property
    def timed(self) -> pd.DataFrame:
        return self.trials.dropna(subset="time_us")

    @cached_property
    def families(self) -> dict[str, pd.DataFrame]:
        """Each family's timed trials, fastest first; the fastest family first."""
        fastest_first = self.timed.sort_values("time_us", kind="stable")
        return {str(family): own for family, own in fastest_first.groupby("family", sort=False)}


class GpuResults:
    """One GPU model's problems, in the order searched."""

    def __init__(self, gpu: str, trials: Sequence[Trial], finals: Sequence[Final], entries: Sequence[Entry]) -> None:
        self.gpu = gpu
        names = {trial.problem: trial.name for trial in trials}
        names |= {entry.problem: entry.name or names.get(entry.problem, "") for entry in entries}
        places = {problem: place for place, problem in enumerate(names)}

        rows = [(places[t.problem], t.family, t.config, t.status, t.reason or "", t.time_us, t.error) for t in trials]
        self.trials = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
        self.trials = self.trials.astype({"problem": "int64", "time_us": "float64", "error": "float64"})
        self.trials["number"] = self.trials.groupby("problem").cumcount() + 1

        by_problem = dict(iter(self.trials.groupby("problem")))
        entry_of = {entry.problem: entry for entry in entries}
        final_of = {(final.problem, final.at): final for final in finals}
        self.problems = []
        for place, (problem, name) in enumerate(names.items()):
            entry = entry_of.get(problem)
            final = final_of.get((problem, entry.measured)) if entry else None
            self.problems.append(ProblemResults(problem, name, by_problem.get(place, self.trials[:0]), entry, final))

        made = [(trial.at, trial.versions) for trial in trials] + [(each.measured, each.versions) for each in entries]
        self.days = sorted({at[:10] for at, _ in made if at})
        self._versions = pd.DataFrame([dict(versions) for _, versions in made], dtype=object)
        self._compilers = sorted({each.compiler for group in (trials, entries) for each in group if each.compiler})

    @property
    def failed(self) -> int:
        return int(self.trials["status"].ne("ok").sum())

    @property
    def versions(self) -> list[str]:
        """Such as "torch 2.11 and 2.12", where the results are from several."""
        seen = {str(name): sorted(column.dropna().unique()) for name, column in self._versions.items()}
        return [f"{name} {' and '.join(versions)}" for name, versions in seen.items() if versions] + self._compilers

    def mean_speedups(self) -> dict[str, tuple[float, int]]:
        """For each pass: the geometric mean over SDPA, and the number of problems that it rests on."""
        rows = [(each.problem.spec.operation, each.entry.speedup) for each in self.problems if each.entry]
        speedups = pd.DataFrame(rows, columns=["operation", "speedup"]).dropna().groupby("operation", sort=False)
        return {str(name): (statistics.geometric_mean(own), len(own)) for name, own in speedups["speedup"]}

    def family_bests(self) -> pd.DataFrame:
        """By problem's place and family: `time_us`, `config`, the family's `trials`, and its `lag` behind the best."""
        timed = self.trials.dropna(subset="time_us")
        groups = timed.groupby(["problem", "family"])["time_us"]
        bests = timed.loc[groups.idxmin()].set_index(["problem", "family"])
        fastest = bests.groupby("problem")["time_us"].transform("min")
        return bests.assign(trials=groups.size(), lag=bests["time_us"] / fastest - 1)

    def failures(self) -> pd.DataFrame:
        """The kinds of failure, wrong results first and then by count. Reasons that differ only in numbers are one."""
        failed = self.trials[self.trials["status"] != "ok"]
        first_lines = failed["reason"].str.split("\n").str[0].str[:300]
        failed = failed.assign(reason=first_lines, kind=first_lines.str.replace(r"-?\d[\d.e+-]*", "", regex=True))
        kinds = failed.groupby(["status", "family", "kind"], sort=False, as_index=False).agg(
            trials=("number", "size"), reason=("reason", "first"), config=("config", "first")
        )
        kinds["wrong"] = kinds["status"] == "wrong"
        return kinds.sort_values(["wrong", "trials"], ascending=False, kind="stable")


def by_gpu(history: History, entries: Iterable[Entry]) -> list[GpuResults]:
    trials, entries = current(history.trials), list(entries)
    gpus = {model(each.gpu): each.gpu for group in (trials, entries) for each in group}
    return [
        GpuResults(
            gpu,
            [trial for trial in trials if model(trial.gpu) == key],
            [final for final in history.finals if model(final.gpu) == key],
            [entry for entry in entries if model(entry.gpu) == key],
        )
        for key, gpu in gpus.items()
    ]


class Effect(NamedTuple):
    knob: str
    importance: float
    levels: pd.DataFrame  # by value: `trials`, and the `best` and `median` times as multiples of the family's best


def best_by_tile(trials: pd.DataFrame) -> pd.DataFrame | None:
    """By (block_m, block_n), among one family's timed trials: the `best` time, and the `trials` that it rests on."""
    knobs = _knobs(trials)
    if not {"block_m", "block_n"} <= set(knobs):
        return None
    return trials.groupby([knobs["block_m"], knobs["block_n"]]).agg(best=("time_us", "min"), trials=("time_us", "size"))


def effects(trials: pd.DataFrame) -> list[Effect]:
    """Of each knob that varies among one family's timed trials, the most important first."""
    relative, found = trials["time_us"] / trials["time_us"].min(), []
    for knob, values in _knobs(trials).items():
        if values.nunique() > 1:
            levels = relative.groupby(values).agg(trials="size", best="min", median="median")
            found.append(Effect(str(knob), _importance(relative[values.notna()], values), levels))
    return sorted(found, key=lambda effect: -effect.importance)


def _knobs(trials: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame([dict(config) for config in trials["config"]], index=trials.index, dtype=object)


def _importance(times: "pd.Series[float]", values: "pd.Series[object]") -> float:  # type: ignore[type-var]
    """The share of the variance of log time that lies between the values, less what chance alone would put there."""
    logs = times.apply(np.log)
    freedom = len(logs) - values.nunique()
    if not freedom or not logs.var():
        return 0.0
    within = (logs - logs.groupby(values).transform("mean")).pow(2).sum() / freedom
    return max(0.0, float(1 - within / logs.var()))
