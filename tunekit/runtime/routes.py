"""From a call's signature to what serves it. A repeated call touches nothing else.

Deciding anew takes some fifty times as long as a repeated call does.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tunekit.bounded import Bounded
from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.explanation import Tally
from tunekit.runtime.inputs.invariance import raw_variable
from tunekit.runtime.inputs.operands import Operands, may_be_latent
from tunekit.runtime.torch_private import Guard, in_any_autocast, in_forward_ad, tensor_guard

MAX_KEYS = 1024
MAX_LAYOUTS = 8  # routes under one key: the same settings and element counts, with other shapes, strides or dtypes

Tensors = Sequence[Any]  # the fields of `Operands`; absent last ones may be left out
Run = Callable[..., Any]  # takes `Tensors`, whose Q, K and V must be at aligned addresses
Route = tuple[Guard, Tally, Run]  # a plain tuple unpacks faster than a named one

ROUTES: Bounded[Hashable, tuple[Route, ...]] = Bounded(MAX_KEYS)
LOCK = threading.RLock()  # held by whoever calls `remember`, or drops the routes. Readers need none
_PAGE_TABLE = Operands._fields.index("page_table")
_PAGED_PLACES = (0, 1, 2, Operands._fields.index("kv_lengths"), _PAGE_TABLE)
_LOW_BITS = ALIGNMENT - 1
_requires_grad = attrgetter("requires_grad")


def known(tensors: Tensors, signature: object) -> Route | None:
    """`signature` holds what the guards do not check, such as the fields of `Settings`."""
    if len(tensors) == 3:
        return known_plain(tensors[0], tensors[1], tensors[2], signature)
    q, k, v = tensors[0], tensors[1], tensors[2]
    try:
        present, places = for_guard(tensors)
        candidates = ROUTES.get((q.numel(), k.numel(), signature, places, raw_variable()), ())
    except (AttributeError, TypeError):  # not dense tensors, or not hashable
        return None
    for route in candidates:
        if route[0](*present):
            return None if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & _LOW_BITS or in_forward_ad() else route
    return None


def known_plain(q: Any, k: Any, v: Any, signature: object) -> Route | None:
    """`known`, spelt out for the commonest call."""
    try:
        if q.is_nested or k.is_nested or v.is_nested:
            return None
        candidates = ROUTES.get((q.numel(), k.numel(), signature, None, raw_variable()), ())
    except (AttributeError, TypeError):
        return None
    for route in candidates:
        if route[0](q, k, v):
            return None if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & _LOW_BITS or in_forward_ad() else route
    return None


def known_paged(tensors: Tensors, signature: object) -> Route | None:
    """`known`, spelt out for a plain decode step."""
    q, k, v, _, slopes, offsets, lengths, _, k_scale, v_scale, sinks, table = tensors
    if not slopes is offsets is k_scale is v_scale is sinks is None:
        return known(tensors, signature)
    try:
        if q.is_nested or k.is_nested or v.is_nested or lengths.is_nested or table.is_nested:
            return None
        candidates = ROUTES.get((q.numel(), k.numel(), signature, _PAGED_PLACES, raw_variable()), ())
    except (AttributeError, TypeError):
        return None
    for route in candidates:
        if route[0](q, k, v, lengths, table):
            return None if (q.data_ptr() | k.data_ptr() | v.data_ptr()) & _LOW_BITS or in_forward_ad() else route
    return None


def remember(tensors: Tensors, signature: object, route: Route) -> None:
    key = (tensors[0].numel(), tensors[1].numel(), signature, for_guard(tensors)[1], raw_variable())
    ROUTES.keep(key, (route, *ROUTES.get(key, ())[: MAX_LAYOUTS - 1]))


def for_guard(tensors: Tensors) -> tuple[Sequence[Tensor], tuple[int, ...] | None]:
    """Those that are present, and their places, which are None for Q, K and V alone."""
    present, places = [], []
    for place, tensor in enumerate(tensors):
        if tensor is not None:
            if tensor.is_nested:
                raise TypeError("a guard that reads a nested tensor's strides ends the process")
            present.append(tensor)
            places.append(place)
    return present, None if places == [0, 1, 2] else tuple(places)


def guard(given: Tensors, resizable: int = 0) -> Guard:
    """`tensor_guard`, also for one tensor given twice, and for what it does not see of views, autograd and autocast."""
    tensors = [tensor for tensor in given if tensor is not None]
    if len(set(map(id, tensors))) == len(tensors):
        alike = tensor_guard(*tensors, resizable=resizable)
    else:
        each = [tensor_guard(tensor, resizable=place < resizable) for place, tensor in enumerate(tensors)]

        def alike(*others: Tensor) -> bool:
            return all([check(other) for check, other in zip(each, others, strict=True)])  # noqa: C419 (faster)

    if len(given) > _PAGE_TABLE and given[_PAGE_TABLE] is not None and may_be_latent(given[1], given[2]):
        alike = _while_aliased_alike(alike, given[1].data_ptr() == given[2].data_ptr())
    if any(map(_requires_grad, tensors)):
        alike = _while_unchanged(alike, torch.is_grad_enabled)
    if in_any_autocast():
        alike = _while_unchanged(alike, torch.get_autocast_dtype, "cuda" if given[0].is_cuda else "cpu")
    return alike


def never(*_: Tensor) -> bool:
    """The guard of a route that is not kept."""
    return False


def _while_aliased_alike(alike: Guard, v_is_in_k: bool) -> Guard:
    return lambda q, k, v, *others: alike(q, k, v, *others) and (k.data_ptr() == v.data_ptr()) == v_is_in_k


def _while_unchanged(alike: Guard, read: Callable[..., object], *arguments: object) -> Guard:
    then = read(*arguments)
    return lambda *tensors: alike(*tensors) and read(*arguments) == then
