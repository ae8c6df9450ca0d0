"""Results as data frames. The columns are public: docs/formats.md lists them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from tunekit.problem import FIELDS
from tunekit.table.entry import Entry, order

_VERSIONS = ("tunekit", "torch", "cudnn", "driver")
_TYPES = {
    **dict.fromkeys(("window_left", "window_right", "page", "registers", "shared_bytes"), "Int64"),
    **dict.fromkeys(("softcap", "dropout", "mask_hidden"), "float64"),
    **dict.fromkeys(("time_us", "tflops", "error", "spread", "sdpa_us", "speedup"), "float64"),
}


def entries_frame(entries: Iterable[Entry]) -> pd.DataFrame:
    figures = ("time_us", "spread", "tflops", "sdpa_us", "speedup", "error")
    return results_frame(sorted(entries, key=order), figures)


def results_frame(
    results: Sequence[Any], figures: Sequence[str], labels: Sequence[Mapping[str, str]] = ()
) -> pd.DataFrame:
    """One row for each entry or trial. `figures` names the attributes that only its kind has."""
    columns = _attributes(results, "name", "gpu")
    columns |= _attributes([result.problem for result in results], *FIELDS)
    columns |= _attributes(results, "family", *figures, "source_hash", "compiler")
    columns |= {f"{name}_version": [result.versions.get(name) for result in results] for name in _VERSIONS}
    columns["measured"] = [result.measured if isinstance(result, Entry) else result.at for result in results]
    _add_open_ended(columns, [result.config for result in results], "knob_")
    _add_open_ended(columns, labels, "shape_")
    return pd.DataFrame({name: pd.Series(values, dtype=_dtype(name, values)) for name, values in columns.items()})


def _attributes(rows: Sequence[object], *names: str) -> dict[str, list[Any]]:
    return {name: [getattr(row, name) for row in rows] for name in names}


def _add_open_ended(columns: dict[str, list[Any]], rows: Sequence[Mapping[str, Any]], prefix: str) -> None:
    """A column for each key, in alphabetical order. One whose name is taken gets the prefix."""
    for key in sorted({key for row in rows for key in row}):
        name = key
        while name in columns:
            name = prefix + name
        columns[name] = [row.get(key) for row in rows]


def _dtype(name: str, values: list[Any]) -> str | None:
    """Whole numbers and booleans stay so in a column with gaps."""
    kinds = set(map(type, values))
    if not kinds <= {int, float, type(None)}:  # a knob or a label may have the name of a numeric column
        return "boolean" if kinds == {bool, type(None)} else None
    return _TYPES.get(name) or ("Int64" if kinds == {int, type(None)} else None)
