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
    by_kernel: bool
    calls: int = 0
    calls_before_reset: int = 0


_tallies: dict[tuple[str, str], Tally] = {}


def stats(*, reset: bool = False) -> dict[str, dict[str, int]]:
    """Calls so far: {"kernels": {name: count}, "fallbacks": {reason: count}}.

    A backward pass counts as a call of its own. A graph's replays are not calls.
    """
    counts: dict[str, dict[str, int]] = {"kernels": {}, "fallbacks": {}}
    for (kind, name), tally in list(_tallies.items()):
        if tally.calls:
            counts[kind][name] = tally.calls
        if reset:
            tally.calls_before_reset += tally.calls
            tally.calls = 0
    return counts


def all_calls() -> Counter[tuple[str, str]]:
    """By the two keys of `stats`, whether the program has reset those or not."""
    return Counter({key: tally.calls_before_reset + tally.calls for key, tally in list(_tallies.items())})


def by_pytorch(reason: str) -> Explanation:
    return Explanation("torch", reason)


def tally_of(explanation: Explanation) -> Tally:
    key = ("kernels", explanation.kernel) if explanation.kernel else ("fallbacks", explanation.reason)
    return _tallies.get(key) or _tallies.setdefault(key, Tally(by_kernel=bool(explanation.kernel)))
