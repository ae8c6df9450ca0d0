"""Choosing a winner. Only an interleaved race ranks variants, and only the full check confirms one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunekit.errors import TunekitError
from tunekit.kernels.registry import BUILT_IN
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.select.untuned import sdpa_serves
from tunekit.select.variants import best_of_each_kind
from tunekit.table import TORCH, Choice
from tunekit.tuning.store.records import Contestant, Final, Trial
from tunekit.tuning.workers.outcomes import Candidate, Outcome, Race, Timing
from tunekit.tuning.workers.worker import Worker
from tunekit.version import __version__

SDPA = Candidate(TORCH, {})


def candidate_of(choice: Choice | Trial, families: Mapping[str, str], problem: Problem, target: Target) -> Candidate:
    """A stored config, if it can run today. `families` says where each name that is not built in comes from."""
    if choice.family == TORCH:
        return SDPA
    # A name read from a table or log is never taken for a path, since neither may run code.
    if choice.family not in (*families, *BUILT_IN):
        raise TunekitError(f"its family {choice.family} is not built in, and no --family names its module")
    source = families.get(choice.family, choice.family)
    family = resolve_family(source)
    config = family.complete(choice.config)
    if reason := family.why_not(problem.spec, config, target):
        raise TunekitError(reason)
    return Candidate(source, config)


def versions(worker: Worker) -> dict[str, str]:
    return {"tunekit": __version__} | {name: version for name, version in worker.versions.items() if version}


@dataclass(frozen=True)
class Referee:
    """Makes the records of one problem on one card."""

    worker: Worker
    problem: Problem
    labels: Mapping[str, str]
    incumbent: Candidate | None = None
    default: Candidate | None = None
    compared_only: Collection[Candidate] = ()  # timed for comparison, but placed last

    def trial_of(self, outcome: Outcome) -> Trial:
        resources: dict[str, Any] = {"registers": outcome.registers, "shared_bytes": outcome.shared_bytes}
        return Trial(**self._place(), **_measurement(outcome), **resources)

    def hold_final(self, kernels: Sequence[Candidate], *, check_all: bool) -> tuple[Final, list[Outcome]]:
        """Race the kernels, the incumbent, the default and PyTorch. Returns the result, and the kernels that failed.

        The best of each kind of tile gets the full check. All get it once one has failed, or with `check_all`.
        """
        entrants = [each for each in dict.fromkeys([*kernels, self.incumbent, self.default]) if each and each != SDPA]
        race, passed = self.worker.final(self.problem, entrants), set[Candidate]()
        while True:
            leading = [each for each in self._ranking(race) if each != SDPA]
            due = leading if check_all else best_of_each_kind(leading)
            if not (unchecked := [each for each in due if each not in passed]):
                break
            checked = self.worker.check(self.problem, unchecked)
            failures = {each.candidate: each for each in checked if each.status != "ok"}
            passed.update(unchecked)
            check_all = check_all or bool(failures)
            race = race._replace(outcomes=[failures.get(outcome.candidate, outcome) for outcome in race.outcomes])
        return self.final_of(race, all_checked=check_all), [each for each in race.outcomes if each.status != "ok"]

    def final_of(self, race: Race, *, all_checked: bool) -> Final:
        outcomes = {outcome.candidate: outcome for outcome in race.outcomes}
        outcomes[SDPA] = Outcome(SDPA, "ok", timing=race.baseline)
        timings, ranking, last = _timings(race), self._ranking(race), self._placed_last()

        def contestant(candidate: Candidate) -> Contestant:
            timing = timings.get(candidate)
            return Contestant(
                **_measurement(outcomes[candidate]),
                spread=timing.spread_us / timing.time_us if timing else None,
                tied=bool(timing and candidate not in (ranking[0], *last) and not timings[ranking[0]].beats(timing)),
                roles=tuple(role for role in ("incumbent", "default") if getattr(self, role) == candidate),
            )

        failed = [each for each in outcomes if each not in timings and each != SDPA]
        if ranking == [SDPA] and not sdpa_serves(self.problem, self.worker.target):
            ranking = []
        telemetry = {name: value for name, value in race.conditions._asdict().items() if value is not None}
        contestants = tuple(map(contestant, [*ranking, *failed]))
        return Final(**self._place(), contestants=contestants, telemetry=telemetry, all_checked=all_checked)

    def _ranking(self, race: Race) -> list[Candidate]:
        """Fastest first, but the incumbent keeps its place unless the fastest beats it clearly."""
        timings, last, incumbent = _timings(race), self._placed_last(), self.incumbent
        order = sorted(timings, key=lambda each: (each in last, each in last and each == SDPA, timings[each].time_us))
        if incumbent in timings and incumbent not in last and not timings[order[0]].beats(timings[incumbent]):
            order.sort(key=lambda each: each != incumbent)
        return order

    def _placed_last(self) -> Collection[Candidate]:
        """The interpreter's times say nothing against PyTorch's, and an SDPA that needs other inputs cannot serve."""
        sdpa_may_win = self.worker.target != INTERPRETER and sdpa_serves(self.problem, self.worker.target)
        return self.compared_only if sdpa_may_win else [*self.compared_only, SDPA]

    def _place(self) -> dict[str, Any]:
        target = self.worker.target
        card = {"gpu": target.gpu, "arch": target.arch, "sms": target.sms}
        return card | {"problem": self.problem, "labels": self.labels, "versions": versions(self.worker)}


def _timings(race: Race) -> dict[Candidate, Timing]:
    timings = {each.candidate: each.timing for each in race.outcomes if each.status == "ok" and each.timing}
    return timings | {SDPA: race.baseline} if race.baseline else timings


def _measurement(outcome: Outcome) -> dict[str, Any]:
    candidate = outcome.candidate
    return {
        "family": TORCH if candidate == SDPA else resolve_family(candidate.family).name,
        "config": dict(candidate.config),
        "source_hash": outcome.source_hash,
        "compiler": outcome.compiler,
        "status": outcome.status,
        "reason": outcome.reason,
        "time_us": outcome.timing.time_us if outcome.timing and outcome.status == "ok" else None,
        "error": outcome.error,
    }
