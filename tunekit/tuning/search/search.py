"""A whole search. Every problem is tuned once for each GPU model, by whichever such card is free."""

import contextlib
import functools
import itertools
import math
import signal
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from tunekit.errors import TunekitError
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.problem import Problem, Spec
from tunekit.select.forms import passes
from tunekit.shapes import Shape, as_interpreted
from tunekit.tuning.measure.effort import estimate_us
from tunekit.tuning.search.tuner import Assignment, Event, Started
from tunekit.tuning.store.records import Final, Trial
from tunekit.tuning.store.results import ResultsFolder
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.pool import Pool, Runner, WorkerLostError, in_thread

# A problem that follows another of its spec starts from that one's winner and binaries, so it needs fewer trials.
FIRST_TRIALS, LATER_TRIALS, INTERPRETED_TRIALS = 80, 32, 4
_PREPARED_AHEAD = 2
_ATTEMPTS = 3
_LABEL_LENGTH = 500  # characters of a shapes file's cell that reach the log, whose lines have a limit
_REPLACEMENT_SECONDS = 60  # for a cluster to replace the last worker of a GPU model
_POLL_SECONDS = 0.25


@dataclass(eq=False)
class Task:
    """One problem on one GPU model, and what has become of it. It was never reached if it has no final or error."""

    shape: Shape
    target: Target
    total: int  # trials
    trials: list[Trial] = field(default_factory=list)
    final: Final | None = None
    unchanged: bool = False  # the final is an earlier run's
    cut_short: bool = False  # by Ctrl-C or the time limit
    error: TunekitError | None = None
    attempts: int = 0
    entrants: Sequence[Candidate] = ()  # of a standard problem


class Observer:
    """Told of a search's progress, by one thread at a time."""

    def waiting(self) -> None: ...
    def planned(self, tasks: Sequence[Task]) -> None: ...
    def started(self, task: Task, outdated: int) -> None: ...
    def measured(self, task: Task) -> None: ...
    def finished(self, task: Task) -> None: ...
    def interrupted(self) -> None: ...


class Search:
    def __init__(
        self,
        shapes: Sequence[Shape],
        trials: int | None,
        results: ResultsFolder,
        observer: Observer,
        deadline: float = math.inf,
    ) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self.tasks: list[Task] = []
        self._shapes, self._trials, self._results, self._observer = shapes, trials, results, observer
        self._deadline = deadline
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Task]] = {}  # by GPU model
        self._interrupted = False
        self._aborted: BaseException | None = None

    def run(self, pool: Pool) -> list[Task]:
        with self._catching_interrupt():
            runners = list(pool.new_runners(self._stopped))
            if len(runners) == 1 and not pool.can_grow:
                self._plan(runners[0])
                self._work(runners[0], _PREPARED_AHEAD)
            else:
                try:
                    self._share_out(runners, pool)
                except BaseException as error:
                    with self._lock:
                        self._aborted = error
                    raise
        return self.tasks

    def _share_out(self, idle: list[Runner], pool: Pool) -> None:
        busy: dict[Runner, Future[bool]] = {}
        if not idle:
            self._observer.waiting()
        last_busy = time.monotonic()
        while True:
            for runner in [runner for runner, work in busy.items() if work.done()]:
                if busy.pop(runner).result():
                    idle.append(runner)
            with self._lock:
                for runner in list(idle):
                    self._plan(runner)
                    if self._waiting[runner.target.gpu] and self._may_begin():
                        idle.remove(runner)
                        busy[runner] = in_thread(functools.partial(self._work, runner, ahead=0))
            if busy:
                last_busy = time.monotonic()
            elif self._stopped() or (self.tasks and not any(self._waiting.values())):
                return
            elif self.tasks and time.monotonic() > last_busy + _REPLACEMENT_SECONDS:
                for gpu, tasks in self._waiting.items():
                    for task in tasks:
                        self._finish(task, TunekitError(f"no worker with a {gpu} is left"))
                return
            time.sleep(_POLL_SECONDS)
            idle += pool.new_runners(self._stopped)

    def _work(self, runner: Runner, ahead: int) -> bool:
        """Tune waiting problems until there are none. Returns whether the runner is still there."""
        waiting, prepared = self._waiting[runner.target.gpu], set()
        while True:
            with self._lock:
                if not (waiting and self._may_begin()):
                    return True
                task = self._take(waiting, runner)
                task.attempts += 1
                assignment = self._assignment(task)
            # The first problem's compiles go first; those of the next ones are queued behind them.
            for each in [task, *itertools.islice(waiting, ahead)] if ahead else ():
                if each not in prepared:
                    prepared.add(each)
                    with contextlib.suppress(TunekitError):  # it is raised again in that problem's turn
                        runner.prepare(assignment if each is task else self._assignment(each))
            if not self._tune(runner, task, assignment):
                return False

    def _take(self, waiting: deque[Task], runner: Runner) -> Task:
        return waiting.popleft()

    def _tune(self, runner: Runner, task: Task, assignment: Assignment) -> bool:
        try:
            runner.tune(assignment, lambda event: self._note(task, event), self._stopped)
        except WorkerLostError as error:
            with self._lock:
                if task.attempts == _ATTEMPTS:
                    self._finish(task, TunekitError(f"{_ATTEMPTS} workers were lost while they tuned it"))
                else:
                    outlook = "has no winner yet, but its trials are kept" if self._stopped() else "goes on elsewhere"
                    warnings.warn(f"{error}; {task.shape} {outlook}", stacklevel=2)
                    self._waiting[task.target.gpu].appendleft(task)
            return False
        except TunekitError as error:
            if self._aborted:
                raise
            with self._lock:
                self._finish(task, error)
        else:
            with self._lock:
                task.cut_short = self._stopped() and len(task.trials) < task.total
                self._finish(task)
        return True

    def _note(self, task: Task, event: Event) -> None:
        with self._lock:
            if self._aborted:
                raise self._aborted
            if isinstance(event, Started):
                task.total, task.trials, outdated = event
                return self._observer.started(task, outdated)
            if isinstance(event, Final) and event == self._results.last_final(event.problem, event.gpu):
                task.final, task.unchanged = event, True
                return
            try:
                self._results.add(event)
            except TunekitError as error:  # a folder that takes no more records ends the whole search
                self._aborted = error
                raise
            if isinstance(event, Final):
                task.final = event
            else:
                if event.status != "ok":  # it may have passed its trial, and failed in the final
                    task.trials = [trial for trial in task.trials if trial.identity != event.identity]
                task.trials.append(event)
                self._observer.measured(task)

    def _finish(self, task: Task, error: TunekitError | None = None) -> None:
        task.error = error
        self._observer.finished(task)

    def _assignment(self, task: Task) -> Assignment:
        shape = task.shape
        labels = {"name": shape.name, "calls": str(shape.calls or ""), **shape.extra}
        kept = {name[:_LABEL_LENGTH]: text[:_LABEL_LENGTH] for name, text in labels.items() if text}
        return self._results.assignment(shape.problem, task.target, task.total, kept)

    def _plan(self, runner: Runner) -> None:
        target = runner.target
        if target.gpu in self._waiting:
            return
        tasks, specs = [], Counter[Spec]()
        for shape in self._shapes_for(target):
            usual = LATER_TRIALS if specs[shape.problem.spec] else FIRST_TRIALS
            tasks.append(Task(shape, target, self._trials or (INTERPRETED_TRIALS if target == INTERPRETER else usual)))
            specs[shape.problem.spec] += 1
        self._waiting[target.gpu] = deque(tasks)
        self.tasks += tasks
        self._observer.planned(tasks)

    def _shapes_for(self, target: Target) -> list[Shape]:
        return tuning_order(self._shapes, target)

    def _stopped(self) -> bool:
        return self._interrupted or self._aborted is not None or time.monotonic() > self._deadline

    def _may_begin(self) -> bool:
        """However short its time, a search tries for one new result, or the same command would never get further."""
        if self._interrupted or self._aborted is not None:
            return False
        return not self._stopped() or all(not task.attempts or task.unchanged or task.error for task in self.tasks)

    @contextlib.contextmanager
    def _catching_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C ends the trials and leaves the final to run. A second acts as usual."""
        usual = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(usual):
            yield
            return

        def stop(*_: object) -> None:
            self._interrupted = True
            signal.signal(signal.SIGINT, usual)
            self._observer.interrupted()

        signal.signal(signal.SIGINT, stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)


def tuning_order(shapes: Sequence[Shape], target: Target) -> list[Shape]:
    """The distinct problems as this card is to tune them; where their calls are counted, the costliest first."""
    shapes = [replace(shape, problem=passes(shape.problem)[0]) for shape in shapes]
    if any(shape.calls is not None for shape in shapes):
        totals = _merged(shapes)
        shapes = sorted(totals, key=lambda shape: -(shape.calls or 0) * estimate_us(shape.problem))
    if target == INTERPRETER:
        shapes = [replace(shape, problem=as_interpreted(shape.problem)) for shape in shapes]
    return _merged(shapes)


def _merged(shapes: Sequence[Shape]) -> list[Shape]:
    distinct: dict[Problem, Shape] = {}
    for shape in shapes:
        if (first := distinct.get(shape.problem)) is None:
            distinct[shape.problem] = shape
        elif shape.calls:
            distinct[shape.problem] = replace(first, calls=(first.calls or 0) + shape.calls)
    return list(distinct.values())
