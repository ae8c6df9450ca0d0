"""Standing in front of another library's custom operator, which need not have been defined yet."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from tunekit.runtime.torch_private.sdpa_operator import hide_from_dynamo

Original = Callable[[], Any]
Interceptor = Callable[[Original, dict[str, Any]], Any]  # also takes all the operator's arguments, by their names

_core: Any = torch._C
# It comes after autograd, tracers, modes and subclasses, and just before the operator's own kernels, which stay.
_KEY = _core.DispatchKey.BackendSelect
_libraries: list[object] = []


def intercept(name: str, interceptor: Interceptor) -> None:
    """For the life of the process. The name is "namespace::operator"."""
    namespace, operator_name = name.split("::")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        operator, defaults = _defined(namespace, operator_name)
        named = defaults.copy()
        named.update(zip(defaults, args, strict=False), **kwargs)
        return interceptor(lambda: operator.redispatch(keys.remove(_KEY), *args, **kwargs), named)

    hide_from_dynamo(kernel)
    library = _core._dispatch_library("IMPL", namespace, "")
    library.impl(operator_name, _KEY.name, kernel, True)
    _libraries.append(library)


@cache
def _defined(namespace: str, name: str) -> tuple[Any, dict[str, Any]]:
    """The operator, and the default of each of its arguments."""
    operator = getattr(getattr(torch.ops, namespace), name).default
    return operator, {argument.name: argument.default_value for argument in operator._schema.arguments}
