"""What a search has gained over the shipped table. Only the times of one race can be compared, so it holds new ones."""

from collections.abc import Sequence
from typing import NamedTuple

from tunekit.kernels.target import INTERPRETER
from tunekit.select.choice import Chooser
from tunekit.table import load_table
from tunekit.tuning.search.final import SDPA
from tunekit.tuning.search.search import Task
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker


class Gain(NamedTuple):
    """The time that all calls of the compared problems take."""

    problems: int
    shipped_us: float
    tuned_us: float


def gain_over_shipped(tasks: Sequence[Task]) -> Gain:
    """Races each winner against what the shipped table alone gives its problem. A tie counts as no change."""
    winners = [(task, task.final.winner) for task in tasks if task.final and task.target != INTERPRETER]
    if not winners:
        return Gain(0, 0, 0)
    chooser, problems, shipped_us, tuned_us = Chooser(load_table("shipped")), 0, 0.0, 0.0
    with Worker() as worker:
        for task, winner in winners:
            if winner is None:
                continue
            tuned, shipped = Candidate(winner.family, winner.config), _shipped(chooser, task)
            race = worker.final(task.shape.problem, {tuned, shipped} - {SDPA})
            timings = {outcome.candidate: outcome.timing for outcome in race.outcomes} | {SDPA: race.baseline}
            before, after = timings[shipped], timings[tuned]
            if before and after:
                is_tie = not before.beats(after) and not after.beats(before)
                calls = task.shape.calls or 1
                problems += 1
                shipped_us += calls * before.time_us
                tuned_us += calls * (before if is_tie else after).time_us
    return Gain(problems, shipped_us, tuned_us)


def _shipped(chooser: Chooser, task: Task) -> Candidate:
    pick = next(chooser.picks(task.shape.problem, False, task.target), None)
    return Candidate(pick.variant.family.name, pick.variant.config) if pick and pick.variant else SDPA
