"""CSV as people and spreadsheets save it, and as spreadsheets open it."""

import codecs
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.paths import write_atomically

MAX_BYTES = 8 * 2**20
DELIMITERS = ",;\t|"
_END = "\uffff"  # no character: a row of its own after the last, unless an open quote swallows it
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_AS_WINDOWS_1252 = "tunekit-windows-1252"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    write_output(path, csv_bytes(columns, rows))


def write_output(path: Path, data: bytes) -> None:
    """Write a file that the user named, whole or not at all."""
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), data)
    except FileExistsError as error:
        raise TunekitError(f"cannot write {path}: {error.filename} is not a folder") from None
    except OSError as error:
        raise TunekitError(f"cannot write {path}: {error.strerror}") from None


def csv_bytes(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """None and NaN are empty cells, and text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    as_text = functools.cache(_as_text)
    for row in itertools.chain([columns], rows):
        writer.writerow([as_text(cell) if isinstance(cell, str) else cell if cell == cell else None for cell in row])
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which trips other readers: write one only where it is needed.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


def _as_text(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) else cell


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TunekitError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise TunekitError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TunekitError(f"{path} is a workbook or an archive: save it as CSV")
    if "\0" in (text := decode(data)):
        raise TunekitError(f"{path} is not text: save it as CSV")
    return text


def decode(data: bytes) -> str:
    """UTF-8, 16 or 32. Bytes that are none of these are taken as Windows-1252, in which Excel saves CSV."""
    return data.decode(json.detect_encoding(data), errors=_AS_WINDOWS_1252).rstrip("\x1a")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS_1252, _as_windows_1252)


def read_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Rows of trimmed cells, without the apostrophe that `csv_bytes` adds. Raises `csv.Error`."""
    for row in csv.reader(io.StringIO(f"{text}\n{_END}", newline=""), delimiter=delimiter, skipinitialspace=True):
        if row == [_END]:
            return
        if row and row[-1].endswith(_END):
            raise csv.Error("a quote is never closed")
        cells = (cell.strip() for cell in row)
        yield [cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell for cell in cells]
