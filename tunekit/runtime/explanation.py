"""What served the calls and why: the answer of `explain`, and the counts of `stats`."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tunekit.kernels.family import Config


class Explanation(NamedTuple):
    """What serves a call, and why."""

    backend: str  # "tunekit" or "torch"
    reason: str
    family: str | None = None
    config: Config | None = None
    match: str | None = None  # "exact" or "near" where an entry of the table decided
    stale: bool = False  # the entry was measured on other templates or with another compiler
    kernel: str | None = None  # the name under which `stats` counts it

    def __str__(self) -> str:
        return f"{self.kernel or 'PyTorch'}: {self.reason}"


@dataclass(slots=True)
class Tally:
    name: str  # of the kernel, or why PyTorch serves
    by_kernel: bool
    interface: str = ""  # through which the calls came; empty for SDPA and `tunekit.attention`
    calls: int = 0
    calls_before_reset: int = 0

    def through(self, interface: str) -> "Tally":
        return _tally(self.name, self.by_kernel, interface)


TallyKey = tuple[str, bool, str]  # its first fields
_tallies: dict[TallyKey, Tally] = {}


def stats(*, reset: bool = False) -> dict[str, dict[str, int]]:
    """Calls so far: {"kernels": {name: count}, "fallbacks": {reason: count}}.

    A backward pass counts as a call of its own. A graph's replays are not calls.
    """
    counts: dict[str, dict[str, int]] = {"kernels": {}, "fallbacks": {}}
    for tally in list(_tallies.values()):
        if tally.calls:
            of_its_kind = counts["kernels" if tally.by_kernel else "fallbacks"]
            of_its_kind[tally.name] = of_its_kind.get(tally.name, 0) + tally.calls
        if reset:
            tally.calls_before_reset += tally.calls
            tally.calls = 0
    return counts


def all_calls() -> Counter[TallyKey]:
    """Whether the program has reset `stats` or not."""
    return Counter({key: tally.calls_before_reset + tally.calls for key, tally in list(_tallies.items())})


def by_pytorch(reason: str) -> Explanation:
    return Explanation("torch", reason)


def tally_of(explanation: Explanation, interface: str = "") -> Tally:
    return _tally(explanation.kernel or explanation.reason, bool(explanation.kernel), interface)


def _tally(name: str, by_kernel: bool, interface: str) -> Tally:
    key = name, by_kernel, interface
    return _tallies.get(key) or _tallies.setdefault(key, Tally(*key))
