"""What `tunekit search` shows on stderr while it runs."""

import os
import sys
from collections.abc import Sequence
from typing import Self

from rich import progress
from rich.console import Console

from tunekit.kernels.target import INTERPRETER
from tunekit.reports.wording import count, family_name
from tunekit.terminal import say
from tunekit.tuning.search.search import Observer, Task

_SLOW_TO_INTERPRET = 2048 * 2048  # (query, key) pairs


class Progress(Observer):
    """A bar for each running problem on a terminal; elsewhere, a line as each one ends."""

    def __init__(self) -> None:
        console = Console(file=getattr(sys.stderr, "unfiltered", sys.stderr), soft_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._rows: dict[Task, progress.TaskID] = {}
        self._planned = self._finished = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def waiting(self) -> None:
        say("Waiting for the cluster's first worker.")

    def planned(self, tasks: Sequence[Task]) -> None:
        self._planned += len(tasks)
        if tasks[0].target != INTERPRETER:
            return say(f"Tuning {count(len(tasks), 'problem')} on {tasks[0].target.gpu}.")
        say("These times tell nothing about a GPU: they are from Triton's CPU interpreter.")
        say("It runs each problem with a batch of 1 and one head.")
        if any(task.shape.problem.seq * task.shape.problem.kv_seq > _SLOW_TO_INTERPRET for task in tasks):
            say("A long sequence takes it minutes a trial; --seq 1024 takes seconds.")

    def started(self, task: Task, outdated: int) -> None:
        if task.trials:
            say(f"Resuming {task.shape}: {len(task.trials)} of {count(task.total, 'trial')} are done.")
        if outdated:
            say(f"{task.shape}: ignoring {count(outdated, 'earlier trial')} of another template or compiler.")
        if task not in self._rows:
            self._rows[task] = self._bar.add_task(str(task.shape)[:60], total=task.total, note="")
        self.measured(task)

    def measured(self, task: Task) -> None:
        best = min(((trial.time_us, trial.family) for trial in task.trials if trial.time_us), default=None)
        note = f"best {best[0]:,.1f} us ({best[1]})" if best else "compiling"
        final = ", final" if len(task.trials) >= task.total else ""
        self._bar.update(self._rows[task], completed=len(task.trials), note=note + final)

    def finished(self, task: Task) -> None:
        self._finished += 1
        if task in self._rows:
            self._bar.remove_task(self._rows.pop(task))
        if task.error:
            named = str(task.error).startswith(f"{task.shape} ")
            say(f"error: {task.error}" if named else f"error: {task.shape}: {task.error}")
        elif self._planned > 1 and task.final and (winner := task.final.winner):
            result = f"{family_name(winner.family)}, {winner.time_us:,.1f} us"
            say(f"[{self._finished}/{self._planned}] {task.shape}: {result}")

    def interrupted(self) -> None:
        # From a signal handler, which may have interrupted a write to sys.stderr.
        os.write(2, b"\nFinishing with the best so far. Ctrl-C again quits at once; the trials are kept.\n")
