"""A traced function as a list of steps, and the digest by which problems and tables name it.

The text has one step a line: its kind of value, its operation, and the earlier steps that it takes. The first steps are
the function's arguments, and the last is its result. Numbers and tensors stand in it by their slots, never by value.

    float number 0          the first number
    int position 6 7        step 6 as an index into an axis as long as step 7: from the end if negative, and kept inside
    float bfloat16 8 1      the element at the offset of step 8, in the second tensor
"""

import contextlib
import hashlib
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.flags import DIGEST_LENGTH
from tunekit.paths import cache_dir, write_atomically

KINDS = ("bool", "int", "long", "float")  # an operation on two kinds gives the later one
ARGUMENTS = ("score", "batch", "head", "query", "key")
# The types of tensor that a function can index, and the kind of value that each gives.
ELEMENTS = {"bool": "bool", "int32": "int", "int64": "long"} | dict.fromkeys(
    ("float16", "bfloat16", "float32"), "float"
)

_texts: dict[str, str] = {}  # by digest


class Instruction(NamedTuple):
    kind: str
    operation: str
    operands: tuple[int, ...]
    slot: int | None  # of a number, or of the tensor that an element is loaded from
    arguments: frozenset[str]  # those on which its value depends


Program = tuple[Instruction, ...]


@lru_cache(maxsize=256)
def parse(text: str) -> Program:
    steps: list[Instruction] = []
    for line in text.splitlines():
        kind, operation, *words = line.split()
        operands = [int(word) for word in words]
        slot = operands.pop() if operation == "number" or operation in ELEMENTS else None
        own = frozenset({operation}).intersection(ARGUMENTS)
        arguments = own.union(*(steps[operand].arguments for operand in operands))
        steps.append(Instruction(kind, operation, tuple(operands), slot, arguments))
    return tuple(steps)


@cache
def register(text: str) -> str:
    """Gives the digest. The text also goes to the cache, where workers and later commands find it."""
    digest = _digest(text)
    _texts[digest] = text
    with contextlib.suppress(OSError):
        path_of(digest).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path_of(digest), text.encode(), durable=False)
    return digest


def why_unknown(digest: str | None) -> str | None:
    """A table holds only the digest, so its function must have been traced on this machine."""
    if digest is None or digest in _texts:
        return None
    with contextlib.suppress(OSError, ValueError):
        text = path_of(digest).read_text(encoding="utf-8")
        if _digest(text) == digest:
            _texts[digest] = text
            return None
    return f"the function {digest} is not in this machine's cache: pass the function itself"


def text_of(digest: str) -> str:
    if reason := why_unknown(digest):
        raise TunekitError(reason)
    return _texts[digest]


def program_of(digest: str) -> Program:
    return parse(text_of(digest))


def slots_of(program: Program) -> tuple[int, int]:
    """How many numbers and how many tensors it takes."""
    numbers = {step.slot for step in program if step.operation == "number"}
    tensors = {step.slot for step in program if step.operation in ELEMENTS}
    return len(numbers), len(tensors)


def behind(first: Program, second: Program) -> Program:
    """The second program, for a call that holds the first one's numbers and tensors before its own."""
    numbers, tensors = slots_of(first)
    taken = {"number": numbers} | dict.fromkeys(ELEMENTS, tensors)
    return tuple(
        step if step.slot is None else step._replace(slot=step.slot + taken[step.operation]) for step in second
    )


def path_of(digest: str) -> Path:
    return cache_dir() / "functions" / f"{digest}.txt"


@lru_cache(maxsize=256)
def number_codes(digest: str | None) -> str:
    """The type of each of the function's numbers, as in `launch.Scalar`."""
    steps = program_of(digest) if digest else ()
    return "".join("f" if step.kind == "float" else "i" for step in steps if step.operation == "number")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]
