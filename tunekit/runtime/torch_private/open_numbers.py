"""Comparing our own objects with the numbers that a graph leaves open. Importing this imports Dynamo.

Dynamo takes such an object for one that no number equals. It never asks its class, so `==` is false and `<` raises.
"""

import operator
from functools import partial
from typing import Any

from torch._dynamo.variables import BuiltinVariable, SymNodeVariable, UserDefinedObjectVariable

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def compare_by_own_methods(kind: type) -> None:
    """Objects of any other class go on to Dynamo's own handlers."""

    def compare(method: str, translator: Any, ours: Any, number: Any) -> Any:
        return ours.call_method(translator, method, [number], {}) if issubclass(ours.python_type(), kind) else None

    def compare_mirrored(method: str, translator: Any, number: Any, ours: Any) -> Any:
        return compare(method, translator, ours, number)

    for name, mirrored in _MIRRORED.items():
        BuiltinVariable._binop_handlers()[getattr(operator, name)][:0] = [
            ((UserDefinedObjectVariable, SymNodeVariable), partial(compare, f"__{name}__")),
            ((SymNodeVariable, UserDefinedObjectVariable), partial(compare_mirrored, f"__{mirrored}__")),
        ]
    BuiltinVariable.call_function_handler_cache.clear()
