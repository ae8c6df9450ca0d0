"""The table, derived from the logs' finals. It runs after each problem of a search, so it avoids pandas."""

import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from tunekit.errors import TunekitError
from tunekit.paths import write_atomically
from tunekit.select.variants import best_of_each_kind
from tunekit.table import TABLE_FILE, TORCH, Choice, Entry, Table, dumps
from tunekit.table.format import DamagedTableError, read_table
from tunekit.table.gpus import model
from tunekit.tuning.store.log import read_logs
from tunekit.tuning.store.records import Contestant, Final

_RUNNERS_UP = 3
_LOCK_SECONDS = 120  # a rebuild takes well under one; the lock of a killed process is released at once


def update_table(results: Path) -> Table:
    """Rebuild a results folder's best.json. Searches that share the folder take turns, and lose nothing."""
    path = results / TABLE_FILE
    try:
        with FileLock(results / f".{TABLE_FILE}.lock", timeout=_LOCK_SECONDS):
            for partial in results.glob(f".{TABLE_FILE}.*.partial"):  # left by a process that was killed here
                partial.unlink()
            table = _newest([_stored(path, set_aside=True)], read_logs(results, trials=False).finals)
            write_atomically(path, dumps(table))
    except Timeout:
        raise TunekitError(f"another process has held the lock on {path} for {_LOCK_SECONDS} s") from None
    except OSError as error:
        raise TunekitError(f"cannot write {path}: {error.strerror}; the trials are kept in the logs") from None
    return table


def derive_table(*results: Path) -> Table:
    """The merged table of some results folders, which are only read."""
    finals = read_logs(*results, trials=False).finals
    return _newest([_stored(folder / TABLE_FILE) for folder in results], finals)


def _newest(stored: list[Table], finals: Iterable[Final]) -> Table:
    """A stored entry stands unless a final is at least as new, so one whose log is gone is kept."""
    newest: dict[object, tuple[str, Entry | Final]] = {}
    items: list[Entry | Final] = [*(entry for table in stored for entry in table), *finals]
    for item in items:
        key, at = (model(item.gpu), item.problem), item.measured if isinstance(item, Entry) else item.at
        if key not in newest or at >= newest[key][0]:
            newest[key] = (at, item)
    entries = (item if isinstance(item, Entry) else _entry(item) for _, item in newest.values())
    return Table((entry for entry in entries if entry), unknown=(row for table in stored for row in table.unknown))


def _stored(path: Path, set_aside: bool = False) -> Table:
    if not path.is_file():
        return Table()
    try:
        return read_table(path)
    except DamagedTableError as error:
        kept = f"; it is kept as {shutil.copy(path, path.with_suffix('.damaged'))}" if set_aside else ""
        warnings.warn(f"{error}. Using the logs alone{kept}", stacklevel=2)
        return Table()


def _entry(final: Final) -> Entry | None:
    if not final.ranking:
        return None
    winner, *others = final.ranking
    # The next few, and each kind's best, which serves where the others' rules, binaries or tiles do not.
    kernels, best = [each for each in others if each.family != TORCH], best_of_each_kind(final.ranking)
    kept = len(kernels) if final.all_checked else _RUNNERS_UP
    runners_up = [_choice(each) for place, each in enumerate(kernels) if place < kept or each in best]
    return Entry(
        **vars(_choice(winner)),
        gpu=final.gpu,
        arch=final.arch,
        sms=final.sms,
        problem=final.problem,
        name=final.name,
        sdpa_us=final.baseline.time_us if final.baseline else None,
        runners_up=tuple(runners_up),
        versions=final.versions,
        measured=final.at,
    )


def _choice(contestant: Contestant) -> Choice:
    assert contestant.time_us is not None
    return Choice(
        family=contestant.family,
        config=contestant.config,
        time_us=contestant.time_us,
        spread=contestant.spread or 0.0,
        error=contestant.error,
        source_hash=contestant.source_hash or None,
        compiler=contestant.compiler or None,
    )
