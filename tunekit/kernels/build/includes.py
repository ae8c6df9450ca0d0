"""Which parts a template includes, and on what conditions, read without Jinja.

The only conditions understood are `NAME`, `NAME == "word"` and their negations. Any other may hold, so a part is never
wrongly left out.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

JINJA_COMMENT = re.compile(r"(?:^[ \t]*)?\{#.*?#\}\n?", re.DOTALL | re.MULTILINE)
_RAW = re.compile(r"\{%[-+]?\s*raw\b.*?\bendraw\s*[-+]?%\}", re.DOTALL)
_STATEMENT = re.compile(r"\{%[-+]?\s*(\w+)\s*(.*?)\s*[-+]?%\}", re.DOTALL)
_CONDITION = re.compile(r'(not\s+)?(\w+(?: == "\w+")?)')
_QUOTED = re.compile(r"""["']([^"']+)["']""")
_LOADING = ("include", "import", "from", "extends")

Condition = tuple[str, bool]  # a test of one constant, and whether it must hold


class Part(NamedTuple):
    path: Path
    conditions: tuple[Condition, ...]

    def is_reached(self, switches: Mapping[str, bool]) -> bool:
        return all(switches.get(name, wanted) == wanted for name, wanted in self.conditions)


@cache
def included_parts(template: Path, folders: tuple[Path, ...]) -> tuple[Part, ...]:
    """The template itself, and every part that it can reach."""
    return tuple(_walk(Part(template, ()), folders, frozenset()))


def _walk(part: Part, folders: tuple[Path, ...], assigned: frozenset[str]) -> Iterator[Part]:
    """`assigned` holds the names to which a template may have given another value than the constant's."""
    yield part
    text = JINJA_COMMENT.sub("", part.path.read_text(encoding="utf-8"))
    statements = _STATEMENT.findall(_RAW.sub("", text))
    others = [rest for keyword, rest in statements if keyword not in ("if", "elif")]
    assigned = assigned.union(*(re.findall(r"\w+", _QUOTED.sub("", rest)) for rest in others))
    for name, conditions in _includes(statements):
        if path := next((folder / name for folder in folders if (folder / name).is_file()), None):
            known = tuple(each for each in conditions if each and each[0].split()[0] not in assigned)
            yield from _walk(Part(path, part.conditions + known), folders, assigned)


def _includes(statements: list[tuple[str, str]]) -> Iterator[tuple[str, list[Condition | None]]]:
    """Each name that is loaded, with the conditions of the branches around it. None is one that is not understood."""
    blocks: list[list[Condition | None]] = []  # for each open `if` or `for`, the last is that of the present branch
    for keyword, rest in statements:
        if keyword in ("if", "for"):
            blocks.append([_condition(rest)])
        elif keyword in ("elif", "else") and blocks:
            blocks[-1][-1:] = _opposite(blocks[-1][-1]), _condition(rest)
        elif keyword in ("endif", "endfor") and blocks:
            blocks.pop()
        elif keyword in _LOADING and (name := _QUOTED.match(rest)):
            yield name[1], [condition for block in blocks for condition in block]


def _condition(text: str) -> Condition | None:
    found = _CONDITION.fullmatch(text)
    return (found[2], not found[1]) if found else None


def _opposite(condition: Condition | None) -> Condition | None:
    return (condition[0], not condition[1]) if condition else None
