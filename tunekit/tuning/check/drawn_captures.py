"""Numbers and tensors for a function whose own are out of reach: the call may be traced, or captured in a graph."""

from typing import Any

import torch
from torch import Tensor

from tunekit.kernels.functions.learned import learned_loads, learned_slots
from tunekit.kernels.functions.program import ELEMENTS, program_of

_WHOLE_NUMBER = 3  # every one, so also the length of each axis of a tensor
_ELEMENTS = _WHOLE_NUMBER**8 + 2 * _WHOLE_NUMBER  # of each tensor: eight axes, behind the starts that a load may add


def drawn_captures(digest: str, device: torch.device) -> tuple[tuple[Any, ...], list[Tensor]]:
    """As `kept` gives them."""
    program, generator = program_of(digest), torch.Generator().manual_seed(0)
    numbers: dict[Any, float] = {}
    tensors: dict[Any, Tensor] = {}
    for step in program:
        if step.operation == "number":
            numbers[step.slot] = 1.0 if step.kind == "float" else _WHOLE_NUMBER
        elif step.operation in ELEMENTS:
            values = torch.rand(_ELEMENTS, generator=generator)
            values = values if step.kind == "float" else (_WHOLE_NUMBER * values).floor()
            tensors[step.slot] = values.to(device, getattr(torch, step.operation))
    for load in learned_loads(digest):  # the gradients of learned tensors lie end to end
        start = program[program[load.place].operands[1]]
        start = program[start.operands[0]] if start.operation == "cast" else start
        numbers[start.slot] = learned_slots(digest).index(load.tensor) * _ELEMENTS
        numbers[load.end] = numbers[start.slot] + _ELEMENTS
    return tuple(numbers[slot] for slot in sorted(numbers)), [tensors[slot] for slot in sorted(tensors)]
