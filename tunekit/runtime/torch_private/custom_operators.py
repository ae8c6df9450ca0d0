"""Standing in front of a custom operator's kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

from tunekit.runtime.torch_private.sdpa_operator import hide_from_dynamo

Original = Callable[[], Any]
Interceptor = Callable[[Original, dict[str, Any]], Any]  # also takes all the operator's arguments, by their names

_core: Any = torch._C
# It comes after autograd, tracers, modes and subclasses, and just before the operator's own kernels, which stay.
_KEY = _core.DispatchKey.BackendSelect
_BACKENDS = (_core.DispatchKey.CPU, _core.DispatchKey.CUDA)
_libraries: list[object] = []


def intercept(name: str, interceptor: Interceptor) -> None:
    """For the life of the process. The name is "namespace::operator", which need not have been defined yet."""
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


def shorten_calls_without_gradients(definition: Any) -> None:
    """For a `custom_op` of ours. These are the calls that a compiled graph makes, in both of its passes.

    torch's autograd kernel would send them through the dispatcher again, which converts every argument twice more.
    """
    function = definition._init_fn
    by_torch = make_autograd_impl(definition._opoverload, definition)

    def kernel(keys: Any, *args: Any) -> Any:
        next_key = (keys & _core._after_autograd_keyset).highestPriorityTypeId()
        if torch.is_grad_enabled() or next_key not in _BACKENDS:  # such as a tracer's, a mode's or a subclass's
            return by_torch(keys, *args)
        with _core._AutoDispatchBelowAutograd():
            return function(*args)

    hide_from_dynamo(kernel)
    for backend in _BACKENDS:
        definition._lib.impl(definition._name, kernel, f"Autograd{backend.name}", with_keyset=True)


@cache
def _defined(namespace: str, name: str) -> tuple[Any, dict[str, Any]]:
    """The operator, and the default of each of its arguments."""
    operator = getattr(getattr(torch.ops, namespace), name).default
    return operator, {argument.name: argument.default_value for argument in operator._schema.arguments}
