"""Chooses the configs that race for each entry of a table. Every new one costs a compile, so they are few.

They come from tables and searches' results, from the families' defaults, and from benchmarks/seeds/*.csv. A row
there is a family, a problem and a config that did well on it; knobs that it leaves out take their default:

    family,problem,config
    cuda_sm90,seq=4096 dim=128 dtype=bf16 mask=bool mask_axes=bk,block_m=192 block_n=64
"""

import contextlib
import csv
import itertools
import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.family import Config
from tunekit.kernels.registry import built_in, supporting
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec
from tunekit.select.forms import simplified
from tunekit.select.variants import best_of_each_kind
from tunekit.shapes import parse_value
from tunekit.table import TORCH, Table
from tunekit.table.distance import BOUND, between_dims, point
from tunekit.tuning.workers.outcomes import Candidate

SEEDS = Path(__file__).with_name("seeds")
FROM_A_NEAR_ENTRY, FROM_SEEDS, ENOUGH = 4, 6, 10


class Seed(NamedTuple):
    problem: Problem
    family: str
    config: Config


def read_seeds(folder: Path = SEEDS) -> list[Seed]:
    def pairs(text: str) -> dict[str, str]:
        return dict(word.split("=", 1) for word in shlex.split(text))

    seeds = []
    for path in sorted(folder.glob("*.csv")):
        for line, row in enumerate(csv.DictReader(path.read_text().splitlines()), 2):
            try:
                problem = Problem.of(**{name: parse_value(name, text) for name, text in pairs(row["problem"]).items()})
                seeds.append(Seed(problem, row["family"], built_in(row["family"]).checked(pairs(row["config"]))))
            except (ValueError, KeyError) as error:
                raise TunekitError(f"{path}, line {line}: {error}") from None
    return seeds


def entrants(
    problems: Sequence[Problem], tables: Sequence[Table], seeds: Sequence[Seed], target: Target
) -> dict[Problem, list[Candidate]]:
    """A problem with few of its own also gets those of others with its spec, whose binaries cost nothing more."""
    chosen = {problem: _own(problem, tables, seeds, target) for problem in problems}
    of_spec: defaultdict[Spec, list[Problem]] = defaultdict(list)
    for problem in problems:
        of_spec[problem.spec].append(problem)
    filled = {}
    for problem, own in chosen.items():
        others = sorted(of_spec[problem.spec], key=lambda other, problem=problem: _apart(problem, other, target))
        shared = dict.fromkeys(candidate for other in others for candidate in chosen[other] if candidate not in own)
        useful = (each for each in shared if not _is_redundant(each, problem, target))
        filled[problem] = own + list(itertools.islice(useful, max(0, ENOUGH - len(own))))
    return filled


def _own(problem: Problem, tables: Sequence[Table], seeds: Sequence[Seed], target: Target) -> list[Candidate]:
    own: list[Candidate] = []
    is_measured = False
    for table in tables:
        if entry := next(table.candidates(problem, target.gpu, target.arch, target.sms, borrow=True), None):
            leaders = [choice for choice in entry.leaders if choice.family != TORCH]
            is_measured |= entry.problem == problem
            if entry.problem == problem:
                own += _working(problem, leaders, target, as_they_are=True)
            else:
                own += itertools.islice(_working(problem, best_of_each_kind(leaders), target), FROM_A_NEAR_ENTRY)
    own += _from_seeds(problem, seeds, target)
    if not is_measured:
        for family in supporting(problem.spec, target)[:1]:
            own.append(Candidate(family.name, family.default(problem, target)))
    return list(dict.fromkeys(own))


def _from_seeds(problem: Problem, seeds: Sequence[Seed], target: Target) -> list[Candidate]:
    """The nearest. A backward problem takes any of its pass; a forward one needs its own features and near sizes."""

    def serves(seed: Seed) -> bool:
        if problem.backward or seed.problem.backward:
            return problem.backward == seed.problem.backward
        alike = seed.problem.spec.features - {"causal"} == problem.spec.features - {"causal"}
        return alike and _apart(problem, seed.problem, target) <= BOUND * (1 + bool(problem.spec.features - {"causal"}))

    nearest = sorted(filter(serves, seeds), key=lambda seed: _apart(problem, seed.problem, target))
    found: dict[Candidate, None] = {}
    for seed in nearest:
        is_own = simplified(seed.problem) == problem
        for candidate in _working(problem, [seed], target, as_they_are=is_own):
            if is_own or (len(found) < FROM_SEEDS and not _is_redundant(candidate, problem, target)):
                found[candidate] = None
    return list(found)


def _apart(problem: Problem, other: Problem, target: Target) -> float:
    sizes = math.dist(point(problem, target.sms, problem.spec), point(other, target.sms, problem.spec))
    dims = between_dims((problem.dim, problem.v_dim), (other.dim, other.v_dim))
    if dims == math.inf:
        dims = 4 * BOUND * abs(math.log2(max(problem.dim, problem.v_dim) / max(other.dim, other.v_dim))) + 2 * BOUND
    return sizes + 2 * dims + len(problem.spec.features ^ other.spec.features)


def _working(
    problem: Problem, offers: Iterable[Seed], target: Target, as_they_are: bool = False
) -> Iterator[Candidate]:
    """Each offer, by default as the family adapts it to the problem's features, if its rules accept that."""
    for offer in offers:
        family = built_in(offer.family)
        if family.why_unsupported(problem.spec, target):
            continue
        with contextlib.suppress(TunekitError):  # a stored config with a value that the family no longer has
            given = family.checked(offer.config) if isinstance(offer, Seed) else family.complete(offer.config)
            config = family.complete({**family.default(problem, target), **given})
            adapted = [config] if as_they_are else family.adapted(problem.spec, config, target)
            if working := next((each for each in adapted if not family.why_not(problem.spec, each, target)), None):
                yield Candidate(family.name, dict(working))


def _is_redundant(candidate: Candidate, problem: Problem, target: Target) -> bool:
    return any(built_in(candidate.family).redundancies(problem, candidate.config, target))
