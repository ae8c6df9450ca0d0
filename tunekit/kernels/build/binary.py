"""Internal: a compiled variant, and its form on disk."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_MAGIC = b"tunekit binary 1\n"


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
        header, blobs = json.loads(line), []
        for size in header.pop("sizes"):
            blobs.append(rest[:size])
            rest = rest[size:]
        return cls(**header | {"cubins": {name: blobs[index] for name, index in header["cubins"].items()}})
