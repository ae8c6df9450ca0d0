"""CSV as people and spreadsheets save it, and as spreadsheets open it."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.user_files import decode, write_output

DELIMITERS = ",;\t|"
_END = "\uffff"  # no character: a row of its own after the last, unless an open quote swallows it
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """None and NaN are empty cells, and text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    as_text = functools.cache(_as_text)
    for row in itertools.chain([columns], rows):
        writer.writerow([as_text(cell) if isinstance(cell, str) else cell if cell == cell else None for cell in row])
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which trips other readers: write one only where it is needed.
    write_output(path, text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace"))


def _as_text(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) else cell


def csv_text(data: bytes, path: Path) -> str:
    text = decode(data).rstrip("\x1a")  # with which some Windows programs end a file
    if "\0" in text:
        raise TunekitError(f"{path} is a workbook, or is not text: save it as CSV")
    return text


def read_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Rows of trimmed cells, without the apostrophe that `write_csv` adds. Raises `csv.Error`."""
    for row in csv.reader(io.StringIO(f"{text}\n{_END}", newline=""), delimiter=delimiter, skipinitialspace=True):
        if row == [_END]:
            return
        if row and row[-1].endswith(_END):
            raise csv.Error("a quote is never closed")
        cells = (cell.strip() for cell in row)
        yield [cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell for cell in cells]
