"""The cache from a call's signature to what serves it. A repeated call touches nothing else."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.explanation import Tally
from tunekit.runtime.inputs.settings import autocast_dtype
from tunekit.runtime.torch_private import Guard, tensor_guard

MAX_KEYS = 1024
MAX_LAYOUTS = 8  # routes under one key: the same settings and element counts, with other shapes, strides or dtypes

Key = tuple[Any, ...]
# A guard for the tensors that are present, and a function of the fields of `Operands`, whose Q, K and V must be at
# aligned addresses. A plain tuple unpacks faster than a named one.
Route = tuple[Guard, Tally, Callable[..., Any]]

ROUTES: OrderedDict[Key, tuple[Route, ...]] = OrderedDict()
LOCK = threading.RLock()  # for writers. Readers need none: a key's routes are replaced as a whole
_requires_grad, _is_nested = attrgetter("requires_grad"), attrgetter("is_nested")


def known(tensors: Sequence[Any], settings: Hashable) -> Route | None:
    """For the fields of `Operands`, up to the last that is present or any further, and those of `Settings`.

    A caller may file routes of its own under other `settings`. Every repeated call runs this, so it calls no helper.
    """
    q, k, v = present = tensors[:3]
    try:
        if q.is_nested or k.is_nested or v.is_nested:  # see `any_nested`
            return None
        key: Key = (q.numel(), k.numel(), settings)
        place = 2
        for tensor in tensors[3:]:
            place += 1
            if tensor is not None:
                if tensor.is_nested:
                    return None
                key += (place,)
                present = (*present, tensor)
        candidates = ROUTES.get(key, ())
    except (AttributeError, TypeError):  # not tensors, or not hashable
        return None
    for route in candidates:
        if route[0](*present):
            return None if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT else route
    return None


def remember(tensors: Sequence[Any], settings: Hashable, route: Route) -> None:
    """The oldest go first. Moving one forward on a hit would cost every call more than a rare rebuild does."""
    # Only what guards do not check must be in the key. `known` and `attention` spell it out too.
    key = (tensors[0].numel(), tensors[1].numel(), settings, *places_present(tensors)[3:])
    with LOCK:
        ROUTES[key] = (route, *ROUTES.get(key, ())[: MAX_LAYOUTS - 1])
        if len(ROUTES) > MAX_KEYS:
            ROUTES.popitem(last=False)


def any_nested(tensors: Sequence[Tensor]) -> bool:
    """No guard may be shown one: reading its strides ends the process."""
    return any(map(_is_nested, tensors))


def places_present(tensors: Sequence[Any]) -> list[int]:
    return [place for place, tensor in enumerate(tensors) if tensor is not None]


def guard(given: Sequence[Any], resizable: int = 0) -> Guard:
    """`tensor_guard`, also for one tensor given twice, and for what it does not see of autograd and autocast."""
    tensors = [tensor for tensor in given if tensor is not None]
    if len(set(map(id, tensors))) == len(tensors):
        alike = tensor_guard(*tensors, resizable=resizable)
    else:
        each = [tensor_guard(tensor, resizable=place < resizable) for place, tensor in enumerate(tensors)]

        def alike(*others: Tensor) -> bool:
            return all([check(other) for check, other in zip(each, others, strict=True)])  # noqa: C419 (faster)

    device_type = "cuda" if given[0].is_cuda else given[0].device.type  # a device's type is slow to read
    if any(map(_requires_grad, tensors)):
        alike = _while_unchanged(alike, torch.is_grad_enabled)
    if autocast_dtype(device_type):
        alike = _while_unchanged(alike, torch.get_autocast_dtype, device_type)
    return alike


def never(*_: Tensor) -> bool:
    """The guard of a route that is not kept."""
    return False


def _while_unchanged(alike: Guard, read: Callable[..., object], *arguments: object) -> Guard:
    then = read(*arguments)
    return lambda *tensors: alike(*tensors) and read(*arguments) == then
