"""A problem flag's value as people type it, in a cell or on a command line."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from tunekit.errors import TunekitError
from tunekit.flags import Flag
from tunekit.problem import FLAGS, Problem

_TRUE, _FALSE = ("1", "true", "yes", "y", "t", "on"), ("0", "false", "no", "n", "f", "off")
_ABSENT = ("", "-", "none", "null", "na", "n/a", "nan")
_UNITS = {"k": 2**10, "m": 2**20}
_USUAL_SIZES = ("128", "192", "256", "384", "512", "768")  # those of three digits


def parse_value(name: str, text: str, flag: Flag | None = None) -> Any:
    """The checked value of a problem flag, or of `calls`. None means the default. `flag` checks any other name."""
    word = unicodedata.normalize("NFKC", text).strip().lower().replace("\N{MINUS SIGN}", "-")
    if word in _ABSENT:
        return None
    if name == "calls":
        if not 0 <= (calls := _whole_number(name, word)) < 2**63:
            raise TunekitError(f"calls cannot be {word:.40}")
        return calls

    flag = flag or FLAGS[name]
    value: Any = word
    if flag.kind in ("size", "side", "count"):
        if re.fullmatch(r"[1-9]\d{0,2}( \d{3})+", text.strip()) and _could_be_a_list(text.split()):
            raise TunekitError(f"{word!r:.40} could be one number or a list: write one size, with no space")
        value = _size(name, word)
    elif flag.kind == "switch":
        word = re.sub(r"(?<=^[01])[.,]0+$", "", word)
        if word not in _TRUE + _FALSE:
            raise TunekitError(f"{name} must be true or false, not {text!r:.40}")
        value = word in _TRUE
    elif word in _FALSE and getattr(Problem, name) is None:
        return None
    elif flag.kind == "choice":
        value = re.sub(r"[\W_]", "", word) if name == "layout" else re.sub(r"[\s-]+", "_", word)
    elif flag.kind == "share" and word.endswith("%"):
        value = float(_number(word[:-1].strip()) / 100)
    elif flag.kind in ("positive", "share"):
        value = float(word if re.fullmatch(r"\d+\.\d+", word) else _number(word))
    elif flag.kind == "requests":
        word = re.sub(r"\s*([x/])\s*", r"\1", word.replace("\N{MULTIPLICATION SIGN}", "x"))
        value = re.sub(r"[\d.]+[km]\b", lambda size: str(_size(name, size[0])), word)
    checked = flag.checked(name, value)
    return value if checked is None else checked  # on a command line, a value that means "off" replaces a file's


def without_separators(cell: str, is_size: bool) -> str:
    """For a comma-separated file, where a comma within a number parts its thousands, or else the sizes of a list."""
    if not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", cell):
        return cell
    joined = cell.replace(",", "")
    if is_size and "." not in cell and _could_be_a_list(cell.split(",")):
        raise TunekitError(f"{cell!r} could be {joined} or a list: write one size in each row, with no comma")
    return joined


def _could_be_a_list(groups: list[str]) -> bool:
    """It ends in a usual size, as 128,256 does. But a power of two, such as 16,384, is one number."""
    return groups[-1] in _USUAL_SIZES and int("".join(groups[:4])).bit_count() != 1


def _size(name: str, word: str) -> int:
    """4k is 4,096."""
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d{1,2})?) ?([km])i?", word)):
        return _whole_number(name, word)
    size = Decimal(found[1]) * _UNITS[found[2]]
    if size != int(size):
        raise TunekitError(f"{name} must be a whole number, and {word} is {size}")
    return int(size)


def _whole_number(name: str, word: str) -> int:
    if re.fullmatch(r"\[?\d+([,;]\s*[1-9]\d*)+\]?", word) and not re.fullmatch(r"\d{1,3},\d{3}", word):
        raise TunekitError(f"{name} must be a whole number, not {word!r:.40}; for a list, write one row for each")
    if (number := _number(word)) != int(number):
        raise TunekitError(f"{name} must be a whole number, not {word!r:.40}")
    return int(number)


def _number(word: str) -> Decimal:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", word):
        whole, decimal = re.sub("[.,]", "", word), Decimal(word.replace(",", ".")).normalize()
        raise TunekitError(f"{word!r} could be {whole} or {decimal:f}: write it without a thousands separator")
    if re.fullmatch(r"\d{1,3}([\s'_\N{RIGHT SINGLE QUOTATION MARK}]\d{3})+([.,]\d+)?", word):
        word = re.sub(r"[^\d.,]", "", word)
    if not re.fullmatch(r"[+-]?\d{1,20}([.,]\d{0,20})?(e[+-]?\d{1,2})?", word):
        raise TunekitError(f"{word!r:.40} is not a number")
    return Decimal(word.replace(",", "."))
