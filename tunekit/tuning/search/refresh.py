"""Checking and timing a table's entry again, from the entry alone."""

from collections.abc import Mapping
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.table import Entry
from tunekit.tuning.search.final import SDPA, Referee, candidate_of
from tunekit.tuning.store.records import Contestant, Final, Trial
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker

MAX_LAG = 0.03


class Review(NamedTuple):
    entry: Entry
    final: Final
    failures: list[Trial]
    faults: list[str]  # why the entry's winner, or a runner-up that could serve in its place, is no good

    @property
    def incumbent(self) -> Contestant | None:
        """The entry's winner, if it passed."""
        return next((each for each in self.final.ranking if "incumbent" in each.roles), None)

    @property
    def lag(self) -> float:
        """How far the entry's winner is behind one that beat it clearly, as a fraction of that one's time."""
        ours, best = self.incumbent, self.final.winner
        return ours.time_us / best.time_us - 1 if ours and best and ours.time_us and best.time_us else 0.0

    @property
    def failed(self) -> bool:
        return bool(self.faults) or self.lag > MAX_LAG


def precompile(entry: Entry, worker: Worker, families: Mapping[str, str]) -> None:
    leaders = _leaders(entry, worker, families)
    worker.precompile(entry.problem, [each for each in leaders if isinstance(each, Candidate) and each != SDPA])


def review(entry: Entry, worker: Worker, families: Mapping[str, str]) -> Review:
    leaders = _leaders(entry, worker, families)
    incumbent = leaders[0] if isinstance(leaders[0], Candidate) else None
    referee = Referee(worker, entry.problem, {"name": entry.name} if entry.name else {}, incumbent)
    runnable = [each for each in leaders if isinstance(each, Candidate)]
    final, failed = referee.hold_final(runnable, check_all=True)

    faults = [] if incumbent else [f"the winner is no longer valid: {leaders[0]}"]
    for outcome in failed:
        who = "the winner" if outcome.candidate == incumbent else f"the runner-up {outcome.candidate}"
        faults.append(f"{who} failed ({outcome.status}): {outcome.reason}")
    if incumbent == SDPA and not final.baseline:
        faults.append("SDPA no longer computes this problem")
    return Review(entry, final, [referee.trial_of(each) for each in failed], faults)


def _leaders(entry: Entry, worker: Worker, families: Mapping[str, str]) -> list[Candidate | TunekitError]:
    """Each of them, or why it cannot run today."""
    leaders: list[Candidate | TunekitError] = []
    for choice in entry.leaders:
        try:
            leaders.append(candidate_of(choice, families, entry.problem, worker.target))
        except TunekitError as error:
            leaders.append(error)
    return leaders
