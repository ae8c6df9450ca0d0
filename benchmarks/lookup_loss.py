"""What the choice loses against a search of each call's own: python benchmarks/lookup_loss.py RESULTS

The calls are those of `tunekit bench --random`. Each pass is searched into RESULTS, and its winner then races the
table's choice. A training call counts with both passes together. The same command goes on where it was stopped.
"""

import argparse
import statistics
import sys
from pathlib import Path

from tunekit.api import run_search
from tunekit.cli.search_progress import Progress
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.select.forms import passes, simplified
from tunekit.shapes import Shape
from tunekit.table import TORCH, Entry, load_table
from tunekit.tuning.measure.draws import draw_shapes
from tunekit.tuning.search.final import SDPA, candidate_of
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker


def problems_of(call: Shape) -> list[Problem]:
    return [simplified(problem) for problem in passes(call.problem)]


def choices(call: Shape, chooser: Chooser, worker: Worker) -> list[Candidate]:
    """For each pass. If PyTorch serves one, it serves both."""
    variants = [chooser.choose(problem, False, worker.target)[0].variant for problem in problems_of(call)]
    kernels = [Candidate(variant.family.name, variant.config) for variant in variants if variant]
    return kernels if len(kernels) == len(variants) else [SDPA] * len(variants)


def race(chosen: Candidate, searched: Entry, worker: Worker) -> tuple[float, float]:
    """The microseconds of each, from one race."""
    winner = SDPA if searched.family == TORCH else candidate_of(searched, {}, searched.problem, worker.target)
    final = worker.final(searched.problem, {chosen, winner} - {SDPA})
    timings = {outcome.candidate: outcome.timing for outcome in final.outcomes} | {SDPA: final.baseline}
    ours, theirs = timings[chosen], timings[winner]
    if not (ours and theirs):
        sys.exit(f"a contestant failed on {searched.problem}: {[outcome.reason for outcome in final.outcomes]}")
    return ours.time_us, theirs.time_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=32, help="for each pass")
    parser.add_argument("--time-limit", type=float, help="seconds of searching; calls that it cuts off are left out")
    parser.add_argument("--table", default="shipped")
    arguments = parser.parse_args()

    calls = draw_shapes(arguments.calls, arguments.seed)
    shapes = [Shape(problem, call.name) for call in calls for problem in problems_of(call)]
    with Progress() as progress:
        settings = SearchSettings.of(trials=arguments.trials)
        tasks = run_search(shapes, settings, arguments.results, progress, arguments.time_limit)
    finished = {task.shape.problem for task in tasks if task.final and not task.cut_short}
    entries = {entry.problem: entry for entry in load_table(arguments.results) if entry.problem in finished}

    chooser, losses = Chooser(load_table(arguments.table)), []
    print("name,kind,chosen_us,searched_us,loss,problem")
    with Worker() as worker:
        for call in calls:
            if all(problem in entries for problem in problems_of(call)):
                pairs = zip(choices(call, chooser, worker), problems_of(call), strict=True)
                times = [race(chosen, entries[problem], worker) for chosen, problem in pairs]
                chosen_us, searched_us = map(sum, zip(*times, strict=True))
                losses.append(chosen_us / searched_us - 1)
                figures = f"{chosen_us:.2f},{searched_us:.2f},{losses[-1]:.3f}"
                print(call.name, call.extra["kind"], figures, call.problem, sep=",", flush=True)
    if not losses:
        sys.exit("no call was searched to its end")
    spread = f"median loss {statistics.median(losses):.1%}, worst {max(losses):.1%}"
    print(f"{spread}, of {len(losses)} calls with {arguments.trials} trials a pass", file=sys.stderr)


if __name__ == "__main__":
    main()
