"""A compiled variant, and its form on disk."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunekit.terminal import printable

_MAGIC = b"tunekit binary 1\n"
MAX_BYTES = 64 * 2**20  # of a file. The largest so far has under one


class BuildError(RuntimeError):
    """A variant did not compile, or its binary cannot be launched. The first line names the cause."""


class RejectedError(BuildError):
    """The compiler found that a config does not fit the card: too few registers or too little shared memory."""


@dataclass(frozen=True)
class Binary:
    """The cubins of one variant."""

    cubins: Mapping[str, bytes]  # by kernel name; kernels compiled together share one cubin
    compiler: str  # "nvrtc 13.0.88"
    registers: int = 0  # of the main kernel, for each thread
    shared_bytes: int = 0
    spill_bytes: int = 0
    flaw: str | None = None  # why a search should not spend a measurement on it. It still computes the right result
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON that the family needs to plan a launch
    source_hash: str = ""  # of its variant

    def to_bytes(self) -> bytes:
        blobs = list(dict.fromkeys(self.cubins.values()))
        header = vars(self) | {
            "cubins": {name: blobs.index(cubin) for name, cubin in self.cubins.items()},
            "sizes": [len(blob) for blob in blobs],
        }
        body = json.dumps(header).encode() + b"\n" + b"".join(blobs)
        return _MAGIC + hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        """Raises ValueError if `data` is not whole: a damaged cubin must never reach the driver."""
        digest, body = data[len(_MAGIC) : len(_MAGIC) + 32], data[len(_MAGIC) + 32 :]
        if not data.startswith(_MAGIC) or hashlib.sha256(body).digest() != digest:
            raise ValueError("its checksum does not match")
        line, _, rest = body.partition(b"\n")
        try:
            header, blobs = json.loads(line), []
            for size in header.pop("sizes"):
                blobs.append(rest[:size])
                rest = rest[size:]
            return cls(**header | {"cubins": {name: blobs[index] for name, index in header["cubins"].items()}})
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError("its header is not a binary's") from error


def read_binary(path: Path, source_hash: str) -> Binary | None:
    """None if there is no such file. A damaged one, or another variant's, also draws a warning."""
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
        binary = Binary.from_bytes(path.read_bytes())
        if binary.source_hash != source_hash:
            raise ValueError("it was built for another variant than its name says")
    except OSError:
        return None
    except ValueError as error:
        warnings.warn(printable(f"ignoring the damaged binary {path}: {error}"), stacklevel=3)
        return None
    return binary
