"""Telling that a `torch.autograd.Function` was applied, even to no tensor. Importing this imports Dynamo."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C._autograd import _get_sequence_nr as _sequence_number
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import AutogradFunctionContextVariable


def functions_applied() -> int:
    """A count that rises with each one in this thread, and with each operation that autograd records."""
    return _contexts_traced() if torch.compiler.is_dynamo_compiling() else _sequence_number()


def applied_any_since(before: int, tensors: Sequence[torch.Tensor]) -> bool:
    """Since `functions_applied` gave this count, but for the operations that have made these tensors."""
    now = functions_applied()
    if now == before or torch.compiler.is_dynamo_compiling():
        return now != before
    recorded: set[int] = set()
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    while nodes:
        node = nodes.pop()
        if node is not None and before <= (number := node._sequence_nr()) < now and number not in recorded:
            recorded.add(number)
            nodes += [earlier for earlier, _ in node.next_functions]
    return len(recorded) < now - before


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _contexts_traced() -> int:
    """Dynamo runs this while it traces. It has made a context for each function whose forward it has inlined."""
    made = InstructionTranslator.current_tx().output.side_effects.id_to_variable.values()
    return sum(isinstance(variable, AutogradFunctionContextVariable) for variable in made)
