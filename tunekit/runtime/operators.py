"""Both passes as opaque operators of PyTorch, which dispatch when they run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.autograd import Gradients, gradients, save
from tunekit.runtime.dispatch import serve, serve_backward
from tunekit.runtime.inputs.layout import with_strides
from tunekit.runtime.inputs.operands import Operands, out_dtype, strides_like
from tunekit.runtime.inputs.settings import Settings, TableSource
from tunekit.table import Table

_SCHEMA_TYPES: dict[object, str] = {
    float: "float",
    float | None: "float?",
    Any: "float?",  # the scale
    bool: "bool",
    bool | None: "bool?",
    str: "str",
    tuple[int, int] | None: "SymInt[]?",
    tuple[float, ...]: "Scalar[]",
    str | None: "str?",
    TableSource | None: "str?",  # a table goes by its name
}
_TABLES: dict[str, Table] = {}  # those that graphs name


def name_of(table: Table) -> str:
    """An operator cannot be given an object, so the table is kept under this name."""
    name = f"<table {id(table)}>"
    _TABLES[name] = table
    return name


def table_named(name: str | None) -> Table | str | None:
    return _TABLES.get(name or "", name)


def _schema(results: int) -> str:
    """The fields of `Operands`, then those of `Settings`."""
    tensors = [f"Tensor{'?' if name in Operands._field_defaults else ''} {name}" for name in Operands._fields]
    settings = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items()]
    return f"({', '.join(tensors + settings)}) -> ({', '.join(['Tensor'] * results)})"


def _unpacked(arguments: Sequence[Any]) -> tuple[Operands, Settings]:
    count = len(Operands._fields)
    settings = Settings._make(tuple(value) if isinstance(value, list) else value for value in arguments[count:])
    return Operands._make(arguments[:count]), settings._replace(table=table_named(settings.table))


@torch.library.custom_op("tunekit::attention", mutates_args=(), schema=_schema(results=2))
def attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    """On normalised operands. The LSE is empty unless it is asked for, as it must be where gradients are."""
    given, settings = _unpacked(arguments)
    with torch.no_grad():
        result = serve(given, settings)
    out, lse = result if isinstance(result, tuple) else (result, given.q.new_empty(0, dtype=torch.float32))
    return with_strides(out, strides_like(given.q, given.v.shape[-1])), lse.contiguous()


@attention_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    given, settings = _unpacked(arguments)
    q, v_dim = given.q, given.v.shape[-1]
    lse_shape = (0,) if not settings.return_lse else (q.shape[1], q.shape[0]) if q.ndim == 3 else q.shape[:3]
    out = q.new_empty_strided((*q.shape[:-1], v_dim), strides_like(q, v_dim), dtype=out_dtype(given))
    return out, q.new_empty(lse_shape, dtype=torch.float32)


@torch.library.custom_op("tunekit::attention_backward", mutates_args=(), schema=_schema(results=3))
def backward_op(*arguments: Any) -> Gradients:
    given, settings = _unpacked(arguments)
    with torch.no_grad():
        found = serve_backward(given, settings)
    dq, dk, dv = (with_strides(d, strides_like(x, x.shape[-1])) for d, x in zip(found, given[:3], strict=True))
    return dq, dk, dv


@backward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
    dq, dk, dv = (x.new_empty_strided(x.shape, strides_like(x, x.shape[-1])) for x in (q, k, v))
    return dq, dk, dv


def backward_by_operator(operands: Operands, settings: Settings) -> Gradients:
    table = settings.table
    name = None if table is None else name_of(table) if isinstance(table, Table) else str(table)
    return backward_op(*operands, *settings._replace(table=name))  # type: ignore[no-any-return]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    operands, ctx.settings = _unpacked(inputs)
    save(ctx, operands, *output)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    found = gradients(ctx, d_out, d_lse, backward_by_operator, ctx.settings)
    return tuple(found.get(name) for name in (*Operands._fields, *Settings._fields))


def _refuse_second_derivative(ctx: Any, *_: Tensor) -> None:
    raise RuntimeError("the derivative for tunekit::attention_backward is not implemented, as for SDPA's fused kernels")


attention_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_autograd(_refuse_second_derivative)
