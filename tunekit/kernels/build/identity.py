"""A kernel's identity. It names a binary, and tells whether a measurement still stands.

It covers the parts that a variant includes, without their comments and white space; their variables; the architecture;
the compiler's flags; and the planner's version. It needs no Jinja, so that a bundle is served without it.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tunekit.kernels.build.compilers import options
from tunekit.kernels.build.includes import JINJA_COMMENT, included_parts

if TYPE_CHECKING:
    from tunekit.kernels.family import Family, Variant

_TAG = r"\{\{(?s:.*?)\}\}|\{%(?s:.*?)%\}"
_STRING = rf"""(?:"(?:{_TAG}|\\.|[^"\\\n])*"|'(?:{_TAG}|\\.|[^'\\\n])*')"""
_WORD = rf"(?:\w|{_TAG})+"  # a tag is part of the word that it touches, as what it renders will be
_OPERATOR = r"\.\.\.|<<=?|>>=?|\*\*=?|//=?|::|->|\+\+|--|&&|\|\||[-+*/%&|^<>=!:]=|\S"
_CUDA_TOKEN = re.compile(
    rf"(?P<comment>//(?:\\\n|.)*|/\*(?s:.*?)\*/)|(?P<directive>#(?:\\\n|{_STRING}|(?!//|/\*).)*)"
    rf"|{_STRING}|{_WORD}|{_OPERATOR}"
)
_PYTHON_TOKEN = re.compile(
    rf"""(?P<comment>#.*)|(?P<indent>\n[ \t]*)|(?P<text>"{{3}}(?s:.*?)"{{3}})|{_STRING}|{_WORD}|{_OPERATOR}"""
)
_TAG_PART = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S""")


def source_hash(variant: "Variant") -> str:
    return _digest([family_hash(variant.family, variant.target.arch, switches(variant)), variant.constants])


def switches(variant: "Variant") -> dict[str, bool]:
    """Whether each of the tests that choose among the family's parts holds."""
    parts, constants = included_parts(variant.family.template, variant.family.template_folders), variant.constants
    holds = {}
    for test in {test for part in parts for test, _ in part.conditions}:
        name, _, word = test.partition(" == ")
        if name in constants:
            holds[test] = constants[name] == word.strip('"') if word else bool(constants[name])
    return holds


def family_hash(family: "Family", arch: str, switches: Mapping[str, bool]) -> str:
    """What a family's variants share where they have one architecture and these switches."""
    parts = included_parts(family.template, family.template_folders)
    digests = [_part_digest(part.path, family.language) for part in parts if part.is_reached(switches)]
    return _digest([digests, arch, options(family, arch), family.planner_version])


def tokens(template: str, language: str) -> list[str]:
    """The template without what cannot change its machine code."""
    text = JINJA_COMMENT.sub("", template)
    return list(_cuda_tokens(text) if language == "cuda" else _python_tokens(text))


@cache
def _part_digest(path: Path, language: str) -> str:
    return _digest(tokens(path.read_text(encoding="utf-8"), language))


def _cuda_tokens(text: str) -> Iterator[str]:
    for found in _CUDA_TOKEN.finditer(text):
        if found.lastgroup == "directive":  # one token, as its line end and its spaces have meaning
            yield " ".join(found[0].split())
        elif found.lastgroup != "comment" or _has_statement(found[0]):
            yield _tidied(found[0])


def _python_tokens(text: str) -> Iterator[str]:
    """Outside brackets, a line's indentation counts, and a string in triple quotes that starts one is a docstring."""
    brackets, indent = 0, "\n"
    for found in _PYTHON_TOKEN.finditer(text):
        token, kind = found[0], found.lastgroup
        if kind == "indent":
            indent = "" if brackets else token
            continue
        if (kind == "comment" or (kind == "text" and indent)) and not _has_statement(token):
            continue
        if indent:
            yield "\n" if token.startswith("{%") else indent  # Jinja strips what stands before a statement
            indent = ""
        if _has_statement(token):
            brackets = 0  # each branch of an `if` may open the same bracket
        elif token in "([{":
            brackets += 1
        elif token in ")]}":
            brackets = max(0, brackets - 1)
        yield _tidied(token)


def _has_statement(token: str) -> bool:
    """Jinja obeys a statement even within a comment."""
    return "{%" in token


def _tidied(token: str) -> str:
    """With one spacing for each Jinja tag in it."""
    if len(token) < 4 or "{" not in token:
        return token
    return re.sub(_TAG, lambda tag: " ".join(_TAG_PART.findall(tag[0])), token)


def _digest(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
