"""From the problems that a program has posed to the few rows of a shapes file that serve them all."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.shapes import Shape

CLOSE_RATIO = 1.25  # lengths within this factor of each other always share a row
FEW_ROWS = 4  # where that leaves more rows than this, which differ only in their lengths...
WIDE_RATIO = 4  # ...lengths within this factor share one
FLOPS_OF_A_BYTE = 300  # about as many take the time in which a GPU reads one byte, which bounds decoding
SHORT = 16  # lengths up to this are all one to a kernel


def check_writable(path: Path) -> None:
    """Before the program runs, so that its recording is not lost afterwards."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise TunekitError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def grouped(calls: Mapping[Problem, int]) -> list[Shape]:
    """Costliest first. A group's row is the real problem in its middle, with the calls of all."""
    kinds = defaultdict(list)
    for problem in calls:
        kinds[_kind(problem)].append(problem)
    shapes = []
    for problems in kinds.values():
        groups = _by_length(problems, CLOSE_RATIO)
        for group in groups if len(groups) <= FEW_ROWS else _by_length(problems, WIDE_RATIO):
            middle = [problem for problem in group for _ in range(min(calls[problem], 1000))]
            shapes.append(Shape(middle[len(middle) // 2], calls=sum(calls[problem] for problem in group)))
    return sorted(shapes, key=_cost, reverse=True)


def costliest(shapes: list[Shape], share: float) -> list[Shape]:
    """The fewest that make up this share of the cost of all."""
    chosen, left = [], share * sum(map(_cost, shapes))
    for shape in sorted(shapes, key=_cost, reverse=True):
        if left > 0:
            chosen.append(shape)
            left -= _cost(shape)
    return chosen


def _cost(shape: Shape) -> float:
    return max(shape.problem.flops, FLOPS_OF_A_BYTE * shape.problem.bytes_moved) * (shape.calls or 1)


def _kind(problem: Problem) -> Problem:
    """Without what changes from one step of a program to the next. A server's number of requests does."""
    batch = problem.batch.bit_length() if problem.ragged == "packed" else problem.batch
    return replace(problem, batch=batch, seq=1, kv_seq=1, layout="bhld", mask_hidden=None, requests=None)


def _by_length(problems: list[Problem], ratio: float) -> list[list[Problem]]:
    def alike(a: int, b: int) -> bool:
        return max(a, b) <= ratio * max(min(a, b), SHORT)

    groups: list[list[Problem]] = []
    for p in sorted(problems, key=lambda p: (p.kv_seq, p.seq), reverse=True):
        for group in groups:
            first = group[0]
            if (p.seq == 1) == (first.seq == 1) and alike(p.seq, first.seq) and alike(p.kv_seq, first.kv_seq):
                group.append(p)
                break
        else:
            groups.append([p])
    return groups
