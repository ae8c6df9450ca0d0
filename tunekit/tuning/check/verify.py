"""Which variants `tunekit verify` checks, and the command that checks one of them again."""

import itertools
import random
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.family import format_config
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.problem import Problem
from tunekit.table import TORCH, Entry
from tunekit.tuning.check.cases import Case, problem_cases
from tunekit.tuning.search.final import candidate_of
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.workers.outcomes import Candidate, Outcome
from tunekit.tuning.workers.worker import Worker

_GROUP, _INTERPRETED_GROUP = 64, 8  # variants that share one computation of the references


class Subject(NamedTuple):
    """A problem, and the variants to check on it."""

    problem: Problem
    candidates: Sequence[Candidate]
    name: str = ""
    unusable: Sequence[Outcome] = ()  # a table's configs that can no longer be built
    file: Path | None = None  # a user's tensors

    @property
    def cases(self) -> list[Case]:
        if self.file:
            return [Case("given", self.problem, file=self.file, sampled=False)]
        return problem_cases(self.problem)


def from_spaces(
    problem: Problem, target: Target, settings: SearchSettings, varied: Collection[str] | None, sample: int | None
) -> list[Candidate]:
    """Every config, or a sample spread over the families. With `varied`, other knobs keep their default."""
    if varied is not None:
        values = {name: {k: v for k, v in space.items() if k in varied} for name, space in settings.values.items()}
        settings = replace(settings, values=values)
    grids, rng = settings.candidates(problem, target), random.Random(settings.seed)
    by_family = [
        [Candidate(source, config) for config in (grid.sample(sample, rng) if sample else grid)]
        for source, grid in grids.items()
    ]
    if not any(by_family):
        reasons = "; ".join(f"{grid.family.name}: {grid.why_none()}" for grid in grids.values())
        raise TunekitError(f"no variant serves {problem} on {target.gpu} ({reasons})")
    taken = set(itertools.islice(filter(None, itertools.chain(*itertools.zip_longest(*by_family))), sample))
    return [candidate for candidate in itertools.chain(*by_family) if candidate in taken]


def from_entry(entry: Entry, target: Target, sources: Mapping[str, str], runners_up: bool) -> Subject:
    """The entry's first kernel, or all of them."""
    candidates, unusable = [], []
    for choice in [choice for choice in entry.leaders if choice.family != TORCH][: None if runners_up else 1]:
        try:
            candidates.append(candidate_of(choice, sources, entry.problem, target))
        except TunekitError as error:
            unusable.append(Outcome(Candidate(choice.family, choice.config), "compile_error", str(error)))
    return Subject(entry.problem, candidates, entry.name, unusable)


def examine(worker: Worker, subject: Subject) -> Iterator[Outcome]:
    """In groups, each joined by a variant that has passed, so that all are compared across groups and families."""
    yield from subject.unusable
    size = _INTERPRETED_GROUP if worker.target == INTERPRETER else _GROUP
    anchor: list[Candidate] = []
    for start in range(0, len(subject.candidates), size):
        group = subject.candidates[start : start + size]
        outcomes = worker.check(subject.problem, [*anchor, *group], subject.cases)
        yield from (outcome for outcome in outcomes if outcome.candidate not in anchor or outcome.status != "ok")
        anchor = [outcome.candidate for outcome in outcomes if outcome.status == "ok"][:1]


def has_failed(outcome: Outcome) -> bool:
    """A config that the compiler finds too large for the card is no failure: a search skips it."""
    return outcome.status not in ("ok", "rejected")


def command_for(subject: Subject, candidate: Candidate, target: Target) -> str:
    """The inputs are seeded, so this finds the same fault again."""
    words = ["tunekit", "verify", *str(subject.problem).split()]
    if target == INTERPRETER:  # where these two have other defaults
        sizes = {"--batch": subject.problem.batch, "--heads": subject.problem.heads}
        words += [word for flag, size in sizes.items() if flag not in words for word in (flag, str(size))]
        words += ["--device", "cpu"]
    if subject.file:
        words += ["--inputs", str(subject.file)]
    words += ["--family", candidate.family]
    words += ["--set", format_config(candidate.config)] if candidate.config else []
    return shlex.join(words)
