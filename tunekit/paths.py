"""Where the package's data and the binary cache live, and how files are replaced."""

import contextlib
import os
import stat
import uuid
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the data folders inside the package; a checkout or an editable install holds them beside it.
_DATA = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _DATA / "templates"
SEARCH_SPACES = _DATA / "search_spaces"
BENCHMARKS = _DATA / "benchmarks"  # a wheel holds only the rows that are standard problems
SHIPPED = _DATA / "results" / "shipped"


def cache_dir() -> Path:
    """The folder of compiled binaries. It may not exist, and may be read-only."""
    if chosen := os.environ.get("TUNEKIT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tunekit"


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace `path` so that readers see the old file or the new one, never a part of either.

    A durable file is a user's, where the others are caches: it is flushed to the disk, a link to it stays a link,
    and it keeps its permissions.
    """
    if durable:
        path = Path(os.path.realpath(path))
    old = path.stat() if durable and path.exists() else None
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.touch(mode=0o600 if old else 0o666, exist_ok=False)
        with open(partial, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if old:
            _give_permissions(partial, old)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _give_permissions(path: Path, old: os.stat_result) -> None:
    with contextlib.suppress(OSError):  # only root can give a file away, and some file systems have no owners
        os.chown(path, -1, old.st_gid)
        os.chown(path, old.st_uid, -1)
    with contextlib.suppress(OSError):  # or no modes
        path.chmod(stat.S_IMODE(old.st_mode))
