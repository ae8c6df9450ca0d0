"""What a search records: each trial, and each final."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tunekit.kernels.family import Config
from tunekit.problem import Problem
from tunekit.table import TORCH

STATUSES = ("ok", "wrong", "rejected", "compile_error", "crashed", "timeout")


def now() -> str:
    """UTC, in a form that sorts as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What became of one variant. Only an `ok` one has a time."""

    family: str
    config: Config
    source_hash: str = ""
    compiler: str = ""
    status: str = "ok"
    reason: str | None = None
    time_us: float | None = None
    error: float | None = None  # against the reference

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"the status cannot be {self.status!r:.40}")
        if (self.status == "ok") != (self.time_us is not None):
            raise ValueError("a measurement has a time if, and only if, it is ok")

    @property
    def variant(self) -> tuple[object, ...]:
        """Equal for one binary that is launched in one way."""
        return self.family, self.source_hash, self.compiler, frozenset(self.config.items())


@dataclass(frozen=True, kw_only=True)
class _Event:
    """Where and when a record was made."""

    gpu: str
    arch: str
    sms: int
    problem: Problem
    labels: Mapping[str, str] = field(default_factory=dict)  # a shapes file's other columns, such as `name`
    versions: Mapping[str, str] = field(default_factory=dict)  # tunekit, torch, cudnn, driver
    at: str = field(default_factory=now)

    @property
    def name(self) -> str:
        return self.labels.get("name", "")


@dataclass(frozen=True, kw_only=True)
class Trial(Measurement, _Event):
    """One variant checked and timed on one problem and one GPU."""

    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def tflops(self) -> float | None:
        return self.problem.flops / self.time_us / 1e6 if self.time_us else None

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for repeats of one measurement, of which the newest counts."""
        return self.gpu, self.problem, *self.variant


@dataclass(frozen=True, kw_only=True)
class Contestant(Measurement):
    """One variant, or PyTorch, in a final."""

    spread: float | None = None  # of its rounds' times, as a fraction of `time_us`
    tied: bool = False  # it did not win, but the final could not tell it from the winner
    roles: tuple[str, ...] = ()  # "incumbent", "default"


@dataclass(frozen=True, kw_only=True)
class Final(_Event):
    """An interleaved race. The newest for a GPU and problem makes the table's entry, or with no winner removes it."""

    contestants: tuple[Contestant, ...]  # the winner, the other ok ones by time, then those that failed
    telemetry: Mapping[str, Any] = field(default_factory=dict)  # clocks, temperature, throttling
    all_checked: bool = False  # every kernel of the ranking has passed the full check, so the entry keeps them all

    @property
    def ranking(self) -> list[Contestant]:
        """The contestants that passed, the winner first."""
        return [contestant for contestant in self.contestants if contestant.status == "ok"]

    @property
    def winner(self) -> Contestant | None:
        return next(iter(self.ranking), None)

    @property
    def baseline(self) -> Contestant | None:
        """PyTorch, where it can compute the problem."""
        return next((contestant for contestant in self.ranking if contestant.family == TORCH), None)


Record = Trial | Final


@dataclass
class History:
    """The records of some logs, oldest first."""

    trials: list[Trial] = field(default_factory=list)
    finals: list[Final] = field(default_factory=list)


def current(trials: Iterable[Trial]) -> list[Trial]:
    """Of the repeats of one measurement, the newest, in the place of the first."""
    return list({trial.identity: trial for trial in trials}.values())
