"""A table as JSON, one entry a line. docs/formats.md gives the schema."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunekit.errors import TunekitError
from tunekit.table.entry import Choice, Entry, order
from tunekit.table.fields import read_fields
from tunekit.table.lookup import Table
from tunekit.table.stored import NEWEST_VERSION, UnknownFeatureError, problem_to_json, warn_of_skipped
from tunekit.user_files import read_limited

FORMAT = "tunekit-table"
MAX_BYTES = 256 * 2**20  # some 50,000 entries with their runners-up

# The fields that are written, in their order.
_CHOICE = ("family", "config", "time_us", "spread", "error", "source_hash", "compiler")
_ENTRY = ("gpu", "problem", "name", *_CHOICE, "sdpa_us", "arch", "sms", "versions", "measured", "runners_up")


class DamagedTableError(TunekitError):
    """A table file that is not whole JSON."""


def dumps(entries: Iterable[Entry]) -> bytes:
    """Sorted, so that the same entries give the same bytes and a changed entry is one changed line.

    A `Table` is written with the entries that were skipped as unknown.
    """
    unknown = entries.unknown if isinstance(entries, Table) else ()
    lines = [_line(entry_to_json(entry)) for entry in sorted(entries, key=order)] + sorted(unknown)
    body = ",\n".join(lines) + "\n" if lines else ""
    data = f'{{"format":"{FORMAT}","version":{NEWEST_VERSION},"entries":[\n{body}]}}\n'.encode()
    if len(data) > MAX_BYTES:
        raise TunekitError(f"a table of {len(lines)} entries would be larger than {MAX_BYTES >> 20} MB: split it")
    return data


def read_table(path: Path, name: str | None = None) -> Table:
    """One table file. `name` stands for its path in errors, and as each entry's `source`."""
    source = name or str(path)
    rows = read_document(read_limited(path, MAX_BYTES, "table"), FORMAT, source).get("entries")
    if not isinstance(rows, list):
        raise TunekitError(f'{source}: the field "entries" is missing or not a list')
    entries, unknown, features = [], [], set()
    for number, row in enumerate(rows, 1):
        try:
            entries.append(_entry_from_json(row, source))
        except UnknownFeatureError as error:
            unknown.append(_line(row))
            features.add(error.feature)
        except TunekitError as error:
            raise TunekitError(f"{source}, entry {number}: {error}") from None
    warn_of_skipped(f"{source}: skipping {len(unknown)} {'entry' if len(unknown) == 1 else 'entries'}", features)
    return Table(entries, sources=[path.absolute()], unknown=unknown)


def read_document(data: bytes, kind: str, source: object) -> dict[str, Any]:
    """The top-level object of a file of this `kind`, in a version that can be read."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedTableError(f"{source} is truncated or not JSON: {error}") from None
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


def _entry_from_json(row: object, source: str) -> Entry:
    values = read_fields(Entry, row)
    runners_up = (read_fields(Choice, each, values["problem"]) for each in values.pop("runners_up", ()))
    return Entry(**values, runners_up=tuple(Choice(**fields) for fields in runners_up), source=source)


def _line(row: object) -> str:
    return json.dumps(row, separators=(",", ":"))


def _to_json(choice: Choice, schema: Iterable[str]) -> dict[str, Any]:
    values = {name: value for name in schema if (value := getattr(choice, name)) not in (None, "")}
    rounded = {name: float(f"{value:.6g}") for name, value in values.items() if isinstance(value, float)}
    return values | rounded | {"config": dict(choice.config)}
