"""Choosing a winner. Only an interleaved race ranks variants, and only the full check confirms one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.family import Family
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.select.forms import pytorch_fuses, simplified
from tunekit.select.variants import best_of_each_kind
from tunekit.table import TORCH, Choice
from tunekit.tuning.store.records import Contestant, Final, Trial
from tunekit.tuning.workers.outcomes import Candidate, Outcome, Race, Timing
from tunekit.tuning.workers.worker import Worker
from tunekit.version import __version__

SDPA = Candidate(TORCH, {})


class Roles(NamedTuple):
    incumbent: Candidate | None = None
    default: Candidate | None = None
    compared_only: Collection[Candidate] = ()  # timed for comparison, but placed last


def candidate_of(choice: Choice | Trial, families: Mapping[str, str], problem: Problem, target: Target) -> Candidate:
    """A stored config, if it can run today. `families` says where each name that is not built in comes from."""
    if choice.family == TORCH:
        return SDPA
    source = families.get(choice.family, choice.family)
    family = stored_family(choice.family, families)
    config = family.complete(choice.config)
    if reason := family.why_not(problem.spec, config, target):
        raise TunekitError(reason)
    return Candidate(source, config)


def stored_family(name: str, families: Mapping[str, str]) -> Family:
    """A name read from a table or log is never taken for a path, since neither may run code."""
    if name in families:
        return resolve_family(families[name])
    if name not in BUILT_IN:
        raise TunekitError(f"its family {name} is not built in, and no --family names its module")
    return built_in(name)


def sdpa_serves(problem: Problem) -> bool:
    return pytorch_fuses(simplified(problem), lse=False)


def versions(worker: Worker) -> dict[str, str]:
    return {"tunekit": __version__} | {name: version for name, version in worker.versions.items() if version}


def trial_of(outcome: Outcome, worker: Worker, problem: Problem, labels: Mapping[str, str]) -> Trial:
    place = _place(worker, problem, labels)
    return Trial(**place, **_measurement(outcome), registers=outcome.registers, shared_bytes=outcome.shared_bytes)


def hold_final(
    worker: Worker,
    problem: Problem,
    labels: Mapping[str, str],
    kernels: Sequence[Candidate],
    roles: Roles,
    *,
    check_all: bool = False,
) -> tuple[Final, list[Outcome]]:
    """Race the kernels, the incumbent, the default and PyTorch. Returns the result, and the kernels that failed.

    The best of each kind of tile gets the full check. All get it once one has failed, or with `check_all`.
    """
    entrants = [each for each in dict.fromkeys([*kernels, roles.incumbent, roles.default]) if each and each != SDPA]
    race, passed = worker.final(problem, entrants), set[Candidate]()
    while True:
        leading = [each for each in _ranking(worker, problem, race, roles) if each != SDPA]
        if not (
            unchecked := [each for each in (leading if check_all else best_of_each_kind(leading)) if each not in passed]
        ):
            break
        failures = {each.candidate: each for each in worker.check(problem, unchecked) if each.status != "ok"}
        passed.update(unchecked)
        check_all = check_all or bool(failures)
        race = race._replace(outcomes=[failures.get(outcome.candidate, outcome) for outcome in race.outcomes])
    final = replace(final_of(worker, problem, labels, race, roles), all_checked=check_all)
    return final, [outcome for outcome in race.outcomes if outcome.status != "ok"]


def final_of(worker: Worker, problem: Problem, labels: Mapping[str, str], race: Race, roles: Roles) -> Final:
    outcomes = {outcome.candidate: outcome for outcome in race.outcomes} | {
        SDPA: Outcome(SDPA, "ok", timing=race.baseline)
    }
    timings, ranking, last = (
        _timings(race),
        _ranking(worker, problem, race, roles),
        _placed_last(worker, problem, roles),
    )

    def contestant(candidate: Candidate) -> Contestant:
        timing = timings.get(candidate)
        return Contestant(
            **_measurement(outcomes[candidate]),
            spread=timing.spread_us / timing.time_us if timing else None,
            tied=bool(timing and candidate not in (ranking[0], *last) and not timings[ranking[0]].beats(timing)),
            roles=tuple(role for role in ("incumbent", "default") if getattr(roles, role) == candidate),
        )

    failed = [each for each in outcomes if each not in timings and each != SDPA]
    if ranking == [SDPA] and not sdpa_serves(problem):
        ranking = []
    telemetry = {name: value for name, value in race.conditions._asdict().items() if value is not None}
    contestants = tuple(map(contestant, [*ranking, *failed]))
    return Final(**_place(worker, problem, labels), contestants=contestants, telemetry=telemetry)


def _timings(race: Race) -> dict[Candidate, Timing]:
    timings = {each.candidate: each.timing for each in race.outcomes if each.status == "ok" and each.timing}
    return timings | {SDPA: race.baseline} if race.baseline else timings


def _ranking(worker: Worker, problem: Problem, race: Race, roles: Roles) -> list[Candidate]:
    return rank(_timings(race), roles.incumbent, _placed_last(worker, problem, roles))


def _placed_last(worker: Worker, problem: Problem, roles: Roles) -> Collection[Candidate]:
    """The interpreter's times say nothing against PyTorch's, and an SDPA that needs other inputs cannot serve."""
    sdpa_may_win = worker.target != INTERPRETER and sdpa_serves(problem)
    return roles.compared_only if sdpa_may_win else [*roles.compared_only, SDPA]


def rank(
    timings: Mapping[Candidate, Timing], incumbent: Candidate | None, last: Collection[Candidate] = ()
) -> list[Candidate]:
    """Fastest first, but the incumbent keeps its place unless the fastest beats it clearly."""
    order = sorted(timings, key=lambda each: (each in last, each in last and each == SDPA, timings[each].time_us))
    if incumbent and incumbent in timings and incumbent not in last and not timings[order[0]].beats(timings[incumbent]):
        order.sort(key=lambda each: each != incumbent)
    return order


def _place(worker: Worker, problem: Problem, labels: Mapping[str, str]) -> dict[str, Any]:
    card = {"gpu": worker.target.gpu, "arch": worker.target.arch, "sms": worker.target.sms}
    return card | {"problem": problem, "labels": labels, "versions": versions(worker)}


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
