"""The search of the standard problems. It has no trials: each problem is one race of its spec's portfolio."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunekit.errors import TunekitError, unknown
from tunekit.kernels.registry import supporting
from tunekit.kernels.target import Target
from tunekit.problem import FIELDS, FLAGS, Spec
from tunekit.shapes import Shape
from tunekit.tuning.search.portfolio import entrants
from tunekit.tuning.search.search import Search, Task
from tunekit.tuning.search.standard import BENCHMARK, standard_shapes
from tunekit.tuning.search.tuner import Assignment
from tunekit.tuning.store.records import Final, Trial, now
from tunekit.tuning.workers.pool import Pool, Runner


def is_standard(shapes: str | os.PathLike[str] | None) -> bool:
    """Whether `--shapes` names the standard problems. A file of that name comes first."""
    return shapes is not None and os.fspath(shapes) == "standard" and not os.path.isfile(shapes)


def select_standard(flags: Mapping[str, Sequence[object]]) -> list[Shape]:
    """The standard problems that have one of the given values of each problem flag."""
    if strangers := [name for name in flags if name not in FIELDS]:
        raise unknown("problem flag", strangers[0], FIELDS)
    shapes = list(standard_shapes())
    for name, values in flags.items():
        wanted = [value if value is None else FLAGS[name].checked(name, value) for value in values]
        shapes = [shape for shape in shapes if getattr(shape.problem, name) in wanted]
    if not shapes:
        raise TunekitError("no standard problem has these flags")
    return shapes


def served_on(shapes: Sequence[Shape], target: Target) -> list[Shape]:
    """Those that a family supports on this card. Only Hopper has one for a shared prefix, for example."""
    return [shape for shape in shapes if supporting(shape.problem.spec, target)]


def refuse_with_standard(**options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise TunekitError(f"--shapes standard chooses the configs itself, so it takes no --{given[0]}")


class StandardSearch(Search):
    def run(self, pool: Pool) -> list[Task]:
        self._owners: dict[tuple[str, Spec], Runner] = {}
        tasks = super().run(pool)
        self._withdraw_faulty_variants()
        return tasks

    def _plan(self, runner: Runner) -> None:
        """All compiles are queued at once, in the order of their problems."""
        target = runner.target
        if target.gpu in self._waiting:
            return
        super()._plan(runner)
        tasks = self._waiting[target.gpu]
        # What this search writes is no evidence for it, or its portfolios would change each time that it is resumed.
        standard = {shape.problem for shape in standard_shapes()}
        searched = [entry for entry in self._results.table if entry.problem not in standard]
        evidence = [*searched, *self._results.shipped]
        for task, chosen in zip(tasks, entrants([task.shape for task in tasks], evidence, target), strict=True):
            task.entrants = chosen
            runner.prepare(self._assignment(task))

    def _shapes_for(self, target: Target) -> list[Shape]:
        return served_on(super()._shapes_for(target), target)

    def _take(self, waiting: deque[Task], runner: Runner) -> Task:
        """A spec stays with the runner that has checked its variants and compiled SDPA's, until another has no work."""
        gpu = runner.target.gpu
        free = (task for task in waiting if self._owners.setdefault((gpu, task.shape.problem.spec), runner) is runner)
        waiting.remove(task := next(free, waiting[0]))
        return task

    def _assignment(self, task: Task) -> Assignment:
        problem, gpu = task.shape.problem, task.target.gpu
        return Assignment(
            problem,
            trials=0,
            labels={"name": task.shape.name},
            past=self._results.faults(problem.spec, gpu),
            last_final=self._results.last_final(problem, gpu),
            incumbent=self._results.table.get(problem, gpu),
            portfolio=task.entrants,
            is_benchmark=task.shape.extra.get("kind") == BENCHMARK,
        )

    def _withdraw_faulty_variants(self) -> None:
        """One that has failed on any problem leaves the entries of those that it had passed."""
        for task in self.tasks:
            problem, gpu = task.shape.problem, task.target.gpu
            final, faults = self._results.last_final(problem, gpu), self._results.faults(problem.spec, gpu)
            if final and (cleared := _without(final, faults)) != final:
                task.final = replace(cleared, at=now())
                self._results.add(task.final)


def _without(final: Final, faults: list[Trial]) -> Final:
    faulty = [trial.variant for trial in faults]
    kept = [each for each in final.contestants if each.status != "ok" or each.variant not in faulty]
    if len(kept) < len(final.contestants) and not any(each.status == "ok" and each.config for each in kept):
        kept = []  # SDPA alone makes no entry
    return replace(final, contestants=tuple(kept))
