"""What the fields of tables, bundles and logs may hold. They share the limits, so any final makes a readable entry."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.table.migration import migrated
from tunekit.table.stored import problem_from_json

Check = Callable[[Any], bool]


def _of_type(*types: type) -> Check:
    return lambda value: type(value) in types


def _between(least: float, most: float, *types: type) -> Check:
    return lambda value: type(value) in types and least <= value <= most


def _is_knob(value: Any) -> bool:
    return type(value) is str or (type(value) in (int, bool) and -(2**63) <= value < 2**63)


_CHECKS: dict[str, Check] = {
    **dict.fromkeys(("gpu", "arch", "family"), lambda value: type(value) is str and value != ""),
    **dict.fromkeys(("name", "at", "measured", "source_hash", "compiler", "status", "reason"), _of_type(str)),
    **dict.fromkeys(("problem", "config", "labels", "versions", "telemetry"), _of_type(dict)),
    **dict.fromkeys(("runners_up", "contestants"), _of_type(list)),
    **dict.fromkeys(("registers", "shared_bytes"), _between(0, 2**31, int)),
    **dict.fromkeys(("time_us", "sdpa_us"), _between(1e-6, 1e12, int, float)),
    "sms": _between(1, 65535, int),
    "spread": _between(0, 1e12, int, float),
    "error": _between(0, 1e300, int, float),
    **dict.fromkeys(("tied", "all_checked"), _of_type(bool)),
    "roles": lambda value: type(value) is list and all(type(role) is str for role in value),
}
_ITEM_CHECKS: dict[str, Check] = {"config": _is_knob, "labels": _of_type(str), "versions": _of_type(str, type(None))}


def read_fields(kind: type, row: object, problem: Problem | None = None) -> dict[str, Any]:
    """The arguments of `kind`, from a JSON object. `problem` is that of a row which names none itself.

    Other fields are ignored, so a later release can add some without a new version.
    """
    if not isinstance(row, dict):
        raise TunekitError(f"expected an object, not {row!r:.40}")
    values = {}
    for name, is_required in _stored_fields(kind):
        if (value := row.get(name)) is not None:
            values[name] = _checked(name, value)
        elif is_required:
            raise TunekitError(f'the field "{name}" is missing')
    if problem is None:
        problem = values["problem"] = problem_from_json(values["problem"])
    if "config" in values:
        values["family"], values["config"] = migrated(values["family"], values["config"], problem.spec)
    return values


@cache
def _stored_fields(kind: type) -> list[tuple[str, bool]]:
    parameters = inspect.signature(kind).parameters.values()
    return [(each.name, each.default is each.empty) for each in parameters if each.name in _CHECKS]


def _checked(name: str, value: Any) -> Any:
    if not _CHECKS[name](value):
        raise TunekitError(f'the field "{name}" cannot be {value!r:.40}')
    if is_allowed := _ITEM_CHECKS.get(name):
        for key, item in value.items():
            if not is_allowed(item):
                raise TunekitError(f'{key!r:.40} in "{name}" cannot be {item!r:.40}')
    return tuple(value) if type(value) is list else value
