"""Operators between a number and one of our own objects, while Dynamo traces. Importing this imports Dynamo.

Dynamo does not always ask the object's class, as Python does. Beside a number that the graph leaves open, `==` is then
false and `<` raises. Torch 2.11 also fails on `0 < x`, `True & x` and `total += x`.
"""

import operator
from functools import partial
from typing import Any

from torch._dynamo.variables.builtin import BuiltinVariable
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NUMBERS = (ConstantVariable, SymNodeVariable)


def use_own_operators(kind: type, binary_operators: tuple[str, ...]) -> None:
    """Objects of any other class go on to Dynamo's own handlers."""

    def ours_first(method: str, translator: Any, ours: Any, number: Any) -> Any:
        return ours.call_method(translator, method, [number], {}) if issubclass(ours.python_type(), kind) else None

    def number_first(method: str, translator: Any, number: Any, ours: Any) -> Any:
        return ours_first(method, translator, ours, number)

    for name, mirrored in _MIRRORED.items():
        _handle(name, (UserDefinedObjectVariable, _NUMBERS), partial(ours_first, f"__{name}__"))
        _handle(name, (_NUMBERS, UserDefinedObjectVariable), partial(number_first, f"__{mirrored}__"))
    for name in binary_operators:
        for form in (name, f"i{name}"):
            _handle(form, (_NUMBERS, UserDefinedObjectVariable), partial(number_first, f"__r{name}__"))
    BuiltinVariable.call_function_handler_cache.clear()


def _handle(name: str, operands: Any, handler: Any) -> None:
    handlers = BuiltinVariable._binop_handlers().setdefault(getattr(operator, f"__{name}__"), [])
    handlers.insert(0, (operands, handler))
