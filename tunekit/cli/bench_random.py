"""`tunekit bench --random`: how calls that nobody tuned for fare against PyTorch."""

import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from csv import writer
from pathlib import Path
from typing import Any

from tunekit.kernels.target import INTERPRETER
from tunekit.problem import FIELDS
from tunekit.select.forms import passes
from tunekit.shapes import Shape, write_shapes
from tunekit.terminal import say
from tunekit.tuning.measure.draws import KINDS, ON_A_CPU, ON_A_GPU, draw_shapes
from tunekit.tuning.measure.survey import Serving, Survey

_LEAST_WORST = 10  # calls that are listed, however few are slow
_LEAST_RATIO, _NEGLIGIBLE_US = 0.97, 1.0
Record = dict[str, Any]  # a row of the scoreboard


def bench_random(count: int, seed: int, serving: Serving, csv: Path | None, worst: Path | None) -> bool:
    """Returns whether every call ran and was right. The files are whole after each call."""
    start = time.monotonic()
    with closing(Survey(serving, count)) as survey:
        from tunekit.cli.bench_screen import Scoreboard  # torch loads here while it does in the workers

        shapes = draw_shapes(count, seed, ON_A_CPU if survey.target == INTERPRETER else ON_A_GPU)
        scoreboard = Scoreboard(shapes, survey.target, csv)
        if worst:
            write_shapes(worst, [])  # an unwritable path shows before the work
        binaries = survey.compile([shape.problem for shape in shapes])
        say(f"{binaries} binaries and the peers' plans were ready after {time.monotonic() - start:.0f} s.")
        for shape in shapes:
            scoreboard.add(shape, survey.race(shape.problem))
            if worst:
                write_shapes(worst, _worst(shapes, scoreboard.records))
    print(f"\n{count} calls of seed {seed}, in {time.monotonic() - start:.0f} s\n")
    _print_spread(scoreboard.records)
    _print_shapes(_worst(shapes, scoreboard.records))
    failed = [pair for pair in zip(shapes, scoreboard.records, strict=True) if "time_us" not in pair[1]]
    for shape, record in failed:
        print(f"FAILED {shape.problem}: {record['reason']}")
    return not failed


def is_slow(record: Record) -> bool:
    return bool(record.get("ratio", 1) < _LEAST_RATIO and record["time_us"] - record["peer_us"] >= _NEGLIGIBLE_US)


def _print_spread(records: Sequence[Record]) -> None:
    line = "{:16} {:>5} {:>14} {:>7} {:>11} {:>10}".format
    print(line("kind", "draws", "geometric mean", "lowest", "under 0.97x", "on kernels"))
    for name in (*(kind.name for kind in KINDS), "all"):
        if own := [record for record in records if name in (record["kind"], "all")]:
            ratios = [record["ratio"] for record in own if "ratio" in record]
            spread = [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"] if ratios else ["-", "-"]
            on_kernels = statistics.mean(record["served_by"] not in ("torch", "") for record in own)
            print(line(name, len(own), *spread, sum(map(is_slow, own)), f"{on_kernels:.0%}"))


def _worst(shapes: Sequence[Shape], records: Sequence[Record]) -> list[Shape]:
    """The lowest ratio first. A training call stands for both of its passes, which are searched apart."""
    timed = [(shape, record) for shape, record in zip(shapes, records, strict=False) if "ratio" in record]
    return [
        Shape(problem, f"{shape.name} {record['kind']} {record['ratio']:.2f}x")
        for place, (shape, record) in enumerate(sorted(timed, key=lambda pair: pair[1]["ratio"]))
        if place < _LEAST_WORST or is_slow(record)
        for problem in passes(shape.problem)
    ]


def _print_shapes(shapes: Sequence[Shape]) -> None:
    used = [name for name in FIELDS if any(getattr(shape.problem, name) for shape in shapes)]
    print("\nThe worst calls, as a shapes file:\n")
    lines = writer(sys.stdout, lineterminator="\n")
    lines.writerow(["name", *used])
    lines.writerows([shape.name, *(getattr(shape.problem, name) for name in used)] for shape in shapes)
