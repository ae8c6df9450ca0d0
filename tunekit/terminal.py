"""Plain text for a terminal, which would obey any control characters from users' files."""

import re
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TextIO

# The C0 and C1 controls but for tab and line feed, and the marks that reverse the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """One line, with each control character spelt out, as in `\\x1b`."""
    return _spell_out(" ".join(str(text).splitlines()))


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """They stay whole in a pipe or a narrow terminal. Columns of numbers are set flush right. A row may be short."""
    columns = []
    for title, *cells in zip_longest(header, *rows, fillvalue=""):
        numeric = all(re.fullmatch(r"[-+\d.,x%]*", cell) for cell in cells)
        width = max(map(len, [title, *cells]))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in (title, *cells)])
    for line in zip(*columns, strict=True):
        print("  " + "  ".join(line).rstrip())


class PlainStream:
    """Stands in for stdout or stderr, and spells out the control characters in all that a command prints."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(_spell_out(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def _spell_out(text: str) -> str:
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
