"""The search of one problem on one card: trials in batches, then the final."""

import contextlib
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.family import Variant
from tunekit.kernels.target import INTERPRETER
from tunekit.problem import Problem
from tunekit.select.variants import best_of_each_kind
from tunekit.table import Entry
from tunekit.tuning.search.final import Referee, candidate_of, versions
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.surrogate import Reuse
from tunekit.tuning.store.records import Final, Trial
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker

MAX_EXHAUSTIVE = 50_000
_LEADERS, _INTERPRETED_LEADERS = 4, 2
_KIND_LAG = 1.25  # a kind's best joins the leaders if it is this close, to serve where they cannot
_LEAST_BATCH, _EXHAUSTIVE_BATCH = 4, 256
_NEVER_RAN = ("compile_error", "crashed", "timeout")


class AllFailedError(TunekitError):
    """Every variant that was tried failed. Unlike bad input, this is a failed check."""


@dataclass(frozen=True)
class Assignment:
    """A problem, and all that the results folder knows that bears on it. Families go by name."""

    problem: Problem
    trials: int
    labels: Mapping[str, str] = field(default_factory=dict)
    past: Sequence[Trial] = ()  # of this problem on this GPU, oldest first
    last_final: Final | None = None
    incumbent: Entry | None = None
    winners: Sequence[Candidate] = ()  # to start from: the config in use, then those of the nearest problems
    # From the nearest problems with the same binaries: a time over that problem's best, or None if it did not compile.
    related: Mapping[Candidate, float | None] = field(default_factory=dict)
    # A standard problem has no trials: these configs race on it. `past` then holds the failures of its whole spec.
    portfolio: Sequence[Candidate] | None = None
    is_benchmark: bool = False  # it gets a longer race


class Started(NamedTuple):
    """What a search starts with."""

    total: int  # the trials that it is to end with
    kept: list[Trial]
    outdated: int  # earlier trials of another template or compiler


Event = Started | Trial | Final  # where nothing has changed, the final is the assignment's `last_final`


class Tuner:
    """Making one starts the compiles of its first batch, so that they can overlap the problem before it."""

    def __init__(self, assignment: Assignment, settings: SearchSettings, worker: Worker) -> None:
        from tunekit.tuning.search.study import ConfigStudy  # Optuna loads while the worker loads PyTorch

        self.assignment, self._settings, self._worker = assignment, settings, worker
        self._grids = settings.runnable(assignment.problem, worker.target)
        self._trials, self._outdated = self._trusted(assignment.past)
        self._batch_size = max(_LEAST_BATCH, worker.compilers)

        self._queue: list[Candidate] = []
        by_name = {grid.family.name: grid for grid in self._grids.values()}
        self._study = ConfigStudy(by_name, f"{settings.seed} {assignment.problem}", settings.sampler)
        if settings.exhaustive:
            every = (Candidate(source, config) for source, grid in self._grids.items() for config in grid)
            self._queue = [each for each in itertools.islice(every, MAX_EXHAUSTIVE + 1) if each not in self._trials]
            self._total = len(self._queue) + len(self._trials)
            if self._total > MAX_EXHAUSTIVE:
                raise TunekitError(f"an exhaustive search takes at most {MAX_EXHAUSTIVE:,} configs: narrow the space")
        else:
            self._total = max(assignment.trials, len(self._trials))
            for candidate, trial in self._trials.items() if self._left else ():
                self._tell(candidate, trial.time_us)
            first = min(self._batch_size, self._left)
            self._learn_from(assignment, first // 8)
            # New configs compile while the card is busy. The rest of the batch is left for those that will be built
            # by then, among them the winners of the problems that finish meanwhile.
            self._queue = self._ask(first - 3 * first // 8, Reuse.AVOID)
        worker.precompile(assignment.problem, self._queue[: self._batch_size])

    def run(self, assignment: Assignment, emit: Callable[[Event], None], stopped: Callable[[], bool]) -> None:
        """`assignment` is the one that this tuner was made for, brought up to date. The last event is the final."""
        self.assignment, earlier = assignment, len(self._trials)
        emit(Started(self._total, list(self._trials.values()), self._outdated))
        self._learn_from(assignment, self._batch_size // 3)
        referee = Referee(self._worker, assignment.problem, assignment.labels)

        def done() -> bool:
            return stopped() and any(trial.status == "ok" for trial in self._trials.values())

        while not done() and (batch := self._next_batch()):
            for outcome in self._worker.measure(assignment.problem, batch):
                emit(trial := referee.trial_of(outcome))
                self._trials[outcome.candidate] = trial
                if not self._settings.exhaustive:
                    self._tell(outcome.candidate, trial.time_us)
                if done():
                    break
            if stopped():
                break
        if len(self._trials) == earlier and assignment.last_final and self._stands(assignment.last_final):
            emit(assignment.last_final)
        else:
            self._decide(referee, emit)

    @property
    def _left(self) -> int:
        return self._total - len(self._trials)

    def _next_batch(self) -> list[Candidate]:
        if self._settings.exhaustive:
            batch, self._queue = self._queue[:_EXHAUSTIVE_BATCH], self._queue[_EXHAUSTIVE_BATCH:]
            return batch
        batch, self._queue = self._queue, []
        reuse = Reuse.PREFER if batch else Reuse.SLIGHTLY_PREFER
        return batch + self._ask(min(self._batch_size, self._left) - len(batch), reuse)

    def _ask(self, count: int, reuse: Reuse) -> list[Candidate]:
        """The study knows a family by its name, and the worker by its source."""
        return [Candidate(self._settings.sources[each.family], each.config) for each in self._study.ask(count, reuse)]

    def _tell(self, candidate: Candidate, time_us: float | None) -> None:
        self._study.tell(Candidate(self._grids[candidate.family].family.name, candidate.config), time_us)

    def _learn_from(self, assignment: Assignment, starts: int) -> None:
        self._study.relate(assignment.related)
        self._study.start_from(map(self._adapted, assignment.winners), max(1, starts))

    def _adapted(self, winner: Candidate) -> Candidate:
        """Another problem's config as its family would adapt it to this one's features."""
        if grid := self._grids.get(self._settings.sources.get(winner.family, "")):
            with contextlib.suppress(TunekitError):
                stored = grid.family.complete(winner.config)
                adapted = grid.family.borrowed(self.assignment.problem.spec, stored, self._worker.target)
                return Candidate(winner.family, next(filter(grid.holds, adapted), stored))
        return winner

    def _trusted(self, past: Sequence[Trial]) -> tuple[dict[Candidate, Trial], int]:
        """The earlier trials within today's space that today's template and compiler would repeat, and how many not."""
        trusted, outdated = {}, set()
        for trial in past:
            grid = self._grids.get(source := self._settings.sources.get(trial.family, ""))
            with contextlib.suppress(TunekitError):
                if grid is None or not grid.holds(config := grid.family.complete(trial.config)):
                    continue
                variant = Variant(grid.family, trial.problem.spec, config, self._worker.target)
                if (trial.source_hash, trial.compiler) == (variant.source_hash, compiler_version(grid.family.language)):
                    trusted[Candidate(source, config)] = trial
                else:
                    outdated.add(Candidate(source, config))
        # Where nothing of a family has run, the machine may have been at fault: a full disk, say, or a missing library.
        ran = {each.family for each, trial in trusted.items() if trial.status not in _NEVER_RAN}
        return {each: trial for each, trial in trusted.items() if each.family in ran}, len(outdated - trusted.keys())

    def _leaders(self) -> list[Candidate]:
        times = {each: trial.time_us for each, trial in self._trials.items() if trial.time_us}
        ranked = sorted(times, key=times.__getitem__)
        leaders = ranked[: _INTERPRETED_LEADERS if self._worker.target == INTERPRETER else _LEADERS]
        return leaders + [each for each in best_of_each_kind(ranked) if times[each] <= _KIND_LAG * times[ranked[0]]]

    def _stands(self, final: Final) -> bool:
        """Whether that final made the entry, on today's versions, with today's best trial among its contestants."""
        if not (
            self.assignment.incumbent and final.versions == versions(self._worker) and (leaders := self._leaders())
        ):
            return False
        best = self._trials[leaders[0]]
        return final.at > best.at and any(each.variant == best.variant for each in final.ranking)

    def _decide(self, referee: Referee, emit: Callable[[Event], None]) -> None:
        incumbent = self._incumbent()
        source, grid = next(iter(self._grids.items()))
        default = Candidate(source, grid.default or {})
        outside = self._settings.narrowed and grid.point(default.config) is None and default != incumbent
        referee = replace(referee, incumbent=incumbent, default=default, compared_only=[default] if outside else [])
        after_failure = False
        while leaders := self._leaders():
            final, failures = referee.hold_final(leaders, check_all=after_failure)
            after_failure = True
            for outcome in failures:
                emit(trial := referee.trial_of(outcome))
                if outcome.candidate in self._trials:
                    self._trials[outcome.candidate] = trial
            if any(self._trials[leader].status == "ok" for leader in leaders):
                return emit(final)
            if any(outcome.candidate == incumbent for outcome in failures):
                emit(replace(final, contestants=final.contestants[len(final.ranking) :]))  # a wrong entry must go
        counts = Counter(trial.status for trial in self._trials.values())
        first = next(iter(self._trials.values()))
        summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        every = "the only variant" if counts.total() == 1 else f"all {counts.total()} variants"
        raise AllFailedError(f"{every} failed ({summary}); the first: {first.reason}")

    def _incumbent(self) -> Candidate | None:
        if (assignment := self.assignment).incumbent is None:
            return None
        try:
            return candidate_of(assignment.incumbent, self._settings.sources, assignment.problem, self._worker.target)
        except TunekitError as error:
            warnings.warn(
                f"the previous winner of {assignment.problem} is left out of the final: {error}", stacklevel=2
            )
            return None
