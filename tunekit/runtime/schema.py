"""A call as the arguments of a PyTorch operator: the fields of `Operands`, then those of `Settings`."""

from collections.abc import Sequence
from typing import Any

from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.table import Table
from tunekit.table.files import TableSource

_TYPES: dict[object, str] = {
    int: "SymInt",
    float: "float",
    float | None: "float?",
    int | None: "int?",
    bool: "bool",
    bool | None: "bool?",
    str: "str",
    str | None: "str?",
    tuple[int, int] | None: "SymInt[]?",
    tuple[float, ...]: "Scalar[]",
}
_TYPES_BY_NAME = {"scale": "float?", "table": "str?"}


def schema(results: int) -> str:
    tensors = [f"Tensor{'?' if name in Operands._field_defaults else ''} {name}" for name in Operands._fields]
    settings = [f"{_TYPES_BY_NAME.get(name) or _TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items()]
    return f"({', '.join(tensors + settings)}) -> ({', '.join(['Tensor'] * results)})"


def flattened(operands: Operands, settings: Settings) -> tuple[Any, ...]:
    return *operands, *settings._replace(table=table_name(settings.table))


def unflattened(arguments: Sequence[Any]) -> tuple[Operands, Settings]:
    count = len(Operands._fields)
    settings = Settings._make([tuple(value) if isinstance(value, list) else value for value in arguments[count:]])
    if settings.table is not None:
        settings = settings._replace(table=table_named(settings.table))
    return Operands._make(arguments[:count]), settings


def table_name(table: TableSource | None) -> str | None:
    """An operator cannot be given an object."""
    return None if table is None else table.handle if isinstance(table, Table) else str(table)


def table_named(name: str | None) -> Table | str | None:
    return Table.by_handle.get(name or "", name)
