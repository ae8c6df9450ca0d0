"""Measures a large table: python benchmarks/build_table.py SHAPES.csv RESULTS TABLE...

Each problem gets the final that a search ends with, among the configs of its nearest entry in each TABLE: "shipped", a
file, or the results of a search. All races come first, on a quiet card. The full checks then share it.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from tunekit.kernels.registry import supporting
from tunekit.kernels.target import Target
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.shapes import Shape, read_shapes
from tunekit.table import Table, load_table
from tunekit.tuning.search.final import Roles, hold_final
from tunekit.tuning.store.derive import update_table
from tunekit.tuning.store.log import LogWriter
from tunekit.tuning.workers.outcomes import Candidate, Race
from tunekit.tuning.workers.worker import Worker

CHECKERS = 6
NEIGHBOURS_CONFIGS = 5  # taken from each near entry of a new problem


class Checker(Worker):
    """Its races have been run already."""

    def __init__(self, races: Mapping[Problem, Race]) -> None:
        super().__init__(compilers=1)
        self._races = races

    def final(self, problem: Problem, candidates: Iterable[Candidate]) -> Race:
        return self._races[problem]


def entrants(problem: Problem, tables: Sequence[Table], target: Target) -> Iterator[Candidate]:
    """Each table's configs for the problem. Where it has none, those of its two nearest entries, and the default."""
    for table in tables:
        known = table.get(problem, target.gpu) is not None
        picks = Chooser(table).picks(problem, problem.mask, True, target)
        by_entry = itertools.groupby((pick for pick in picks if pick.entry), key=lambda pick: id(pick.entry))
        for _, group in itertools.islice(by_entry, 1 if known else 2):
            for variant in itertools.islice((pick.variant for pick in group), None if known else NEIGHBOURS_CONFIGS):
                if not variant.family.why_not(problem.spec, variant.config, target):
                    yield Candidate(variant.family.name, variant.config)
    if not any(table.get(problem, target.gpu) for table in tables):
        for family in supporting(problem.spec, target)[:1]:
            yield Candidate(family.name, family.default(problem, target))


def race_all(shapes: Sequence[Shape], tables: Sequence[Table]) -> dict[Problem, Race]:
    with Worker() as worker:
        fields = {shape.problem: dict.fromkeys(entrants(shape.problem, tables, worker.target)) for shape in shapes}
        if empty := [shape.name for shape in shapes if not fields[shape.problem]]:
            sys.exit(f"no family serves {', '.join(empty)}")
        for problem, field in fields.items():
            worker.precompile(problem, field)
        return {problem: worker.final(problem, field) for problem, field in fields.items()}


def check_all(shapes: Sequence[Shape], races: Mapping[Problem, Race], results: Path) -> int:
    """Logs the finals, and returns how many configs failed."""

    def check(share: Sequence[Shape]) -> int:
        failed = 0
        with Checker(races) as checker:
            for shape in share:
                final, failures = hold_final(checker, shape.problem, {"name": shape.name}, (), Roles(), check_all=True)
                failed += len(failures)
                with lock:
                    log.write(final)
                    for outcome in failures:
                        print(f"{shape.name}: {outcome.candidate}: {outcome.reason}", file=sys.stderr)
        return failed

    lock = Lock()
    with LogWriter(results) as log, ThreadPoolExecutor(CHECKERS) as threads:
        return sum(threads.map(check, [shapes[first::CHECKERS] for first in range(CHECKERS)]))


def main(shapes_path: str, results: str, *tables: str) -> None:
    shapes = read_shapes(shapes_path)
    races = race_all(shapes, [load_table(table) for table in tables])
    print(f"raced {len(races)} problems", file=sys.stderr)
    failed = check_all(shapes, races, Path(results))
    print(f"{results} has {len(update_table(Path(results)))} entries; {failed} configs failed", file=sys.stderr)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(*sys.argv[1:])
