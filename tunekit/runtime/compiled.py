"""Internal: attention under torch.compile. The graph holds one opaque operator, which dispatches when it runs."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.dispatch import in_pytorch, serve, why_pytorch
from tunekit.runtime.fallback import fallback, readable
from tunekit.runtime.inputs.normalise import normalised, restored
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Result, Settings, accepted
from tunekit.table import Table

_TABLES: dict[str, Table] = {}  # those that graphs name
torch.compiler.allow_in_graph(readable)  # Dynamo cannot ask for a storage offset; the tracer after it can


def traced(given: Operands, settings: Settings) -> Result:
    given, settings = accepted(given, settings)
    subclass = any(x is not None and type(x) not in (Tensor, torch.nn.Parameter) for x in given)
    if subclass or torch._C._are_functorch_transforms_active():
        return in_pytorch(given, settings)
    operands, options, axes = normalised(given, settings)
    # The longest sequences may come from `.item()`, and be unknown until the operator runs.
    if why_pytorch(operands, options._replace(max_seqlens=None), settings.dropout_p):
        return restored(fallback(operands, options, settings.dropout_p), axes)
    table = settings.table
    name = None if table is None else _name(id(table)) if isinstance(table, Table) else str(table)
    out, lse = attention_op(
        *operands,
        settings.is_causal,
        settings.scale,
        settings.window_size,
        settings.softcap,
        settings.align,
        settings.return_lse,
        settings.max_seqlens,
        name,
    )
    return restored((out, lse) if settings.return_lse else out, axes)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name(identity: int) -> str:
    """Neither an operator nor this function can be given an object while tracing, so the table comes as its `id`.

    The traced frame keeps it alive, and asking for the `id` makes the graph hold for that table only.
    """
    name = f"<table {identity}>"
    _TABLES[name] = ctypes.cast(identity, ctypes.py_object).value
    return name


@torch.library.custom_op("tunekit::attention", mutates_args=())
def attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    alibi_slopes: Tensor | None,
    q_lengths: Tensor | None,
    kv_lengths: Tensor | None,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    is_causal: bool,
    scale: float | None,
    window_size: list[int] | None,
    softcap: float | None,
    align: str,
    return_lse: bool,
    max_seqlens: list[int] | None,
    table: str | None,
) -> tuple[Tensor, Tensor]:
    """On normalised operands. The LSE is empty unless it is asked for."""
    given = Operands(q, k, v, mask, alibi_slopes, q_lengths, kv_lengths, q_scale, k_scale)
    window, longest = (None if pair is None else (pair[0], pair[1]) for pair in (window_size, max_seqlens))
    source = _TABLES.get(table or "", table)
    result = serve(given, Settings(0.0, is_causal, scale, True, window, softcap, align, return_lse, longest, source))
    out, lse = result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))
    return _with_strides(out, _out_strides(q, v)), lse.contiguous()


@attention_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return_lse = rest[-3]
    lse_shape = (0,) if not return_lse else (q.shape[1], q.shape[0]) if q.ndim == 3 else q.shape[:3]
    out = v.new_empty_strided((*q.shape[:-1], v.shape[-1]), _out_strides(q, v))
    return out, q.new_empty(lse_shape, dtype=torch.float32)


def _out_strides(q: Tensor, v: Tensor) -> tuple[int, ...]:
    """Dense, with heads and rows in the order of Q's: what a kernel writes, and what the graph is promised."""
    heads, v_dim = q.shape[1], v.shape[-1]
    if q.ndim == 3:
        return heads * v_dim, v_dim, 1
    rows = q.shape[2]
    if heads > 1 and rows > 1 and 0 < q.stride(1) < q.stride(2):
        return heads * rows * v_dim, v_dim, heads * v_dim, 1
    return heads * rows * v_dim, rows * v_dim, v_dim, 1


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    if all(
        size == 1 or ours == theirs for size, ours, theirs in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
