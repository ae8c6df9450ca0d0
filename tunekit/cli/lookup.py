"""Internal: `tunekit lookup`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, TableOption, problem_flags
from tunekit.kernels.family import format_config
from tunekit.select.stale import staleness
from tunekit.shapes import Shape
from tunekit.table import TABLE_FILE, Entry, Table, load_table
from tunekit.table.format import entry_to_json
from tunekit.table.gpus import local_card, model


@problem_flags
def lookup(
    flags: ProblemFlags,
    table: TableOption = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="A GPU model. Default: this machine's.")] = None,
    same_arch: Annotated[bool, typer.Option("--same-arch", help="Let other models of its architecture serve.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON for each problem; null on a miss.")] = False,
) -> None:
    """Print the table's nearest entry for each problem. Exits with 1 if one has none."""
    shapes = flags.shapes()
    loaded = load_table(*[table] if table else [], same_arch=same_arch)
    missed = False
    for shape in shapes:
        entry = loaded.lookup(gpu=gpu, **shape.problem.flags())
        if as_json:
            print(json.dumps(entry and entry_to_json(entry) | {"match": entry.match, "stale": staleness(entry)}))
        elif entry:
            print(_described(shape, entry))
        if entry is None:
            missed = True
            print(_miss(shape, gpu or local_card().gpu, loaded), file=sys.stderr)
    if missed:
        if not table and (own := Path("results", TABLE_FILE)).is_file() and own.absolute() not in loaded.sources:
            print(f"To look in your own results, add --table {own}", file=sys.stderr)
        raise typer.Exit(1)


def _described(shape: Shape, entry: Entry) -> str:
    against = f"; SDPA {entry.sdpa_us:.1f} us, {entry.speedup:.2f}x" if entry.sdpa_us else ""
    lines = {
        "match": f"exact, on {entry.gpu}" if entry.match == "exact" else f"near: {entry.problem}, on {entry.gpu}",
        "family": entry.family,
        "config": format_config(entry.config),
        "time": f"{entry.time_us:.1f} us, spread {entry.spread:.1%}{against}",
        "stale": staleness(entry),
    }
    return "\n".join([str(shape), *(f"  {name:8}{text}" for name, text in lines.items() if text)])


def _miss(shape: Shape, gpu: str, table: Table) -> str:
    if not len(table):
        return f"no entry for {shape}: the table is empty"
    if model(gpu) not in map(model, table.gpus):
        return f"no entry for {shape} on {gpu}: the table's GPUs (--gpu) are {', '.join(map(repr, table.gpus))}"
    return f"no entry near {shape} on {gpu}"
