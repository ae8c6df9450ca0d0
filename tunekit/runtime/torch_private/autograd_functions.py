"""Telling that a `torch.autograd.Function` was applied, even to no tensor. Importing this imports Dynamo."""

import torch
from torch._C._autograd import _get_sequence_nr as _sequence_number
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import AutogradFunctionContextVariable


def functions_applied() -> int:
    """A count that rises with each one in this thread, and with each operation that autograd records."""
    return _contexts_traced() if torch.compiler.is_dynamo_compiling() else _sequence_number()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _contexts_traced() -> int:
    """Dynamo runs this while it traces. It has made a context for each function whose forward it has inlined."""
    made = InstructionTranslator.current_tx().output.side_effects.id_to_variable.values()
    return sum(isinstance(variable, AutogradFunctionContextVariable) for variable in made)
