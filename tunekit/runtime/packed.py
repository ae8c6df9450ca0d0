"""A packed or paged call, whose output may have a place already, and whose queries may have a batch axis if paged.

Kernels take packed queries. Making the views to and fro would take a third of a repeated call's host time, so where
a kernel can use the caller's memory as it is, the call gets a route of its own that makes none.
"""

import operator
from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from tunekit.errors import TunekitError
from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.dispatch import Fields, route_of
from tunekit.runtime.inputs.layout import is_ordinary
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Result, Settings, as_key
from tunekit.runtime.launch.plan import Layout, Plan
from tunekit.runtime.policy import current_policy, keep_route
from tunekit.runtime.routes import Run, Tensors, known, known_paged

_PAGE_TABLE = Operands._fields.index("page_table")


def serve_packed(given: Tensors, fields: Fields, out: Tensor | None) -> Any:
    """`given` ends with the page table, or else there is an `out`. Q and `max_seqlens` are as the caller has them."""
    if is_dynamo_compiling():
        from tunekit.runtime.compiled import traced

        return _as_asked(traced(*_packed(given, fields)), given[0], out)
    tensors = given if out is None else (*given, out)
    if route := (known_paged if out is None else known)(tensors, fields):
        _, tally, run = route
        tally.calls += 1
        return run(*tensors)

    policy, (operands, settings) = current_policy(), _packed(given, fields)
    (_, tally, run), accepted = route_of(operands, settings)
    tally.calls += 1
    q = given[0]
    plan = getattr(run, "__self__", None)  # a route holds a plan's bound method, which is quicker to call
    if not isinstance(plan, Plan):  # `run` is more than a kernel
        return _as_asked(run(*accepted), q, out)
    is_unchanged = all(map(operator.is_, accepted, operands)) and operands.q.data_ptr() == q.data_ptr()
    may_keep = is_unchanged and all(isinstance(each, Hashable) and not isinstance(each, Tensor) for each in fields)
    # A plan with other shapes binds its arguments anew, which pays only if it is kept.
    direct = _without_views(plan, given, out) if may_keep or q.ndim == 3 else None
    if direct is None:
        return _as_asked(run(*accepted), q, out)
    if may_keep:
        keep_route(policy, tensors, fields, tally, direct)
    return direct(*accepted, *tensors[len(given) :])


def rows_of(q: Tensor, page_table: Tensor, offsets: Tensor | None, longest: Any) -> tuple[Tensor, tuple[int, int]]:
    """The queries as (total, heads, dim), and `Settings.max_seqlens`."""
    for name, tensor in (("q", q), ("page_table", page_table)):
        if not isinstance(tensor, Tensor):
            raise TunekitError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if offsets is not None:
        if q.ndim != 3 or longest is None:
            raise TunekitError(f"cu_seqlens_q needs max_seqlen_q, and q as (total, heads, dim); q is {tuple(q.shape)}")
        return q, (longest, 0)
    if q.ndim != 4:
        raise TunekitError(f"without cu_seqlens_q, q must be (batch, length, heads, dim), not {tuple(q.shape)}")
    if page_table.ndim == 2 and page_table.shape[0] != q.shape[0]:
        raise TunekitError(f"q has {q.shape[0]} requests, but page_table has {page_table.shape[0]}")
    return q.flatten(0, 1), (q.shape[1], 0)


def _packed(given: Tensors, fields: Fields) -> tuple[Operands, Settings]:
    operands: Any = Operands(*given)
    settings = Settings(*fields)
    if len(given) <= _PAGE_TABLE:
        return operands, settings
    longest = None if settings.max_seqlens is None else settings.max_seqlens[0]
    rows, max_seqlens = rows_of(operands.q, operands.page_table, operands.q_lengths, longest)
    return operands._replace(q=rows), settings._replace(max_seqlens=as_key(max_seqlens))


def _as_asked(result: Result, q: Tensor, out: Tensor | None) -> Result:
    """The result of packed queries, with the axes of `q` and in `out`."""
    output, lse = result if isinstance(result, tuple) else (result, None)
    if q.ndim == 4:
        output = output.unflatten(0, q.shape[:2])
        lse = None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    if out is not None:
        if not _fits(out, output, output.device):
            raise TunekitError(f"out must be a {output.dtype} tensor of shape {tuple(output.shape)} on {output.device}")
        output = out.copy_(output)
    return output if lse is None else (output, lse)


def _fits(out: Tensor, output: Tensor | Layout, device: object) -> bool:
    return isinstance(out, Tensor) and (out.shape, out.dtype, out.device) == (output.shape, output.dtype, device)


def _without_views(plan: Plan, given: Tensors, out: Tensor | None) -> Run | None:
    """What gives the same as `_as_asked`, and makes no view or copy. None if a kernel cannot write into `out`."""
    q = given[0]
    if q.ndim == 4:
        plan = plan.viewed_as(tuple(_with_batch_axis(result, *q.shape[:2]) for result in plan.results))
    if out is None:
        return plan.__call__
    kernels_can_write = _fits(out, plan.results[0], q.device) and is_ordinary(out) and out.is_contiguous()
    if not kernels_can_write or out.requires_grad:
        return None
    return partial(_into_last, plan, [_span(tensor) for tensor in (*given[:3], out)])


def _span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _into_last(plan: Plan, spans: list[int], *tensors: Any) -> Result:
    """The last tensor is `out`. Where it overlaps Q, K or V, one tile's output would replace another's input."""
    out, operands = tensors[-1], tensors[:-1]
    q_span, k_span, v_span, out_span = spans
    start = out.data_ptr()
    overlaps = (
        -q_span < operands[0].data_ptr() - start < out_span
        or -k_span < operands[1].data_ptr() - start < out_span
        or -v_span < operands[2].data_ptr() - start < out_span
    )
    written = plan.results[0].empty(plan.device) if overlaps or start % ALIGNMENT else out
    results = [written] if len(plan.results) == 1 else [written, plan.results[1].empty(plan.device)]
    plan.into(results, operands)
    if written is out:
        increment_version(out)  # autograd may have saved what was there
    else:
        out.copy_(written)
    return out if len(results) == 1 else (out, results[1])


def _with_batch_axis(result: Layout, batch: int, length: int) -> Layout:
    if result.name == "lse":
        heads, total = result.shape
        return result._replace(shape=(batch, heads, length), strides=(length, total, 1))
    strides = (length * result.strides[0], *result.strides)
    return result._replace(shape=(batch, length, *result.shape[1:]), strides=strides)
