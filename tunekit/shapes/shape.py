"""A problem with its labels, and the problems that lists of values stand for."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.terminal import printable

MAX_SHAPES = 10_000
INTERPRETED_SIZES: Mapping[str, Any] = {"batch": 1, "heads": 1, "kv_heads": 1}  # of any problem tuned with no GPU


@dataclass(frozen=True)
class Shape:
    """A problem with what its row said about it."""

    problem: Problem
    name: str = ""
    calls: int | None = None  # how often a recorded model posed it
    extra: Mapping[str, str] = field(default_factory=dict)  # the other columns, by lower-case name

    def __str__(self) -> str:
        return printable(self.name) or str(self.problem)


def expand(**flags: Any) -> list[Problem]:
    """The distinct problems of flags whose values may be lists: every combination."""
    lists = {name: value if isinstance(value, list | tuple | range) else [value] for name, value in flags.items()}
    if empty := [name for name, values in lists.items() if not values]:
        raise TunekitError(f"{empty[0]} is an empty list")
    if (count := math.prod(map(len, lists.values()))) > MAX_SHAPES:
        raise TunekitError(f"these lists make {count:,} problems, more than the limit of {MAX_SHAPES:,}")
    combinations = itertools.product(*lists.values())
    return list(dict.fromkeys(Problem.of(**dict(zip(lists, values, strict=True))) for values in combinations))


def as_interpreted(problem: Problem) -> Problem:
    """The problem as it is tuned with no GPU. A batch that lists its requests keeps them all."""
    smallest = replace(problem, **INTERPRETED_SIZES)
    return replace(smallest, batch=problem.batch) if problem.requests else smallest
