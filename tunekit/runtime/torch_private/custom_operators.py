"""Standing in front of another library's custom operator, which need not have been defined yet."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tunekit.runtime.torch_private.sdpa_operator import hide_from_dynamo

Original = Callable[[], Any]
Interceptor = Callable[[Original, dict[str, Any]], Any]  # also takes all the operator's arguments, by their names

_core: Any = torch._C
# It comes after autograd, tracers, modes and subclasses, and just before the operator's own kernels, which stay.
_KEY = "BackendSelect"
_libraries: list[object] = []


def intercept(name: str, interceptor: Interceptor) -> None:
    """For the life of the process. The name is "namespace::operator"."""
    namespace, operator_name = name.split("::")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        operator = getattr(getattr(torch.ops, namespace), operator_name).default
        original = partial(operator.redispatch, keys.remove(getattr(_core.DispatchKey, _KEY)), *args, **kwargs)
        defaults = _defaults(operator)
        return interceptor(original, defaults | dict(zip(defaults, args, strict=False)) | kwargs)

    hide_from_dynamo(kernel)
    library = _core._dispatch_library("IMPL", namespace, "")
    library.impl(operator_name, _KEY, kernel, True)
    _libraries.append(library)


@cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}
