"""A table as JSON, one entry a line. docs/formats.md gives the schema."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

from tunekit.errors import TunekitError
from tunekit.table.entry import Choice, Entry, order
from tunekit.table.lookup import Table
from tunekit.table.migration import migrated
from tunekit.table.stored import NEWEST_VERSION, UnknownFeatureError, problem_from_json, problem_to_json

FORMAT = "tunekit-table"
MAX_BYTES = 256 * 2**20  # some 50,000 entries with their runners-up

_NUMBER = (int, float)
_CHOICE: dict[str, tuple[type, ...]] = {
    "family": (str,),
    "config": (dict,),
    "time_us": _NUMBER,
    "spread": _NUMBER,
    "error": _NUMBER,
    "source_hash": (str,),
    "compiler": (str,),
}
_ENTRY: dict[str, tuple[type, ...]] = {
    "gpu": (str,),
    "problem": (dict,),
    "name": (str,),
    **_CHOICE,
    "sdpa_us": _NUMBER,
    "arch": (str,),
    "sms": (int,),
    "versions": (dict,),
    "measured": (str,),
    "runners_up": (list,),
}
_REQUIRED = {"gpu", "problem", "family", "config", "time_us", "arch", "sms"}
_RANGES = {
    "time_us": (1e-6, 1e12),
    "sdpa_us": (1e-6, 1e12),
    "spread": (0, 1e12),
    "error": (0, 1e300),
    "sms": (1, 65535),
}
_KNOB_TYPES = {int, bool, str}


class DamagedTableError(TunekitError):
    """A table file that is not whole JSON."""


def dumps(entries: Iterable[Entry]) -> bytes:
    """Sorted, so that the same entries give the same bytes and a changed entry is one changed line.

    `loads` can read whatever this returns. A `Table` is written with the entries that were skipped as unknown.
    """
    readable = _readable_rows(entries)
    unknown = entries.unknown if isinstance(entries, Table) else ()
    lines = [*(_line(row) for row in readable), *sorted(unknown)]
    body = ",\n".join(lines) + "\n" if lines else ""
    data = f'{{"format":"{FORMAT}","version":{NEWEST_VERSION},"entries":[\n{body}]}}\n'.encode()
    if len(data) > MAX_BYTES:
        raise TunekitError(f"a table of {len(lines)} entries would be larger than {MAX_BYTES >> 20} MB: split it")
    return data


def loads(data: bytes, source: object) -> Table:
    """`source` names the file in errors, and is each entry's `source`."""
    entries, unknown, features = [], [], set()
    for number, row in enumerate(_rows(data, source), 1):
        try:
            entries.append(entry_from_json(row, str(source)))
        except UnknownFeatureError as error:
            unknown.append(_line(row))
            features.add(error.feature)
        except TunekitError as error:
            raise TunekitError(f"{source}, entry {number}: {error}") from None
    if unknown:
        names = ", ".join(sorted(features)[:5])
        count = f"{len(unknown)} {'entry' if len(unknown) == 1 else 'entries'}"
        warnings.warn(f"{source}: skipping {count} with features that this tunekit lacks ({names})", stacklevel=2)
    return Table(entries, unknown=unknown)


def check_header(document: object, kind: str, source: object) -> dict[str, Any]:
    """The top-level object of a file of this `kind`, in a version that can be read."""
    if not isinstance(document, dict) or document.get("format") != kind:
        raise TunekitError(f'{source} is not a {kind.replace("-", " ")}: its "format" is not "{kind}"')
    version = document.get("version")
    if type(version) is not int or not 1 <= version < 2**31:
        raise TunekitError(f'{source}: the field "version" is missing or not a version number')
    if version > NEWEST_VERSION:
        raise TunekitError(
            f"{source} has format version {version}, newer than this tunekit reads ({NEWEST_VERSION}): upgrade"
        )
    return document


def entry_to_json(entry: Entry) -> dict[str, Any]:
    return _to_json(entry, _ENTRY) | {
        "problem": problem_to_json(entry.problem),
        "versions": dict(entry.versions),
        "runners_up": [_to_json(choice, _CHOICE) for choice in entry.runners_up],
    }


def entry_from_json(row: object, source: str = "") -> Entry:
    values = _from_json(row, _ENTRY)
    values["problem"] = problem_from_json(values["problem"])
    runners_up = [_from_json(choice, _CHOICE) for choice in values.get("runners_up", ())]
    for choice in (values, *runners_up):
        choice["family"], choice["config"] = migrated(choice["family"], choice["config"], values["problem"].spec)
    values["runners_up"] = tuple(Choice(**choice) for choice in runners_up)
    if not all(isinstance(version, str | None) for version in values.get("versions", {}).values()):
        raise TunekitError('a value in "versions" is not text')
    return Entry(**values, source=source)


def _rows(data: bytes, source: object) -> list[object]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedTableError(f"{source} is truncated or not JSON: {error}") from None
    rows = check_header(document, FORMAT, source).get("entries")
    if not isinstance(rows, list):
        raise TunekitError(f'{source}: the field "entries" is missing or not a list')
    return rows


def _readable_rows(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    rows = []
    for entry in sorted(entries, key=order):
        row = entry_to_json(entry)
        try:
            entry_from_json(row)
        except TunekitError as error:
            warnings.warn(f"leaving the entry for {entry.problem} out of the table: {error}", stacklevel=3)
        else:
            rows.append(row)
    return rows


def _line(row: object) -> str:
    return json.dumps(row, separators=(",", ":"))


def _to_json(choice: Choice, schema: Iterable[str]) -> dict[str, Any]:
    values = {name: value for name in schema if (value := getattr(choice, name)) not in (None, "")}
    rounded = {name: float(f"{value:.6g}") for name, value in values.items() if isinstance(value, float)}
    return values | rounded | {"config": dict(choice.config)}


def _from_json(row: object, schema: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    """Fields that the schema lacks are ignored, so a later release can add some without a new version."""
    if not isinstance(row, dict):
        raise TunekitError(f"expected an object, not {row!r:.40}")
    values = {}
    for name, types in schema.items():
        if (value := row.get(name)) is None:
            if name in _REQUIRED:
                raise TunekitError(f'the field "{name}" is missing')
        elif type(value) not in types or (name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]):
            raise TunekitError(f'the field "{name}" cannot be {value!r:.40}')
        else:
            values[name] = value
    if not _KNOB_TYPES.issuperset(map(type, values["config"].values())):
        raise TunekitError('a knob in "config" is not a whole number, a boolean or a word')
    return values
