"""What a table holds for one GPU and problem."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tunekit.problem import Problem

TORCH = "torch"  # the family of an entry where PyTorch's SDPA won
SHIPPED_NAME = "shipped"  # names the table in the package, wherever a path is taken


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One contestant of a final."""

    family: str
    config: Mapping[str, int | bool | str]
    time_us: float
    spread: float = 0.0  # of the time over the final's rounds, as a fraction of it
    error: float | None = None  # against the reference, as the check reports it
    source_hash: str | None = None
    compiler: str | None = None


@dataclass(frozen=True, kw_only=True)
class Entry(Choice):
    """The winner for one GPU and problem, the next few configs, and the evidence."""

    gpu: str
    arch: str
    sms: int
    problem: Problem
    name: str = ""
    sdpa_us: float | None = None  # PyTorch's time in the same final
    runners_up: tuple[Choice, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)  # of tunekit, driver, torch, cudnn
    measured: str = ""  # UTC, in ISO 8601
    match: str = "exact"  # "near" when a lookup offers it for another problem or GPU. Not stored
    source: str = field(default="", compare=False)  # the file that it was read from, or "shipped". Not stored

    @property
    def leaders(self) -> tuple[Choice, ...]:
        """The winner, then the runners-up."""
        return (self, *self.runners_up)

    @property
    def speedup(self) -> float | None:
        """SDPA's time over the winner's."""
        return self.sdpa_us / self.time_us if self.sdpa_us else None

    @property
    def tflops(self) -> float:
        return self.problem.flops / self.time_us / 1e6


def order(entry: Entry) -> tuple[object, ...]:
    """The key by which files and data frames sort entries."""
    p = entry.problem
    return entry.gpu, p.dim, p.v_dim, repr(p.spec), p.seq, p.kv_seq, p.batch, p.heads, p.kv_heads, repr(p)
