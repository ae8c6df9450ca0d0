"""How long a race lasts. It needs no torch, so the process that drives a worker can use it."""

from typing import NamedTuple

from tunekit.problem import Problem


class Effort(NamedTuple):
    """A race has as many rounds as give each contestant about `budget_us`, within bounds."""

    least_rounds: int
    most_rounds: int
    budget_us: float
    interpreted_rounds: int
    telemetry: bool = True


TRIAL = Effort(3, 5, 3_000, 1, telemetry=False)
BRIEF = Effort(5, 9, 4_000, 1, telemetry=False)  # for each of hundreds of problems
FINAL = Effort(7, 21, 15_000, 3)
BENCH = Effort(11, 41, 60_000, 3)


def estimate_us(problem: Problem) -> float:
    """About the least that a call takes on a fast card."""
    return max(problem.flops / 600e6, problem.bytes_moved / 3e6, 5.0)
