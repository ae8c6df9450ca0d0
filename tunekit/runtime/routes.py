"""Internal: the cache from a call's signature to what serves it. A repeated call touches nothing else."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.inputs.settings import Result, autocast_dtype
from tunekit.runtime.torch_private import Guard, tensor_guard

MAX_KEYS = 1024
MAX_LAYOUTS = 8  # routes under one key: the same settings and element counts, with other shapes, strides or dtypes

Key = tuple[Any, ...]


@dataclass(slots=True)
class Tally:
    calls: int = 0


# A guard for the tensors that are present, and a function of the fields of `Operands`, whose Q, K and V must be at
# aligned addresses. A plain tuple unpacks faster than a named one.
Route = tuple[Guard, Tally, Callable[..., Result]]

ROUTES: dict[Key, tuple[Route, ...]] = {}
LOCK = threading.RLock()  # for writers. Readers need none: a key's routes are replaced as a whole


def remember(key: Key, route: Route) -> None:
    """The oldest go first. Moving one forward on a hit would cost every call more than a rare rebuild does."""
    with LOCK:
        ROUTES[key] = (route, *ROUTES.get(key, ())[: MAX_LAYOUTS - 1])
        if len(ROUTES) > MAX_KEYS:
            del ROUTES[next(iter(ROUTES))]


def guard(tensors: Sequence[Tensor]) -> Guard:
    """`tensor_guard`, also for one tensor given twice, and for what it does not see of autograd and autocast."""
    if len(set(map(id, tensors))) == len(tensors):
        alike = tensor_guard(*tensors)
    else:
        each = [tensor_guard(tensor) for tensor in tensors]

        def alike(*others: Tensor) -> bool:
            return all([check(other) for check, other in zip(each, others, strict=True)])  # noqa: C419 (faster)

    device_type = tensors[0].device.type
    if any(tensor.requires_grad for tensor in tensors):
        alike = _while_unchanged(alike, torch.is_grad_enabled)
    if autocast_dtype(device_type):
        alike = _while_unchanged(alike, torch.get_autocast_dtype, device_type)
    return alike


def _while_unchanged(alike: Guard, read: Callable[..., object], *arguments: object) -> Guard:
    then = read(*arguments)
    return lambda *tensors: alike(*tensors) and read(*arguments) == then
