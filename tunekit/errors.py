"""The errors that users see."""

import difflib
from collections.abc import Iterable


class TunekitError(ValueError, RuntimeError):
    """Bad input. The message is one line that names the cause; commands print it and exit with 2.

    It is a RuntimeError too, since that is what code written for PyTorch's SDPA catches.
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> TunekitError:
    """The error for a name that is not one of `known`, with a suggestion where one is close."""
    choices = list(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return TunekitError(f"unknown {kind} {name!r:.80}: {hint}")
