"""Trials and entries as data frames and CSV. The columns are public: docs/formats.md lists them."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd

from tunekit.problem import FIRST_FIELDS, LATER_FIELDS, Problem
from tunekit.spreadsheet import write_csv
from tunekit.table import Entry
from tunekit.table.format import order
from tunekit.tuning.store.records import Trial, current

_VERSIONS = ("tunekit", "torch", "cudnn", "driver")
_TYPES = {
    **dict.fromkeys(("window_left", "window_right", "page", "registers", "shared_bytes"), "Int64"),
    **dict.fromkeys(("softcap", "dropout", "mask_hidden"), "float64"),
    **dict.fromkeys(("time_us", "tflops", "error", "spread", "sdpa_us", "speedup"), "float64"),
}
Columns = dict[str, list[Any]]


def tflops(problem: Problem, time_us: float) -> float:
    return problem.flops / time_us / 1e6


def trials_frame(trials: Iterable[Trial]) -> pd.DataFrame:
    """One row a trial: the fixed columns, then one for each knob, a shapes file's own, and the later flags."""
    rows = current(trials)
    columns: Columns = {
        "name": [trial.labels.get("name", "") for trial in rows],
        **_attributes(rows, "gpu"),
        **_attributes([trial.problem for trial in rows], *FIRST_FIELDS),
        **_attributes(rows, "family", "status", "reason", "time_us"),
        "tflops": [tflops(trial.problem, trial.time_us) if trial.time_us else None for trial in rows],
        **_attributes(rows, "error", "registers", "shared_bytes"),
        **_provenance(rows),
        "measured": [trial.at for trial in rows],
    }
    _add_open_ended(columns, [trial.config for trial in rows], "knob_")
    _add_open_ended(columns, [trial.labels for trial in rows], "shape_", leave_out="name")
    _add_later_fields(columns, [trial.problem for trial in rows])
    return _frame(columns)


def entries_frame(entries: Iterable[Entry]) -> pd.DataFrame:
    """One row a winner: the fixed columns, then one for each knob."""
    rows = sorted(entries, key=order)
    columns: Columns = {
        **_attributes(rows, "name", "gpu"),
        **_attributes([entry.problem for entry in rows], *FIRST_FIELDS),
        **_attributes(rows, "family", "time_us", "spread"),
        "tflops": [tflops(entry.problem, entry.time_us) for entry in rows],
        **_attributes(rows, "sdpa_us", "speedup", "error"),
        **_provenance(rows),
        **_attributes(rows, "measured"),
    }
    _add_open_ended(columns, [entry.config for entry in rows], "knob_")
    _add_later_fields(columns, [entry.problem for entry in rows])
    return _frame(columns)


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    def cells(column: "pd.Series[Any]") -> list[Any]:
        values = column.astype(object).where(column.notna(), None).tolist()
        return [value and float(f"{value:.6g}") for value in values] if column.dtype.kind == "f" else values

    write_csv(path, list(frame.columns), zip(*(cells(frame[name]) for name in frame.columns), strict=True))


def _attributes(rows: Sequence[object], *names: str) -> Columns:
    return {name: list(map(attrgetter(name), rows)) for name in names}


def _provenance(rows: Sequence[Trial] | Sequence[Entry]) -> Columns:
    versions = {f"{name}_version": [row.versions.get(name) for row in rows] for name in _VERSIONS}
    return _attributes(rows, "source_hash", "compiler") | versions


def _add_open_ended(columns: Columns, rows: Sequence[Mapping[str, Any]], prefix: str, leave_out: str = "") -> None:
    """A column for each key, in alphabetical order. One whose name is taken gets the prefix."""
    for key in sorted({key for row in rows for key in row} - {leave_out}):
        columns[_free_name(columns, key, prefix)] = [row.get(key) for row in rows]


def _add_later_fields(columns: Columns, problems: Sequence[Problem]) -> None:
    """They go last, so that every column of the first release keeps its name and its place."""
    for name, values in _attributes(problems, *LATER_FIELDS).items():
        columns[_free_name(columns, name, "problem_")] = values


def _free_name(columns: Columns, name: str, prefix: str) -> str:
    while name in columns:
        name = prefix + name
    return name


def _frame(columns: Columns) -> pd.DataFrame:
    def dtype(name: str, values: list[Any]) -> str | None:
        """Whole numbers and booleans stay so in a column with gaps."""
        kinds = set(map(type, values))
        if not kinds <= {int, float, type(None)}:  # a knob or a label may have the name of a numeric column
            return "boolean" if kinds == {bool, type(None)} else None
        return _TYPES.get(name) or ("Int64" if kinds == {int, type(None)} else None)

    return pd.DataFrame({name: pd.Series(values, dtype=dtype(name, values)) for name, values in columns.items()})
