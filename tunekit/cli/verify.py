"""`tunekit verify`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, SetOption, problem_flags
from tunekit.cli.verify_screen import LEGEND, csv_columns, csv_record, lines_of
from tunekit.errors import TunekitError
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.spreadsheet import write_csv
from tunekit.table import load_table
from tunekit.terminal import say
from tunekit.tuning.check.verify import Subject, command_for, examine, from_entry, from_spaces, has_failed
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.space import parse_pins
from tunekit.tuning.workers.worker import Worker


@problem_flags
def verify(
    flags: ProblemFlags,
    every: Annotated[bool, typer.Option("--all", help="Every valid config; with --table, the runners-up too.")] = False,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Check N configs at random.")] = None,
    table: Annotated[str | None, typer.Option(metavar="FILE", help="Check a table's entries for this GPU.")] = None,
    family: Annotated[list[str] | None, typer.Option(metavar="NAME|PATH", help="Check only this family.")] = None,
    space: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Check a search space's configs.")] = None,
    settings: SetOption = None,
    inputs: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own tensors, as safetensors.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The random seed of --sample.")] = 0,
    device: Annotated[str | None, typer.Option(metavar="N|cpu", help="Default: GPU 0, else the interpreter.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each variant.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the errors on every set of inputs.")] = False,
) -> None:
    """Compare variants with the float64 reference and with each other. Exits with 1 if any is wrong.

    With none of --all, --sample, --space and --table, it checks each family's default config, as changed by --set.
    """
    if every and sample:
        raise TunekitError("give --all or --sample, not both")
    if table and (sample or space or settings or inputs):
        raise TunekitError(
            "--table names its own variants and problems: it takes no --sample, --space, --set or --inputs"
        )
    pins = parse_pins(settings or ())
    chosen = SearchSettings.of(family or (), space or (), pins, seed=seed)
    with Worker(device) as worker:
        target = worker.target
        if table:
            subjects = _of_table(table, flags, target, chosen, bool(family), every)
        else:
            varied = None if every or sample or space else pins
            subjects = [
                subject._replace(candidates=from_spaces(subject.problem, target, chosen, varied, sample))
                for subject in _posed(flags, inputs, target)
            ]
        failed = _report(worker, subjects, csv, verbose)
    if failed:
        raise typer.Exit(1)


def _posed(flags: ProblemFlags, inputs: Path | None, target: Target) -> list[Subject]:
    if inputs:
        from tunekit.tuning.check.tensor_file import describe_file

        if flags.file or any(len(values) > 1 for values in flags.given.values()):
            raise TunekitError("--inputs holds one problem: it takes no --shapes and no lists")
        problem = describe_file(inputs, {name: value for name, (value,) in flags.given.items()})
        return [Subject(problem, (), file=inputs)]
    small = {"seq": 256, "batch": 1, "heads": max(flags.given.get("kv_heads", [1]))} if target == INTERPRETER else {}
    return [Subject(shape.problem, (), shape.name) for shape in flags.shapes(**{"seq": 1024, "dim": 64} | small)]


def _of_table(
    table: str, flags: ProblemFlags, target: Target, chosen: SearchSettings, by_family: bool, runners_up: bool
) -> list[Subject]:
    entries = load_table(table).entries_for(target.gpu, target.arch)
    if not entries:
        raise TunekitError(f"the table {table} has no entry for {target.gpu}")
    entries = [e for e in entries if flags.selects(e.problem, e.gpu) and (not by_family or e.family in chosen.sources)]
    subjects = [from_entry(entry, target, chosen.sources, runners_up) for entry in entries]
    if not (subjects := [subject for subject in subjects if subject.candidates or subject.unusable]):
        raise TunekitError(f"no entry of the table {table} that these flags select has a kernel to check")
    return subjects


def _report(worker: Worker, subjects: list[Subject], csv: Path | None, verbose: bool) -> int:
    """Print each variant's figures as they come, and return the number of failures."""
    target = worker.target
    columns = csv_columns(subjects[0])
    rows: list[list[object]] = []
    counts: Counter[str] = Counter()
    failures = 0
    if csv:
        write_csv(csv, columns, rows)  # an unwritable path shows before the work, not after it
    for subject in subjects:
        worker.precompile(subject.problem, subject.candidates)
    total = sum(len(each.candidates) for each in subjects)
    say(f"checking {total} variant{'' if total == 1 else 's'} on {target.gpu}")
    try:
        for subject in subjects:
            print(f"{subject.name}: {subject.problem}".removeprefix(": "))
            for outcome in examine(worker, subject):
                print(*lines_of(outcome, verbose), sep="\n")
                if has_failed(outcome):
                    failures += 1
                    print(f"    {command_for(subject, outcome.candidate, target)}")
                sys.stdout.flush()
                counts[outcome.status] += 1
                record = csv_record(subject, target, outcome)
                rows.append([record.get(column) for column in columns])
            print()
    finally:
        if csv:
            write_csv(csv, columns, rows)
    print(LEGEND)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return failures if counts["ok"] or failures else counts.total()
