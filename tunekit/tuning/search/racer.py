"""One standard problem on one card: its portfolio and SDPA meet in a single race."""

import contextlib
from collections.abc import Callable

from tunekit.errors import TunekitError
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.tuning.measure.effort import BRIEF, FINAL
from tunekit.tuning.search.final import SDPA, Referee, candidate_of, versions
from tunekit.tuning.search.tuner import AllFailedError, Assignment, Event
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker

# With no telemetry, which would take the card's other workers for strangers.
_CAREFUL, _QUICK = FINAL._replace(telemetry=False), BRIEF._replace(least_rounds=FINAL.least_rounds)


def race_portfolio(assignment: Assignment, worker: Worker, emit: Callable[[Event], None]) -> None:
    """The events are a trial for each variant that failed, and then the final."""
    problem, last = assignment.problem, assignment.last_final

    def variant(candidate: Candidate) -> tuple[object, ...]:
        family = built_in(candidate.family)
        source_hash = Variant(family, problem.spec, candidate.config, worker.target).source_hash
        return family.name, source_hash, compiler_version(family.language), frozenset(candidate.config.items())

    incumbent, faulty = None, {trial.variant for trial in assignment.past}
    with contextlib.suppress(TunekitError):  # it no longer suits its family's rules, or that family is a user's
        incumbent = candidate_of(assignment.incumbent, {}, problem, worker.target) if assignment.incumbent else None
    offered = dict.fromkeys([*(assignment.portfolio or ()), incumbent or SDPA])
    kernels = [each for each in offered if each != SDPA and variant(each) not in faulty]
    if not kernels:
        raise AllFailedError("every variant has failed before") if faulty else TunekitError("no family serves it")
    if last and last.all_checked and last.versions == versions(worker):
        raced = {each.variant for each in last.ranking}
        if raced.issuperset(map(variant, kernels)):
            return emit(last)

    referee = Referee(worker, problem, assignment.labels, incumbent)
    race = worker.check_and_race(problem, kernels, _CAREFUL if assignment.is_benchmark else _QUICK)
    failures = [outcome for outcome in race.outcomes if outcome.status != "ok"]
    for outcome in failures:
        emit(referee.trial_of(outcome))
    if len(failures) == len(kernels):
        raise AllFailedError(f"all {len(kernels)} variants failed; the first: {failures[0].reason}")
    return emit(referee.final_of(race, all_checked=True))
