"""Aligned plain text, which stays whole in a pipe or a narrow terminal."""

import re
from collections.abc import Sequence
from itertools import zip_longest


def print_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns of numbers are set flush right. A row may be short."""
    columns = []
    for title, *cells in zip_longest(header, *rows, fillvalue=""):
        numeric = all(re.fullmatch(r"[-+\d.,x%]*", cell) for cell in cells)
        width = max(map(len, [title, *cells]))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in (title, *cells)])
    for line in zip(*columns, strict=True):
        print("  " + "  ".join(line).rstrip())
