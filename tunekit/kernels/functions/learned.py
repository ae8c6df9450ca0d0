"""The captured tensors that a score_mod learns.

Their gradients lie end to end in one fp32 result, `d_learned`, in the order of their slots. A step of the program marks
each load from one of them. It passes the element on, and names its place in that result and the end of its tensor:

    float learned 9 11 12

So a function has another digest while it learns, and its problems need no flag to say so.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tunekit.kernels.functions.program import Program, program_of, why_unknown

LEARNED = "learned"


class LearnedLoad(NamedTuple):
    step: int
    place: int  # the step that gives it
    tensor: int  # its slot
    end: int  # the slot of that number


@lru_cache(maxsize=256)
def _loads_of(digest: str) -> tuple[LearnedLoad, ...]:
    program, loads = program_of(digest), []
    for number, step in enumerate(program):
        if step.operation == LEARNED:
            element, place, end = step.operands
            tensor_slot, end_slot = program[element].slot, program[end].slot
            assert tensor_slot is not None and end_slot is not None
            loads.append(LearnedLoad(number, place, tensor_slot, end_slot))
    return tuple(loads)


def learned_loads(digest: str | None) -> tuple[LearnedLoad, ...]:
    """A table may name a function that this machine has never traced. Nothing runs that one."""
    return () if digest is None or why_unknown(digest) else _loads_of(digest)


def learned_slots(digest: str | None) -> list[int]:
    return sorted({load.tensor for load in learned_loads(digest)})


def learned_elements(digest: str | None, numbers: Sequence[float]) -> int:
    """The size of `d_learned`, or 0."""
    return max((int(numbers[load.end]) for load in learned_loads(digest)), default=0)


def follows_diagonals(program: Program, step: int) -> bool:
    """Whether the step's value is sure to stay the same when the query and the key grow by the same amount."""
    growths: list[int | None] = []  # of each step, as a multiple of that amount; None where it is no multiple
    for each in program[: step + 1]:
        operands = [growths[operand] for operand in each.operands]
        known = [growth for growth in operands if growth is not None]
        growth = None
        if each.operation in ("query", "key"):
            growth = 1
        elif each.operation != "score" and len(known) == len(operands):
            growth = _growth(each.kind, each.operation, known)
        growths.append(growth)
    return growths[step] == 0


def _growth(kind: str, operation: str, operands: list[int]) -> int | None:
    if not any(operands):
        return 0
    if kind == "bool":  # of a comparison, or of a cast
        return 0 if len(operands) == 2 and operands[0] == operands[1] else None
    if kind == "float":  # its rounding depends on the size
        return None
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(operation)
    return None if signs is None else sum(sign * growth for sign, growth in zip(signs, operands, strict=True))
