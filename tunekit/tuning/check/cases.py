"""Internal: the inputs that a variant is checked on, by name."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from tunekit.problem import Problem


class Case(NamedTuple):
    name: str
    problem: Problem
    kind: str = "normal"  # as `make_inputs` takes it
    seed: int = 0
    lse: bool = True
    file: Path | None = None  # a user's tensors, in place of drawn ones


def gate_cases(problem: Problem) -> list[Case]:
    """The first is the very call that is timed, which asks for no LSE."""
    return [Case("normal", problem, lse=False), Case("peaked", problem, "peaked", seed=1)]


def full_cases(problem: Problem) -> list[Case]:
    odd = _off_tile(problem)
    return [
        *gate_cases(problem),
        Case("uniform", problem, "uniform", seed=2),
        *(Case(f"{kind} off-tile", odd, kind, seed) for seed, kind in enumerate(("normal", "peaked", "uniform"), 3)),
    ]


def _off_tile(problem: Problem) -> Problem:
    """Another call that the same binary serves: odd and unequal lengths, the other layout, and a small batch."""

    def odd(length: int, step: int) -> int:
        return (length - step if length > 2 * step else length + step) | 1

    other_layout = "bhld" if problem.layout == "blhd" and problem.ragged != "packed" else "blhd"
    seq, kv_seq = odd(problem.seq, 4), odd(problem.kv_seq, 18)
    return dataclasses.replace(problem, batch=min(problem.batch, 3), seq=seq, kv_seq=kv_seq, layout=other_layout)
