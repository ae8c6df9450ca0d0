"""Trials as a data frame, and data frames as CSV."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from tunekit.spreadsheet import write_csv
from tunekit.table.frame import results_frame
from tunekit.tuning.store.records import Trial, current

_FIGURES = ("status", "reason", "time_us", "tflops", "error", "registers", "shared_bytes")


def trials_frame(trials: Iterable[Trial]) -> pd.DataFrame:
    rows = current(trials)
    other_columns = [{key: cell for key, cell in trial.labels.items() if key != "name"} for trial in rows]
    return results_frame(rows, _FIGURES, other_columns)


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    def cells(column: "pd.Series[Any]") -> list[Any]:
        values = column.astype(object).where(column.notna(), None).tolist()
        return [value and float(f"{value:.6g}") for value in values] if column.dtype.kind == "f" else values

    write_csv(path, list(frame.columns), zip(*(cells(frame[name]) for name in frame.columns), strict=True))
