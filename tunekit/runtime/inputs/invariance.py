"""Whether a call must be batch-invariant, and its error where it cannot be. torch.compile traces this module."""

import os
from functools import partial

from tunekit.errors import TunekitError

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

# The variable as it stands. Routes are kept under it, so every call reads it, and `os.environ.get` is ten times slower.
raw_variable = partial(vars(os.environ)["_data"].get, b"TUNEKIT_BATCH_INVARIANT")


class NotInvariantError(TunekitError):
    """No kernel can keep the promise, and PyTorch makes none."""


def is_invariant(asked: bool | None = None) -> bool:
    """None follows the environment."""
    if asked is not None:
        return asked
    word = os.environ.get("TUNEKIT_BATCH_INVARIANT", "").strip().lower()
    if word not in _ON and word not in _OFF:
        raise NotInvariantError(f"TUNEKIT_BATCH_INVARIANT must be 1 or 0, not {word!r}")
    return word in _ON


def refuse_if_invariant(reason: str, asked: bool | None = None) -> None:
    """For a call that is about to go to PyTorch for this reason."""
    if is_invariant(asked):
        raise NotInvariantError(f"no kernel can make this call batch-invariant: {reason}")
