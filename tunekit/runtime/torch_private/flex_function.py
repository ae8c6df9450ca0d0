"""Standing in for torch's `flex_attention`, which is a Python function with no operator of its own to override.

The function stays the object that it is, and gets other code. So every name that it has been imported under follows,
and so does a `torch.compile` of it, whose graphs are guarded by that code.
"""

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch.nn.attention import flex_attention as torch_flex

_function = inspect.unwrap(torch_flex.flex_attention)
_code = _function.__code__

original: Any = FunctionType(_code, _function.__globals__, None, _function.__defaults__, _function.__closure__)
original.__kwdefaults__ = _function.__kwdefaults__


def stand_in(function: Callable[..., Any] | None) -> None:
    """It runs among torch's globals, so it must import all that it uses. None gives torch its own code back.

    A release of torch with other parameters is left alone.
    """
    fits = function is not None and _parameters(function.__code__) == _parameters(_code)
    _function.__code__ = function.__code__ if function is not None and fits else _code


def is_being_debugged() -> bool:
    """Whether the program has asked for its functions to be run on real tensors, as for a `print` in them."""
    return torch_flex._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG


def _parameters(code: CodeType) -> tuple[object, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_freevars
