"""Internal: the trial log, a search's only durable record. JSON Lines, one file a run, each line whole in itself."""

import gzip
import json
import math
import os
import time
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tunekit.errors import TunekitError
from tunekit.kernels.family import Config
from tunekit.problem import Problem

FORMAT_VERSION = 1
STATUSES = ("ok", "wrong", "rejected", "compile_error", "crashed", "timeout")
TORCH = "torch"  # the family of PyTorch's own attention, whose config is empty
_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("gpu", "arch", "at", "family", "source_hash", "compiler", "reason"), str),
    **dict.fromkeys(("sms", "registers", "shared_bytes"), int),
    **dict.fromkeys(("time_us", "error", "spread"), (int, float)),
    "telemetry": dict,
}
_SHARED: dict[str, type | tuple[type, ...]] = {"config": (int, str), "labels": str, "versions": str}  # of their values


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
        if self.status not in STATUSES or not isinstance(self.config, Mapping):
            raise ValueError("a measurement needs a known status and a config")
        if self.status == "ok" and not 0 < (self.time_us or 0) < math.inf:
            raise ValueError("an ok measurement needs a time")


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


@dataclass(frozen=True, kw_only=True)
class Trial(Measurement, _Event):
    """One variant checked and timed on one problem and one GPU."""

    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for repeats of one measurement, of which the newest counts."""
        knobs = sorted(self.config)
        return (
            self.gpu,
            self.problem,
            self.family,
            self.source_hash,
            self.compiler,
            *knobs,
            *map(self.config.get, knobs),
        )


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

    def add(self, record: Record) -> None:
        if isinstance(record, Trial):
            self.trials.append(record)
        else:
            self.finals.append(record)


def current(trials: Iterable[Trial]) -> list[Trial]:
    """Of the repeats of one measurement, the newest, in the place of the first."""
    return list({trial.identity: trial for trial in trials}.values())


class LogWriter:
    """Appends to a file of its own, so it needs no lock. A record is with the operating system once written."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = open(self.path, "xb", buffering=0)  # noqa: SIM115
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise TunekitError(f"cannot write to the results folder {folder}: {cause}") from error

    def write(self, record: Record) -> None:
        rest = encode(record).encode() + b"\n"
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise TunekitError(f"cannot write {self.path}: {error.strerror}; the trials so far are kept") from error

    def __enter__(self) -> "LogWriter":
        return self

    def __exit__(self, *_: object) -> None:
        empty = os.fstat(self._file.fileno()).st_size == 0
        self._file.close()
        if empty:
            self.path.unlink(missing_ok=True)


def log_files(source: Path) -> list[Path]:
    """A results folder's logs, not those of the folders inside it; or the one log named."""
    if source.is_file():
        if not source.name.endswith((".jsonl", ".jsonl.gz")):
            raise TunekitError(f"{source} is neither a results folder nor a .jsonl log")
        return [source]
    if not source.is_dir():
        raise TunekitError(f"no results folder at {source}")
    return sorted([*source.glob("*.jsonl"), *source.glob("*.jsonl.gz")])


def read_logs(*sources: Path, trials: bool = True) -> History:
    """All records in these results folders or files. One that was copied to several of them counts once.

    Reading the finals alone is many times faster.
    """
    paths = [path for source in sources for path in log_files(source)]
    records = {line: record for path in paths for line, record in _read(path, trials)}
    history = History()
    for record in sorted(records.values(), key=lambda record: record.at):
        history.add(record)
    return history


def encode(record: Record) -> str:
    kind = "trial" if isinstance(record, Trial) else "final"
    values = {"format": FORMAT_VERSION, "record": kind} | _present(vars(record))
    values["problem"] = _present(record.problem.flags())
    if isinstance(record, Final):
        values["contestants"] = [_present(vars(contestant)) for contestant in record.contestants]
    return json.dumps(values, separators=(",", ":"))


def decode(line: str | bytes) -> Record | None:
    """None for a kind of record, and nothing for a field, that a later release has added."""
    values = json.loads(line)
    if values["format"] > FORMAT_VERSION:
        raise _NewerFormatError(f"its format version is {values['format']}, and this tunekit reads {FORMAT_VERSION}")
    if values["record"] not in ("trial", "final"):
        return None
    values["problem"] = _problem(tuple(values["problem"].items()))
    if not values["at"]:
        raise ValueError("a record needs its time")
    if values["record"] == "trial":
        return Trial(**_known(Trial, values))
    for each in values["contestants"]:
        each["roles"] = tuple(each.get("roles", ()))
    values["contestants"] = tuple(Contestant(**_known(Contestant, each)) for each in values["contestants"])
    return Final(**_known(Final, values))


class _NewerFormatError(Exception):
    pass


def _read(path: Path, trials: bool) -> Iterator[tuple[bytes, Record]]:
    """A torn last line is what a killed or running search leaves, so only other damage draws a warning."""
    damaged = []
    try:
        with gzip.open(path) if path.suffix == ".gz" else open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip() and (trials or b'"final"' in line) and (record := decode(line)):
                        yield line.strip(), record
                except (ValueError, TypeError, KeyError, AttributeError):
                    if line.endswith(b"\n"):
                        damaged.append(number)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        warnings.warn(f"{path}: read only up to the damage: {error}", stacklevel=2)
    except FileNotFoundError:  # a search beside this one has just removed its empty log
        return
    except OSError as error:
        raise TunekitError(f"cannot read {path}: {error.strerror}") from error
    except _NewerFormatError as error:
        raise TunekitError(f"cannot read {path}: {error}; upgrade tunekit") from None
    if damaged:
        warnings.warn(f"{path}: skipped {len(damaged)} damaged line(s), the first at line {damaged[0]}", stacklevel=2)


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, which the error of a wrong result can be."""
    return {
        name: value
        for name, value in values.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }


def _known(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of this kind's fields, with their types checked. Records share equal mappings, to save memory."""
    known = {}
    for name, types in _field_types(kind):
        if (value := values.get(name)) is not None:
            if not isinstance(value, types):
                raise TypeError(f"{name} has the wrong type")
            known[name] = _shared(name, tuple(values[name].items())) if name in _SHARED else value
    return known


@cache
def _field_types(kind: type) -> tuple[tuple[str, type | tuple[type, ...]], ...]:
    return tuple((each.name, _TYPES.get(each.name, object)) for each in fields(kind))


@lru_cache(maxsize=16384)
def _shared(name: str, items: tuple[tuple[str, Any], ...]) -> Mapping[str, Any]:
    if not all(isinstance(value, _SHARED[name]) for _, value in items):
        raise TypeError(f"a value of {name} has the wrong type")
    return dict(items)


@lru_cache(maxsize=4096)
def _problem(flags: tuple[tuple[str, Any], ...]) -> Problem:
    return Problem.of(**dict(flags))
