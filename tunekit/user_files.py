"""Reading and writing the files that users name, with errors that name the file and the cause."""

from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.paths import write_atomically

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]  # Excel saves CSV as cp1252, and any bytes are latin_1


def read_limited(path: Path, limit: int, kind: str) -> bytes:
    """A device or a pipe has no size to check first, and may never end."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise TunekitError(f"cannot read the {kind} {path}: {error.strerror}") from None
    if len(data) > limit:
        size = f"{limit >> 20} MB" if limit >> 20 else f"{limit >> 10} KB"
        raise TunekitError(f"{path} is larger than a {kind} can be ({size})")
    return data


def decode(data: bytes) -> str:
    """In the first encoding that fits. No chunk is sampled, as statistics take short UTF-8 for cp1252."""
    from charset_normalizer import from_bytes

    return str(from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best())


def write_output(path: Path, data: bytes) -> None:
    """Write it whole or not at all."""
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
    except FileExistsError as error:
        raise TunekitError(f"cannot write {path}: {error.filename} is not a folder") from None
    except OSError as error:
        raise TunekitError(f"cannot write {path}: {error.strerror}") from None
