"""Internal: lists of problems, from flags that take lists and from shapes files."""

import csv
import difflib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from tunekit.errors import TunekitError
from tunekit.problem import FIELDS, FLAGS, Problem
from tunekit.spreadsheet import DELIMITERS, read_rows, read_text, write_csv
from tunekit.terminal import printable

MAX_SHAPES = 10_000
MAX_COLUMNS = 256
INTERPRETED_SIZES: Mapping[str, Any] = {"batch": 1, "heads": 1, "kv_heads": 1}  # of any problem tuned with no GPU
_HEADER_WITHIN = 50  # rows
_COLUMNS = ("name", *FIELDS, "calls")
_TRUE, _FALSE = ("1", "true", "yes", "y", "t", "on"), ("0", "false", "no", "n", "f", "off")
_ABSENT = ("", "-", "none", "null", "na", "n/a", "nan")
# Names that other libraries give these columns. Carried along, they would leave a default in force unseen.
_MISTAKEN = {
    "batch": "b bs bsz batch_size",
    "heads": "h nheads n_heads num_heads q_heads num_attention_heads",
    "kv_heads": "num_kv_heads num_key_value_heads nheads_k",
    "seq": "seqlen seq_len seqlen_q q_len sequence_length",
    "kv_seq": "seqlen_k kv_len kv_seq_len kv_seqlen",
    "dim": "d headdim head_dim head_size",
    "v_dim": "head_dim_v v_head_dim",
    "dtype": "precision data_type",
    "causal": "is_causal",
    "window_left": "window window_size sliding_window",
    "mask": "attn_mask",
}


@dataclass(frozen=True)
class Shape:
    """A problem with what its row said about it."""

    problem: Problem
    name: str = ""
    calls: int | None = None  # how often a recorded model posed it
    extra: Mapping[str, str] = field(default_factory=dict)  # the other columns, by lower-case name

    def __str__(self) -> str:
        return printable(self.name) or str(self.problem)


def expand(**flags: Any) -> list[Problem]:
    """The distinct problems of flags whose values may be lists: every combination."""
    lists = {name: value if isinstance(value, list | tuple | range) else [value] for name, value in flags.items()}
    if empty := [name for name, values in lists.items() if not values]:
        raise TunekitError(f"{empty[0]} is an empty list")
    if (count := math.prod(map(len, lists.values()))) > MAX_SHAPES:
        raise TunekitError(f"these lists make {count:,} problems, more than the limit of {MAX_SHAPES:,}")
    combinations = itertools.product(*lists.values())
    return list(dict.fromkeys(Problem.of(**dict(zip(lists, values, strict=True))) for values in combinations))


def read_shapes(file: str | os.PathLike[str], **flags: Any) -> list[Shape]:
    """The rows of a shapes file, in order. Problem flags, which may be lists, replace the file's values."""
    path, flags = Path(file).expanduser(), {name: value for name, value in flags.items() if value is not None}
    text = read_text(path)
    shapes: list[Shape] = []
    number = 0
    try:
        delimiter, header_row = _find_header(text)
        for number, row in enumerate(read_rows(text, delimiter), 1):
            if number == header_row:
                header = _header(row, flags)
            elif number > header_row and any(row) and not _is_remark(row, header):
                shapes += _shapes(row, header, delimiter, flags)
                if len(shapes) > MAX_SHAPES:
                    raise TunekitError(f"there are more shapes than the limit of {MAX_SHAPES:,}")
    except csv.Error as error:
        raise TunekitError(f"{path}, row {number + 1}: {error}") from None
    except TunekitError as error:
        place = f", row {number}" if number else ""
        raise TunekitError(f"{path}{place}{',' if str(error).startswith('column') else ':'} {error}") from None
    if not shapes:
        raise TunekitError(f"{path} has a header but no shapes")
    return shapes


def write_shapes(file: str | os.PathLike[str], shapes: Iterable[Shape]) -> None:
    """Write a file that `read_shapes` reads back."""
    rows = [{"name": shape.name, **shape.problem.flags(), "calls": shape.calls, **shape.extra} for shape in shapes]
    columns = list(dict.fromkeys(itertools.chain(_COLUMNS, *rows)))
    write_csv(Path(file), columns, ([row.get(column) for column in columns] for row in rows))


def _key(title: str) -> str:
    """`KV Heads`, `kvHeads` and `--kv-heads` are all kv_heads."""
    words = re.findall(r"[^\W_]+", title.lower())
    return next((name for name in _COLUMNS if name.replace("_", "") == "".join(words)), "_".join(words))


def _find_header(text: str) -> tuple[str, int]:
    """The delimiter and row that show the most known column names; titles and notes may come before."""
    best = (0, 0, ",")
    for delimiter in DELIMITERS:
        try:
            for number, row in enumerate(itertools.islice(read_rows(text, delimiter), _HEADER_WITHIN), 1):
                known = len({_key(cell[:64]) for cell in row[:MAX_COLUMNS]} & set(_COLUMNS))
                best = max(best, (known, -number, delimiter), key=lambda found: found[:2])
        except csv.Error:
            continue  # under another delimiter it may be well formed
    if not best[0]:
        raise TunekitError(f"none of the first {_HEADER_WITHIN} rows is a header with the columns seq and dim")
    return best[2], -best[1]


def _header(row: list[str], flags: Mapping[str, Any]) -> list[str]:
    if len(row) > MAX_COLUMNS:
        raise TunekitError(f"there are more columns than the limit of {MAX_COLUMNS}")
    header = [_key(title) for title in row]
    for number, name in enumerate(header, 1):
        if name and header.index(name) < number - 1:
            raise TunekitError(f"column {number}: {name} is also column {header.index(name) + 1}")
        if name not in _COLUMNS and (meant := _meant(name, header)):
            raise TunekitError(f"column {number}: unknown column {row[number - 1]!r}: did you mean {meant!r}?")
    for name in ("seq", "dim"):
        if name not in header and name not in flags:
            raise TunekitError(f"the header has no column {name}")
    return header


def _meant(name: str, header: list[str]) -> str | None:
    """The problem flag that this unknown column is nearly named after."""
    for flag, names in _MISTAKEN.items():
        if flag not in header and name in names.split():
            return flag
    for flag in FIELDS:
        swapped = sorted(name) == sorted(flag)
        one_letter = len(name) == len(flag) > 4 and sum(a != b for a, b in zip(name, flag, strict=True)) == 1
        if flag not in header and (swapped or one_letter):
            return flag
    return next(iter(difflib.get_close_matches(name[:64], FIELDS, n=1, cutoff=0.8)), None)


def _is_remark(row: list[str], header: list[str]) -> bool:
    """A comment, a Markdown fence, or the header again where files were joined. A shape named `#1` is none of them."""
    if row[0].startswith(("#", "```")):
        return not (header[0] == "name" and row[0][1:2].isdigit())
    return row[0][:1].isalpha() and _key(row[0]) == header[0] and [_key(cell) for cell in row] == header


def _shapes(row: list[str], header: list[str], delimiter: str, flags: Mapping[str, Any]) -> list[Shape]:
    values: dict[str, Any] = {}
    extra = {}
    for number, (name, cell) in enumerate(itertools.zip_longest(header, row, fillvalue=""), 1):
        if number > len(header) and cell:
            raise TunekitError(f"column {number}: {cell!r:.40} lies beyond the header's last column")
        try:
            if name == "name":
                values[name] = cell
            elif name in _COLUMNS:
                # Where commas part the columns, one inside a number is no decimal sign.
                grouped = delimiter == "," and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", cell)
                values[name] = parse_value(name, cell.replace(",", "") if grouped else cell)
            elif name:
                extra[name] = cell
        except TunekitError as error:
            raise TunekitError(f"column {number} ({name}): {error}") from None
    for name in ("seq", "dim"):
        if values.get(name) is None and name not in flags:
            raise TunekitError(f"column {header.index(name) + 1} ({name}): a value is required")
    label, calls = values.pop("name", ""), values.pop("calls", None)
    if _key(label) in ("total", "totals", "grand_total", "sum"):
        raise TunekitError(f"a row named {label!r} looks like a sum of the others: remove it, or rename it")
    return [Shape(problem, label, calls, extra) for problem in expand(**{**values, **flags})]


def parse_value(name: str, text: str) -> Any:
    """The checked value of a problem flag, or of `calls`, from text. None means the default."""
    word = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    kind = FLAGS[name].kind if name in FLAGS else "size"
    can_be_off = kind not in ("size", "side") and getattr(Problem, name) is None
    value: Any
    if word in _ABSENT or (word in _FALSE and can_be_off):
        return None
    if kind == "switch":
        word = re.sub(r"(?<=^[01])[.,]0+$", "", word)
        if word not in _TRUE + _FALSE:
            raise TunekitError(f"{name} must be true or false, not {text!r:.40}")
        return word in _TRUE
    if kind in ("axes", "requests"):
        value = word
    elif kind == "choice":
        value = re.sub(r"[\s-]+", "_", word)
    elif kind in ("positive", "share"):
        value = float(word if re.fullmatch(r"\d+\.\d+", word) else _number(word))
    elif (number := _number(word)) != int(number):
        raise TunekitError(f"{name} must be a whole number, not {text!r:.40}")
    else:
        value = int(number)
    if name == "calls":
        if value < 0:
            raise TunekitError(f"calls cannot be {value}")
        return value
    try:
        checked = FLAGS[name].checked(name, value)
    except TunekitError as error:
        raise TunekitError(str(error)[:200]) from None
    return value if checked is None else checked


def _number(word: str) -> Decimal:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", word):
        whole, decimal = re.sub("[.,]", "", word), Decimal(word.replace(",", ".")).normalize()
        raise TunekitError(f"{word!r} could be {whole} or {decimal:f}: write it without a thousands separator")
    if re.fullmatch(r"\d{1,3}([\s'_\N{RIGHT SINGLE QUOTATION MARK}]\d{3})+([.,]\d+)?", word):
        word = re.sub(r"[^\d.,]", "", word)
    if not re.fullmatch(r"[+-]?\d{1,20}([.,]\d{0,20})?(e[+-]?\d{1,2})?", word):
        raise TunekitError(f"{word!r:.40} is not a number")
    return Decimal(word.replace(",", "."))
