"""`tunekit lookup`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, TableOption, problem_flags
from tunekit.kernels.family import format_config
from tunekit.select.forms import simplified
from tunekit.select.stale import staleness
from tunekit.shapes import Shape
from tunekit.table import TABLE_FILE, Entry, Table, serving_table
from tunekit.table.distance import features
from tunekit.table.format import entry_to_json
from tunekit.table.gpus import Card, local_card
from tunekit.terminal import say


@problem_flags
def lookup(
    flags: ProblemFlags,
    table: TableOption = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="A GPU model. Default: this machine's.")] = None,
    shipped: Annotated[bool, typer.Option(help="Lay --table on top of the shipped table, as use_table does.")] = True,
    same_arch: Annotated[
        bool | None,
        typer.Option(help="Let other models of the GPU's architecture serve. Default: only the shipped entries do."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON for each problem; null on a miss.")] = False,
) -> None:
    """Print the table's nearest entry for each problem, or the one that it borrows. Exits with 1 if one has none."""
    shapes = flags.shapes()
    loaded = serving_table(table or None, shipped=shipped)
    card = local_card() if gpu is None else Card(gpu)
    missed = False
    for shape in shapes:
        entry = _nearest(shape, loaded, card, same_arch)
        if as_json:
            print(json.dumps(entry and _as_json(shape, entry)))
        elif entry:
            print(_described(shape, entry))
        if entry is None:
            missed = True
            say(_miss(shape, card, loaded, same_arch))
    if missed:
        if not table and (own := Path("results", TABLE_FILE)).is_file() and own.absolute() not in loaded.sources:
            say(f"To look in your own results, add --table {own}")
        raise typer.Exit(1)


def _nearest(shape: Shape, table: Table, card: Card, same_arch: bool | None) -> Entry | None:
    """As for a call, causality or a window that hides no key is left out, unless that very problem has an entry."""
    if exact := table.get(shape.problem, card.gpu):
        return exact
    found = [
        entry
        for problem in dict.fromkeys((simplified(shape.problem), shape.problem))
        if (entry := next(table.candidates(problem, *card, same_arch=same_arch, borrow=True), None))
    ]
    return min(found, key=lambda entry: _is_borrowed(shape, entry), default=None)


def _as_json(shape: Shape, entry: Entry) -> dict[str, object]:
    origin = {"match": entry.match, "table": entry.source, "borrowed": _is_borrowed(shape, entry)}
    return entry_to_json(entry) | origin | {"stale": staleness(entry)}


def _described(shape: Shape, entry: Entry) -> str:
    against = f"; SDPA {entry.sdpa_us:.1f} us, {entry.speedup:.2f}x" if entry.sdpa_us else ""
    near = f"{'borrowed' if _is_borrowed(shape, entry) else 'near'}: {entry.problem}"
    lines = {
        "match": f"{'exact' if entry.match == 'exact' else near}, on {entry.gpu}",
        "table": entry.source,
        "family": entry.family,
        "config": format_config(entry.config),
        "time": f"{entry.time_us:.1f} us, spread {entry.spread:.1%}{against}",
        "stale": staleness(entry),
    }
    return "\n".join([str(shape), *(f"  {name:8}{text}" for name, text in lines.items() if text)])


def _is_borrowed(shape: Shape, entry: Entry) -> bool:
    return features(entry.problem) not in (features(shape.problem), features(simplified(shape.problem)))


def _miss(shape: Shape, card: Card, table: Table, same_arch: bool | None) -> str:
    if not len(table):
        return f"no entry for {shape}: the table is empty"
    if not table.serving(card.gpu, card.arch, same_arch):
        return f"no entry for {shape} on {card.gpu}: the table's GPUs (--gpu) are {', '.join(map(repr, table.gpus))}"
    return f"no entry near {shape} on {card.gpu}"
