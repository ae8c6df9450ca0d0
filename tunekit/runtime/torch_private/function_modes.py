"""Entering a function mode while Dynamo traces. Importing this imports Dynamo."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.overrides import TorchFunctionMode


def under_mode(mode: TorchFunctionMode, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Inside a checkpoint, Dynamo refuses a change to the stack of modes, even one that is undone."""
    return _disable_side_effect_safety_checks_for_current_subtracer(_under_mode, mode, function, arguments)


def _under_mode(mode: TorchFunctionMode, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with mode:
        return function(*arguments)
