"""What the choice loses against a search of each call's own: python benchmarks/lookup_loss.py RESULTS

The calls are those of `tunekit bench --random`. Each pass is searched, and the shipped table's choice joins its final.
A training call counts with both passes together. RESULTS keeps the trials, so the same command goes on from them.

Compiling takes most of the time. --build compiles the first batch of every search beforehand, and runs no kernel.
"""

import argparse
import contextlib
import math
import os
import queue
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, cast

from lookup_model import as_called

from tunekit.errors import TunekitError
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import Target, for_arch, target_at
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.select.forms import passes, simplified
from tunekit.select.untuned import sdpa_serves
from tunekit.shapes import Shape
from tunekit.table import TORCH, Entry, load_table
from tunekit.table.gpus import device_count
from tunekit.tuning.check.cases import Case
from tunekit.tuning.measure.draws import draw_shapes
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.tuner import Assignment, Event, Started, Tuner
from tunekit.tuning.store.records import Final
from tunekit.tuning.store.results import ResultsFolder
from tunekit.tuning.workers.card import workers_for
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.outcomes import Candidate, Outcome
from tunekit.tuning.workers.worker import Worker

BATCH = 16  # trials that a search asks for at once, whatever the machine, so that --build foresees the first ones
MOST_WORKERS = 6  # the largest calls take 12 GB
COMPILE_TIMEOUT_S = 120
CORES = len(os.sched_getaffinity(0))


class QuickWorker(Worker):
    """Every trial gets the quick check. The full one could only take a winner away from the search."""

    def __init__(self, beside: Worker | None = None) -> None:
        super().__init__(beside=beside)
        self.compilers = BATCH

    def check(self, problem: Problem, candidates: Iterable[Candidate], cases: Sequence[Case] = ()) -> list[Outcome]:
        return []


class FirstBatch(Exception):
    """Stands in for a worker, and ends the search by raising itself with the first configs that it is given."""

    compilers = BATCH

    def __init__(self, target: Target) -> None:
        self.target, self.candidates = target, list[Candidate]()

    def precompile(self, problem: Problem, candidates: Iterable[Candidate]) -> None:
        pass

    def measure(self, problem: Problem, candidates: Iterable[Candidate]) -> NoReturn:
        self.candidates = list(candidates)
        raise self


def problems_of(call: Shape) -> list[Problem]:
    return [simplified(problem) for problem in passes(call.problem)]


def assignments(calls: Sequence[Shape], target: Target, trials: int) -> dict[Problem, Assignment]:
    """Each starts from the shipped table alone, so none depends on which others have finished."""
    with tempfile.TemporaryDirectory() as folder, ResultsFolder(Path(folder)) as empty:
        named = [(problem, {"name": call.name}) for call in calls for problem in problems_of(call)]
        return {problem: empty.assignment(problem, target, trials, labels) for problem, labels in named}


def build(calls: Sequence[Shape], trials: int) -> None:
    target = target_at(0) if device_count() else for_arch("sm_90")
    with contextlib.closing(Compilers(CORES, COMPILE_TIMEOUT_S)) as compilers:
        builds = set()
        for problem, assignment in assignments(calls, target, trials).items():
            for each in first_batch(assignment, target):
                variant = Variant(built_in(each.family), problem.spec, each.config, target)
                builds.add(compilers.submit(each.family, variant))
        wait(builds)
    print(f"{len(builds)} binaries", file=sys.stderr)


def first_batch(assignment: Assignment, target: Target) -> list[Candidate]:
    batch = FirstBatch(target)
    with contextlib.suppress(FirstBatch):
        Tuner(assignment, SearchSettings.of(), cast(Worker, batch)).run(assignment, lambda _: None, lambda: False)
    return batch.candidates


class Comparison:
    """Several workers share the card. Each searches one call at a time."""

    def __init__(self, calls: Sequence[Shape], trials: int, results: ResultsFolder, workers: Sequence[Worker]) -> None:
        self._results, self._lock = results, threading.Lock()
        self._target, self._chooser = workers[0].target, Chooser(load_table("shipped"))
        self._assignments = assignments(calls, self._target, trials)
        self._idle = queue.SimpleQueue[Worker]()
        for worker in workers:
            self._idle.put(worker)

    def times_of(self, call: Shape) -> tuple[float, float]:
        """The microseconds of the choice and of the search's best, over the call's passes."""
        worker = self._idle.get()
        try:
            pairs = zip(problems_of(call), self._choices(call), strict=True)
            times = [self._race(problem, chosen, worker) for problem, chosen in pairs]
        finally:
            self._idle.put(worker)
        return sum(chosen_us for chosen_us, _ in times), sum(searched_us for _, searched_us in times)

    def _choices(self, call: Shape) -> Iterator[Variant | None]:
        """For each pass. Where PyTorch serves the backward pass, it serves both."""
        first, *others = map(as_called, problems_of(call))
        yield (variant := self._chooser.choose(first, False, self._target)[0].variant)
        for problem in others:
            yield variant and self._chooser.choose(problem, True, self._target)[0].variant

    def _race(self, problem: Problem, chosen: Variant | None, worker: Worker) -> tuple[float, float]:
        finals = []

        def keep(event: Event) -> None:
            if isinstance(event, Final):
                finals.append(event)
            if not isinstance(event, Started):
                with self._lock:
                    self._results.add(event)

        with self._lock:
            past = self._results.assignment(problem, self._target, 0, {}).past
        incumbent = self._entry(problem, chosen) if chosen else None
        assignment = replace(self._assignments[problem], past=past, incumbent=incumbent)
        Tuner(assignment, SearchSettings.of(), worker).run(assignment, keep, lambda: False)
        ranking = finals[-1].ranking
        ours = next((each for each in ranking if "incumbent" in each.roles), None) if chosen else finals[-1].baseline
        if ours is None or ours.time_us is None:
            raise TunekitError(f"the choice, {chosen or 'SDPA'}, failed on {problem}")
        rivals = [each for each in ranking if each.family != TORCH or sdpa_serves(problem, self._target)]
        return ours.time_us, min(each.time_us for each in rivals if each.time_us)

    def _entry(self, problem: Problem, chosen: Variant) -> Entry:
        gpu, arch, sms = self._target.gpu, self._target.arch, self._target.sms
        family, config = chosen.family.name, chosen.config
        return Entry(gpu=gpu, arch=arch, sms=sms, problem=problem, family=family, config=config, time_us=math.inf)


def compare(calls: Sequence[Shape], trials: int, folder: Path, deadline: float) -> list[float]:
    """Prints a line for each call, and returns the losses. No call begins after the deadline."""

    def loss_of(call: Shape) -> float | None:
        if time.monotonic() > deadline:
            return None
        chosen_us, searched_us = comparison.times_of(call)
        loss = chosen_us / searched_us - 1
        figures = f"{chosen_us:.2f},{searched_us:.2f},{loss:.3f}"
        print(f"{call.name},{call.extra['kind']},{figures},{call.problem}\n", end="", flush=True)
        return loss

    print("name,kind,chosen_us,searched_us,loss,problem")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(QuickWorker())]
        for _ in range(min(workers_for(0, CORES), MOST_WORKERS) - 1 if device_count() else 0):
            workers.append(stack.enter_context(QuickWorker(beside=workers[0])))
        comparison = Comparison(calls, trials, stack.enter_context(ResultsFolder(folder)), workers)
        threads = stack.enter_context(ThreadPoolExecutor(len(workers)))
        futures = [threads.submit(loss_of, call) for call in calls]
        return [loss for future in futures if (loss := future.result()) is not None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=32, help="for each pass")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="seconds, after which no call begins")
    parser.add_argument("--build", action="store_true")
    arguments = parser.parse_args()

    calls = draw_shapes(arguments.calls, arguments.seed)
    if arguments.build:
        return build(calls, arguments.trials)
    losses = compare(calls, arguments.trials, arguments.results, time.monotonic() + arguments.time_limit)
    if not losses:
        sys.exit("no call was searched")
    spread = f"median loss {statistics.median(losses):.1%}, worst {max(losses):.1%}"
    print(f"{spread}, of {len(losses)} calls with {arguments.trials} trials a pass", file=sys.stderr)


if __name__ == "__main__":
    main()
