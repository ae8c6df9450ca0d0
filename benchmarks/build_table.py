"""Measures a large table: python benchmarks/build_table.py SHAPES.csv RESULTS [TABLE...]

Each problem gets the full check and the final that a search ends with, among the configs that table_entrants.py
chooses. A TABLE is "shipped", a file, or the results of a search. Problems are taken in the file's order, a batch at
a time: several workers check it together while all else compiles, and then race it in turn on a quiet card.

RESULTS/best.json is whole after each batch, and a second run takes only the problems that have new entrants.
"""

import argparse
import contextlib
import itertools
import os
import sys
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from queue import Empty, SimpleQueue

from table_entrants import entrants, read_seeds

from tunekit.errors import TunekitError
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import Target, for_arch
from tunekit.problem import Problem, Spec
from tunekit.shapes import Shape, read_shapes
from tunekit.table import load_table
from tunekit.tuning.check.verify import has_failed
from tunekit.tuning.measure.effort import FINAL, Effort
from tunekit.tuning.search.final import Roles, hold_final
from tunekit.tuning.store.derive import update_table
from tunekit.tuning.store.log import LogWriter, read_logs
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.outcomes import Candidate, Outcome, Race
from tunekit.tuning.workers.worker import Worker

Entrants = Mapping[Problem, Sequence[Candidate]]
SHORT_FINAL = Effort(7, 9, 4_000, 1, telemetry=False)  # for all but the benchmarks' rows
MOST_IN_A_SHARE = 4  # problems of one spec that a worker takes together, so that it builds their binary's cases once
COMPILE_TIMEOUT_S = 120


class TableWorker(Worker):
    """Checks some problems now, and answers `hold_final` from those outcomes later."""

    def __init__(self, device: str | None) -> None:
        super().__init__(device, compilers=1)
        self.checked: dict[Problem, dict[Candidate, Outcome]] = {}
        self.effort = FINAL

    def prepare(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        self.checked[problem] = {outcome.candidate: outcome for outcome in super().check(problem, candidates)}
        self.warm_baseline(problem)

    def final(self, problem: Problem, candidates: Iterable[Candidate]) -> Race:
        return self.race_checked(problem, [self.checked[problem][each] for each in candidates], self.effort)

    def check(self, problem: Problem, candidates: Iterable[Candidate], *_: object) -> list[Outcome]:
        return [self.checked[problem][candidate] for candidate in candidates]


class Builder:
    def __init__(self, workers: Sequence[TableWorker], compilers: Compilers, field: Entrants, results: Path) -> None:
        self.workers, self.field, self.results = workers, field, results
        self.failures = 0
        for worker in workers:
            worker.sound = workers[0].sound
        self.builds = {
            problem: [compilers.submit(each.family.name, each) for each in variants(problem, field, workers[0].target)]
            for problem in field
        }

    def check(self, shapes: Sequence[Shape], deadline: float) -> None:
        """The workers take shares of the batch until none is left, or no time."""
        by_spec: dict[Spec, list[Shape]] = {}
        for shape in shapes:
            by_spec.setdefault(shape.problem.spec, []).append(shape)
        shares: SimpleQueue[list[Shape]] = SimpleQueue()
        for first in range(0, len(shapes), MOST_IN_A_SHARE):
            for group in by_spec.values():
                if share := group[first : first + MOST_IN_A_SHARE]:
                    shares.put(share)

        def work(worker: TableWorker) -> None:
            with contextlib.suppress(Empty):
                while time.monotonic() < deadline:
                    for shape in shares.get_nowait():
                        self._check_one(worker, shape)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            list(threads.map(work, self.workers))

    def _check_one(self, worker: TableWorker, shape: Shape) -> None:
        wait(self.builds[shape.problem])  # the worker then finds them in the cache
        try:
            worker.prepare(shape.problem, self.field[shape.problem])
        except TunekitError as error:
            self.failures += 1
            print(f"{shape.name}: {error}", file=sys.stderr)

    def race(self, shapes: Sequence[Shape], log: LogWriter) -> int:
        """Of those that have been checked. Returns their number."""
        raced = 0
        for worker, shape in itertools.product(self.workers, shapes):
            if candidates := list(worker.checked.get(shape.problem, ())):
                worker.effort = FINAL if shape.extra.get("benchmark") else SHORT_FINAL
                labels = {"name": shape.name}
                final, failed = hold_final(worker, shape.problem, labels, candidates, Roles(), check_all=True)
                log.write(final)
                raced, self.failures = raced + 1, self.failures + sum(map(has_failed, failed))
                for outcome in failed:
                    print(f"{shape.name}: {outcome.candidate}: {outcome.status}: {outcome.reason}", file=sys.stderr)
        for worker in self.workers:
            worker.checked.clear()
        update_table(self.results)
        return raced


def variants(problem: Problem, field: Entrants, target: Target) -> list[Variant]:
    """Those to compile: none in the interpreter."""
    if target.arch == "cpu":
        return []
    return [Variant(built_in(each.family), problem.spec, each.config, target) for each in field[problem]]


def still_to_race(field: Entrants, results: Path, target: Target) -> Entrants:
    """Less the problems whose newest final had all these entrants, from these templates."""
    finals = read_logs(results, trials=False).finals if results.is_dir() else []
    raced = {
        final.problem: {(Candidate(each.family, each.config), each.source_hash) for each in final.contestants}
        for final in finals
        if final.gpu == target.gpu
    }

    def is_new(problem: Problem, candidate: Candidate) -> bool:
        variant = Variant(built_in(candidate.family), problem.spec, candidate.config, target)
        return (candidate, variant.source_hash) not in raced.get(problem, ())

    return {problem: own for problem, own in field.items() if any(is_new(problem, each) for each in own)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--time-limit", type=float, default=86400, help="seconds after which no more is checked")
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--batch", type=int, default=120, help="problems")
    parser.add_argument("--device", help="a GPU's number, or cpu")
    parser.add_argument("--count", metavar="ARCH", help="only count the races and the binaries, with no GPU")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*only carried along")
    start = time.monotonic()

    def report(text: str) -> None:
        print(f"{time.monotonic() - start:6.1f} s  {text}", flush=True)

    with contextlib.ExitStack() as stack:
        count = 0 if arguments.count else arguments.workers
        workers = [stack.enter_context(TableWorker(arguments.device)) for _ in range(count)]
        shapes, tables = read_shapes(arguments.shapes), [load_table(table) for table in arguments.tables]
        target = workers[0].target if workers else for_arch(arguments.count)
        field = entrants([shape.problem for shape in shapes], tables, read_seeds(), target)
        if unserved := [shape.name for shape in shapes if not field[shape.problem]]:
            report(f"no family serves {len(unserved)} problems, such as {', '.join(unserved[:5])}")
        field = still_to_race(field, arguments.results, target)
        binaries = {each.source_hash for problem in field for each in variants(problem, field, target)}
        report(f"{len(field)} problems, {sum(map(len, field.values()))} entrants, {len(binaries)} binaries")
        if not workers:
            return

        compilers = Compilers(len(os.sched_getaffinity(0)), COMPILE_TIMEOUT_S)
        stack.callback(compilers.close)
        builder = Builder(workers, compilers, field, arguments.results)
        log = stack.enter_context(LogWriter(arguments.results))
        shapes, done = [shape for shape in shapes if shape.problem in field], 0
        for first in range(0, len(shapes), arguments.batch):
            batch = shapes[first : first + arguments.batch]
            builder.check(batch, start + arguments.time_limit)
            report("checked")
            done += builder.race(batch, log)
            report(f"raced {done} of {len(shapes)} problems")
            if time.monotonic() > start + arguments.time_limit:
                break
    report(f"{builder.failures} failures")
    sys.exit(bool(builder.failures))


if __name__ == "__main__":
    main()
