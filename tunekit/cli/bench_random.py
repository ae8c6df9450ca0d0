"""`tunekit bench --random`: how calls that nobody tuned for fare against PyTorch."""

import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from csv import writer
from pathlib import Path

from tunekit.cli.search_progress import say
from tunekit.kernels.target import INTERPRETER
from tunekit.problem import FIELDS
from tunekit.select.forms import passes
from tunekit.shapes import Shape, write_shapes
from tunekit.spreadsheet import write_csv
from tunekit.tuning.measure.draws import KINDS, ON_A_CPU, ON_A_GPU, draw_shapes
from tunekit.tuning.measure.survey import Result, Serving, Survey

_COLUMNS = ("name", "kind", "gpu", *FIELDS, "ratio", *Result._fields)
_LEAST_WORST = 10  # calls that are listed, however few are slow
Row = tuple[Shape, Result]


def bench_random(count: int, seed: int, serving: Serving, csv: Path | None, worst: Path | None) -> bool:
    """Returns whether every call ran and was right. The files are whole after each call."""
    rows: list[Row] = []
    start = time.monotonic()
    with closing(Survey(serving, count)) as survey:
        gpu, on_gpu = survey.target.gpu, survey.target != INTERPRETER
        _save(rows, gpu, csv, worst)
        if not on_gpu:
            say("There is no GPU: these are the CPU's times on tiny calls, which tell nothing about one.")
        shapes = draw_shapes(count, seed, ON_A_GPU if on_gpu else ON_A_CPU)
        binaries = survey.compile([shape.problem for shape in shapes])
        say(f"{binaries} binaries and the peers' plans were ready after {time.monotonic() - start:.0f} s.")
        for number, shape in enumerate(shapes, 1):
            result = survey.race(shape.problem)
            rows.append((shape, result))
            say(f"[{number}/{count}] {_outcome(result)}  {shape.extra['kind']}, {shape.name}: {shape.problem}")
            _save(rows, gpu, csv, worst)
    print(f"{count} calls of seed {seed} on {gpu}, in {time.monotonic() - start:.0f} s\n")
    _print_spread(rows)
    _print_shapes(_worst(rows))
    failed = [(shape, result) for shape, result in rows if result.time_us is None]
    for shape, result in failed:
        print(f"FAILED {shape.problem}: {result.reason}")
    return not failed


def _outcome(result: Result) -> str:
    if result.time_us is None:
        return f"FAILED ({result.reason})"
    if result.ratio is None:
        return f"{result.time_us:.1f} us; {result.peer} cannot run ({result.reason})"
    return f"{result.ratio:5.2f}x {result.time_us:8.1f} us" + ("" if result.on_kernels else ", by PyTorch")


def _print_spread(rows: Sequence[Row]) -> None:
    line = "{:16} {:>5} {:>14} {:>7} {:>11} {:>10}".format
    print(line("kind", "draws", "geometric mean", "lowest", "under 0.97x", "on kernels"))
    kinds = {kind.name: [result for shape, result in rows if shape.extra["kind"] == kind.name] for kind in KINDS}
    for name, results in (kinds | {"all": [result for _, result in rows]}).items():
        if results:
            ratios = [result.ratio for result in results if result.ratio]
            spread = [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"] if ratios else ["-", "-"]
            slow = sum(result.is_slow for result in results)
            on_kernels = statistics.mean(result.on_kernels for result in results)
            print(line(name, len(results), *spread, slow, f"{on_kernels:.0%}"))


def _worst(rows: Sequence[Row]) -> list[Shape]:
    """The lowest ratio first. A training call stands for both of its passes, which are searched apart."""
    timed = sorted((row for row in rows if row[1].ratio), key=lambda row: row[1].ratio or 0.0)
    return [
        Shape(problem, f"{shape.name} {shape.extra['kind']} {result.ratio:.2f}x")
        for place, (shape, result) in enumerate(timed)
        if place < _LEAST_WORST or result.is_slow
        for problem in passes(shape.problem)
    ]


def _print_shapes(shapes: Sequence[Shape]) -> None:
    used = [name for name in FIELDS if any(getattr(shape.problem, name) for shape in shapes)]
    print("\nThe worst calls, as a shapes file:\n")
    lines = writer(sys.stdout, lineterminator="\n")
    lines.writerow(["name", *used])
    lines.writerows([shape.name, *(getattr(shape.problem, name) for name in used)] for shape in shapes)


def _save(rows: Sequence[Row], gpu: str, csv: Path | None, worst: Path | None) -> None:
    if csv:
        cells = (
            [shape.name, shape.extra["kind"], gpu, *shape.problem.flags().values(), result.ratio, *result]
            for shape, result in rows
        )
        write_csv(csv, _COLUMNS, cells)
    if worst:
        write_shapes(worst, _worst(rows))
