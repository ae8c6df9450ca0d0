"""Where the package's data and the binary cache live, and how files are replaced."""

import os
import uuid
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the data folders inside the package; a checkout or an editable install holds them beside it.
_DATA = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

TEMPLATES = _DATA / "templates"
SEARCH_SPACES = _DATA / "search_spaces"
SHIPPED = _DATA / "results" / "shipped"


def cache_dir() -> Path:
    """The folder of compiled binaries. It may not exist, and may be read-only."""
    if chosen := os.environ.get("TUNEKIT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tunekit"


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace `path` so that readers see the old file or the new one, never a part of either."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
