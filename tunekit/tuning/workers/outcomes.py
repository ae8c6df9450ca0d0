"""What a worker is asked about, and what it answers. Plain data, so that its caller needs no torch."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.family import Config, format_config
from tunekit.problem import Spec

NOISE = 0.01  # a kernel raced against itself reads within this share of its own time
NO_ROOM = "its output and workspace do not fit in the card's memory"  # the reason of a rejection


@dataclass(frozen=True)
class Candidate:
    """A config with a value for every knob."""

    family: str  # a built-in family's name, or the path of a user's
    config: Config

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.config.items())))

    def __str__(self) -> str:
        return f"{self.family} {format_config(self.config)}"


class Built(NamedTuple):
    """A candidate that has been built."""

    candidate: Candidate
    spec: Spec
    binary: Binary | None  # the interpreter needs none


class Timing(NamedTuple):
    time_us: float  # the median over the rounds
    spread_us: float  # their interquartile range

    @classmethod
    def of(cls, rounds_us: Sequence[float]) -> "Timing":
        if len(rounds_us) == 1:
            return cls(rounds_us[0], 0.0)
        low, median, high = statistics.quantiles(rounds_us, method="inclusive")
        return cls(median, high - low)

    def beats(self, other: "Timing") -> bool:
        """Whether this is a clear win in one race. Two timings of which neither beats the other are a tie."""
        return other.time_us - self.time_us > max(NOISE * other.time_us, (self.spread_us + other.spread_us) / 2)


class Measure(NamedTuple):
    """The element of one result that came nearest to failing."""

    result: str  # its name, such as "out" or "dq"
    error: float  # its distance from the reference
    allowed: float

    @property
    def used(self) -> float:
        return self.error / self.allowed


class Finding(NamedTuple):
    """One variant on one set of inputs."""

    case: str
    error: float  # the largest absolute difference from the reference, of the output or of any gradient
    used: float  # the largest share of the allowed error, over all results
    fault: str | None = None
    apart: float | None = None  # the largest difference from another variant, over the whole output or gradients
    measures: tuple[Measure, ...] = ()

    @classmethod
    def of(cls, case: str, measures: tuple[Measure, ...], fault: str | None, apart: float | None) -> "Finding":
        error = max((measure.error for measure in measures if measure.result != "lse"), default=0.0)
        return cls(case, error, max((measure.used for measure in measures), default=0.0), fault, apart, measures)


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    status: str  # ok, wrong, rejected, compile_error, crashed or timeout
    reason: str | None = None  # one line, unless the status is ok
    source_hash: str = ""
    compiler: str = ""
    registers: int | None = None
    shared_bytes: int | None = None
    findings: tuple[Finding, ...] = ()  # on the problem's own inputs
    timing: Timing | None = None
    binary_findings: tuple[Finding, ...] = ()  # on the other calls that the same binary serves

    @property
    def error(self) -> float | None:
        """The largest absolute error over the problem's inputs; infinite where a result was not finite."""
        return max((finding.error for finding in self.findings), default=None)


class Conditions(NamedTuple):
    """The card's state during a race. What NVML could not tell is None."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    throttling: str | None = None  # the reasons, such as "power, thermal"; empty if the card ran free
    other_processes: int | None = None

    @property
    def warning(self) -> str | None:
        return "another process is using the GPU, so times may be disturbed" if self.other_processes else None


class Race(NamedTuple):
    """One interleaved race. Only its own times can be compared with each other."""

    outcomes: list[Outcome]  # in the order asked; those that are ok have a timing
    baseline: Timing | None  # default SDPA, with a mask built for it if need be, where it can express the problem
    conditions: Conditions


class Score(NamedTuple):
    """One contestant's result, or why it has none."""

    timing: Timing | None = None
    peak_bytes: int | None = None  # allocated during one call, with its output
    reason: str | None = None
    form: str = ""  # which of a library's ways was timed


class Row(NamedTuple):
    """One problem of a benchmark."""

    served_by: str
    ours: Score  # with no timing if the output was wrong
    peers: dict[str, Score]
    conditions: Conditions = Conditions()
    kernels: str = ""  # of a random call: each pass's variant, or why PyTorch served
