"""What a search runs on. A runner tunes problems on one GPU, and a pool supplies the runners."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Protocol, TypeVar

from tunekit.errors import TunekitError
from tunekit.kernels.target import Target
from tunekit.problem import Problem
from tunekit.table.gpus import device_count
from tunekit.tuning.search.racer import race_portfolio
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.tuner import Assignment, Event, Tuner
from tunekit.tuning.workers.card import workers_for
from tunekit.tuning.workers.worker import Worker

Devices = str | int | Sequence[int] | None
T = TypeVar("T")


class WorkerLostError(Exception):
    """The worker went away through no fault of the problem, which can be redone elsewhere."""


class Runner(Protocol):
    @property
    def target(self) -> Target: ...

    def prepare(self, assignment: Assignment) -> None:
        """A hint that this assignment comes soon."""

    def tune(self, assignment: Assignment, emit: Callable[[Event], None], stopped: Callable[[], bool]) -> None: ...


class Pool(Protocol):
    can_grow: bool

    def new_runners(self, stopped: Callable[[], bool]) -> Sequence[Runner]:
        """Those that have come since the last call. Once the search has `stopped`, it does not wait long."""

    def close(self) -> None: ...


class LocalRunner:
    def __init__(self, worker: Worker, settings: SearchSettings) -> None:
        self._worker, self._settings = worker, settings
        self._prepared: dict[Problem, Tuner] = {}

    @property
    def target(self) -> Target:
        return self._worker.target

    def prepare(self, assignment: Assignment) -> None:
        if assignment.portfolio is not None:
            self._worker.precompile(assignment.problem, assignment.portfolio)
        else:
            self._prepared[assignment.problem] = Tuner(assignment, self._settings, self._worker)

    def tune(self, assignment: Assignment, emit: Callable[[Event], None], stopped: Callable[[], bool]) -> None:
        if assignment.portfolio is not None:
            return race_portfolio(assignment, self._worker, emit)
        tuner = self._prepared.pop(assignment.problem, None) or Tuner(assignment, self._settings, self._worker)
        return tuner.run(assignment, emit, stopped)


class LocalPool:
    """One worker for each chosen card. They share the machine's cores for compiling.

    For the standard problems a card has several, since their checks and SDPA's plans keep a core busier than the card.
    """

    can_grow = False

    def __init__(self, devices: Devices, settings: SearchSettings, standard: bool = False) -> None:
        ordinals, cores = parse_devices(devices), len(os.sched_getaffinity(0))
        if standard and (ordinals == ["cpu"] or not device_count()):
            raise TunekitError("the standard problems need a GPU; --dry-run --arch sm_90 counts them without one")
        share = max(1, cores // len(ordinals))
        workers = []
        with ExitStack() as stack:
            for ordinal in ordinals:
                workers.append(first := stack.enter_context(Worker(ordinal, cores if standard else share)))
                for _ in range(workers_for(int(ordinal or 0), share) - 1 if standard else 0):
                    workers.append(stack.enter_context(Worker(ordinal, beside=first)))
            self._runners = [LocalRunner(worker, settings) for worker in workers]
            self._workers = stack.pop_all()

    def new_runners(self, stopped: Callable[[], bool]) -> Sequence[Runner]:
        runners, self._runners = self._runners, []
        return runners

    def close(self) -> None:
        self._workers.close()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """In a daemon thread, unlike an executor's, so that the process can end though the call never does."""

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    result: Future[T] = Future()
    threading.Thread(target=run, daemon=True).start()
    return result


def parse_devices(devices: Devices) -> Sequence[int | str | None]:
    """`--devices` as what each `Worker` takes. None is the first GPU, or with no GPU the interpreter."""
    if devices is None:
        return [None]
    text = ",".join(map(str, devices)) if isinstance(devices, list | tuple | range) else str(devices)
    words = [word.strip().removeprefix("cuda:") for word in text.lower().split(",")]
    if words == ["cpu"]:
        return words
    if words != ["all"] and not all(word.isdecimal() for word in words):
        raise TunekitError(f"devices must be GPU numbers such as 0,1, or all, or cpu; not {text!r}")
    if not (count := device_count()):
        raise TunekitError(f"devices {text}: this machine has no GPU")
    ordinals = range(count) if words == ["all"] else list(dict.fromkeys(map(int, words)))
    if max(ordinals) >= count:
        raise TunekitError(f"there is no GPU {max(ordinals)}: this machine has {count}, numbered from 0")
    return ordinals
