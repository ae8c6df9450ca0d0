"""Internal: the cards that a search runs on, and those of this machine."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol

from tunekit.errors import TunekitError
from tunekit.kernels.target import Target
from tunekit.problem import Problem
from tunekit.tuning.search.settings import Settings
from tunekit.tuning.search.tuner import Event, Job, Tuner
from tunekit.tuning.workers.worker import Worker, gpu_count

Devices = str | int | Sequence[int] | None


class CardLostError(Exception):
    """The card went away through no fault of the problem, which can be redone elsewhere."""


class Card(Protocol):
    @property
    def target(self) -> Target: ...

    def prepare(self, job: Job) -> None:
        """A hint that this job comes soon."""

    def tune(self, job: Job, emit: Callable[[Event], None], stopped: Callable[[], bool]) -> None: ...


class Fleet(Protocol):
    can_grow: bool

    def new_cards(self) -> Sequence[Card]:
        """Those that have come since the last call."""

    def close(self) -> None: ...


class LocalCard:
    def __init__(self, worker: Worker, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self._prepared: dict[Problem, Tuner] = {}

    @property
    def target(self) -> Target:
        return self._worker.target

    def prepare(self, job: Job) -> None:
        self._prepared[job.problem] = Tuner(job, self._settings, self._worker)

    def tune(self, job: Job, emit: Callable[[Event], None], stopped: Callable[[], bool]) -> None:
        tuner = self._prepared.pop(job.problem, None) or Tuner(job, self._settings, self._worker)
        tuner.run(job, emit, stopped)


class LocalFleet:
    """One worker for each chosen card. They share the machine's cores for compiling."""

    can_grow = False

    def __init__(self, devices: Devices, settings: Settings) -> None:
        ordinals = parse_devices(devices)
        compilers = max(1, len(os.sched_getaffinity(0)) // len(ordinals))
        with ExitStack() as stack:
            self._cards = [LocalCard(stack.enter_context(Worker(each, compilers)), settings) for each in ordinals]
            self._workers = stack.pop_all()

    def new_cards(self) -> Sequence[Card]:
        cards, self._cards = self._cards, []
        return cards

    def close(self) -> None:
        self._workers.close()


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
    if not (count := gpu_count()):
        raise TunekitError(f"devices {text}: this machine has no GPU")
    ordinals = range(count) if words == ["all"] else list(dict.fromkeys(map(int, words)))
    if max(ordinals) >= count:
        raise TunekitError(f"there is no GPU {max(ordinals)}: this machine has {count}, numbered from 0")
    return ordinals
