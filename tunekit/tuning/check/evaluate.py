"""Runs a traced function on tensors, with torch's operations. Kernels are checked against that."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.kernels.functions.learned import LEARNED
from tunekit.kernels.functions.program import ARGUMENTS, ELEMENTS, Program


def _position(index: Tensor, size: Tensor) -> Tensor:
    """As in the kernels: from the end if negative, and the last where that is out of range."""
    return index.clamp(~size, size - 1) % size  # ~size, or -size - 1, wraps round to the last as well


# The other operations have torch's own names.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "position": _position,
}


def evaluate(program: Program, numbers: Sequence[Any], tensors: Sequence[Any], *arguments: Tensor) -> Tensor:
    """The arguments broadcast together, and floats have the score's dtype. Each of `tensors` is contiguous."""
    given = dict(zip(ARGUMENTS, arguments, strict=True))
    score = given["score"]
    dtypes = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": score.dtype}
    last_use = {operand: place for place, step in enumerate(program) for operand in step.operands}
    values: dict[int, Tensor] = {}
    for place, step in enumerate(program):
        operands, dtype = [values[operand] for operand in step.operands], dtypes[step.kind]
        if step.operation in given:
            value = given[step.operation]
        elif step.operation in ("cast", LEARNED):
            value = operands[0]
        elif step.slot is None:
            value = (_OPERATIONS.get(step.operation) or getattr(torch, step.operation))(*operands)
        elif step.operation in ELEMENTS:
            value = tensors[step.slot].view(-1)[operands[0][None]][0]  # an index with no axes would be read by the host
        else:
            value = torch.full((), numbers[step.slot], dtype=dtype, device=score.device)
        values[place] = value.to(dtype)
        for operand in step.operands:
            if last_use[operand] == place:
                values.pop(operand, None)
    return values[len(program) - 1]
