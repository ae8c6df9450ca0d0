"""Internal: attention under torch.compile. The graph holds one opaque operator, which dispatches when it runs."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.dispatch import in_pytorch, serve, why_pytorch
from tunekit.runtime.fallback import fallback, readable
from tunekit.runtime.inputs.normalise import normalised, restored
from tunekit.runtime.inputs.operands import Operands, out_dtype
from tunekit.runtime.inputs.settings import Result, Settings, accepted
from tunekit.runtime.torch_private import in_function_transform
from tunekit.table import Table

_SCHEMA_TYPES: dict[object, str] = {
    float: "float",
    float | None: "float?",
    bool: "bool",
    bool | None: "bool?",
    str: "str",
    tuple[int, int] | None: "SymInt[]?",
    Any: "str?",  # a table goes by a name
}
_TABLES: dict[str, Table] = {}  # those that graphs name
torch.compiler.allow_in_graph(readable)  # Dynamo cannot ask for a storage offset; the tracer after it can


def traced(given: Operands, settings: Settings) -> Result:
    given, settings = accepted(given, settings)
    subclass = any(x is not None and type(x) not in (Tensor, torch.nn.Parameter) for x in given)
    if subclass or in_function_transform():
        return in_pytorch(given, settings)
    operands, options, axes = normalised(given, settings)
    # The longest sequences may come from `.item()`, and be unknown until the operator runs.
    if why_pytorch(operands, options._replace(max_seqlens=None)):
        return restored(fallback(operands, options), axes)
    table = settings.table
    name = None if table is None else _name(id(table)) if isinstance(table, Table) else str(table)
    out, lse = attention_op(*operands, *settings._replace(enable_gqa=True, table=name))
    return restored((out, lse) if settings.return_lse else out, axes)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name(identity: int) -> str:
    """Neither an operator nor this function can be given an object while tracing, so the table comes as its `id`.

    The traced frame keeps it alive, and asking for the `id` makes the graph hold for that table only.
    """
    name = f"<table {identity}>"
    _TABLES[name] = ctypes.cast(identity, ctypes.py_object).value
    return name


def _schema(results: int) -> str:
    """The fields of `Operands`, then those of `Settings`."""
    tensors = [f"Tensor{'?' if name in Operands._field_defaults else ''} {name}" for name in Operands._fields]
    settings = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items()]
    return f"({', '.join(tensors + settings)}) -> ({', '.join(['Tensor'] * results)})"


def _unpacked(arguments: Sequence[Any]) -> tuple[Operands, Settings]:
    count = len(Operands._fields)
    settings = Settings._make(tuple(value) if isinstance(value, list) else value for value in arguments[count:])
    return Operands._make(arguments[:count]), settings._replace(table=_TABLES.get(settings.table, settings.table))


@torch.library.custom_op("tunekit::attention", mutates_args=(), schema=_schema(results=2))
def attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    """On normalised operands. The LSE is empty unless it is asked for."""
    given, settings = _unpacked(arguments)
    result = serve(given, settings)
    out, lse = result if isinstance(result, tuple) else (result, given.q.new_empty(0, dtype=torch.float32))
    return _with_strides(out, _out_strides(given.q, given.v)), lse.contiguous()


@attention_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    given, settings = _unpacked(arguments)
    q, v = given.q, given.v
    lse_shape = (0,) if not settings.return_lse else (q.shape[1], q.shape[0]) if q.ndim == 3 else q.shape[:3]
    out = q.new_empty_strided((*q.shape[:-1], v.shape[-1]), _out_strides(q, v), dtype=out_dtype(given))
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
