"""The kinds of value that a problem flag can take, and their checks. `Problem` declares the flags."""

import math
import operator
import re
from typing import Any, Literal, NamedTuple

from tunekit.errors import TunekitError, unknown

MAX_SIZE = 2**31 - 1
MAX_REQUEST_GROUPS = 4096
DIGEST_LENGTH = 16  # hexadecimal digits that name a traced function
MASK_AXES = "bhqk"  # batch, head, query, key
NO_AXES = "one"  # a mask of one value
_ALIASES = {"float16": "fp16", "half": "fp16", "f16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}
_ALIASES |= {"fp8": "e4m3", "fp8_e4m3": "e4m3", "boolean": "bool"}
# Other libraries' letters for the length (S, T, N, M), and for the heads beside an S (N).
_ALIASES |= dict.fromkeys(("bhsd", "bhtd", "bhnd", "bhmk", "bnsd", "hnd"), "bhld")
_ALIASES |= dict.fromkeys(("bshd", "bthd", "bnhd", "bmhk", "bsnd", "nhd"), "blhd")
_REQUEST_GROUP = re.compile(r"(?:(\d{1,10})x)?(\d{1,10})/(\d{1,10})")

# size      a whole number from 1              side    a whole number from 0; -1 is off
# switch    true or false                      choice  one of the flag's `choices`
# positive  a number; 0 is off                 share   a number from 0 to 1; 0 is off
# axes      some letters of `MASK_AXES`        requests  groups such as "2x1024/4096 62x1/2048"
# digest    names a traced function            count   a whole number; 0 is off
Kind = Literal["size", "count", "side", "switch", "choice", "positive", "share", "axes", "requests", "digest"]


class Requests(NamedTuple):
    """Some batch entries of equal lengths."""

    entries: int
    queries: int
    keys: int

    def __str__(self) -> str:
        return f"{self.entries}x{self.queries}/{self.keys}"


class Flag(NamedTuple):
    """A field of `Problem`: also a command-line flag, and a column of shapes files and of CSV reports."""

    kind: Kind
    help: str
    choices: tuple[str, ...] = ()

    def checked(self, name: str, value: Any) -> Any:
        """`value` in its one spelling, or None where it turns the feature off."""
        match self.kind:
            case "size":
                return _whole_number(name, value, least=1)
            case "count":
                return _whole_number(name, value, least=0) or None
            case "side":
                side = _whole_number(name, value, least=-1)
                return None if side == -1 else side
            case "switch":
                return _switch(name, value)
            case "choice":
                return _choice(name, value, self.choices)
            case "positive":
                return _number(name, value, math.inf, "a positive number") or None
            case "share":
                return _number(name, value, 1, "a number from 0 to 1") or None
            case "axes":
                return _axes(name, value)
            case "requests":
                return " ".join(map(str, parse_requests(str(value))))
            case "digest":
                return _digest(name, value)


def parse_requests(text: str) -> list[Requests]:
    """ "2x1024/4096 1/2048" is two requests of 1,024 queries over 4,096 keys, then one of one query over 2,048."""
    words = text.lower().split()
    if not 0 < len(words) <= MAX_REQUEST_GROUPS:
        raise TunekitError(f"requests must have between 1 and {MAX_REQUEST_GROUPS} groups, not {len(words)}")
    groups = []
    for word in words:
        found = _REQUEST_GROUP.fullmatch(word)
        if not found or int(found[1] or 1) == 0:
            raise TunekitError(f"requests must be groups of COUNTxQUERIES/KEYS, such as 32x1/4096, not {word!r:.40}")
        groups.append(Requests(int(found[1] or 1), int(found[2]), int(found[3])))
    return groups


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TunekitError(f"{name} must be a whole number, not {value!r:.40}")
    number = operator.index(value)
    if not least <= number <= MAX_SIZE:
        shown = number if number.bit_length() <= 64 else "a number of so many digits"
        raise TunekitError(f"{name} must be between {least} and {MAX_SIZE}, not {shown}")
    return number


def _switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TunekitError(f"{name} must be true or false, not {value!r:.40}")
    return bool(value)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    word = str(value).lower().removeprefix("torch.")
    word = _ALIASES.get(word, word)
    if word not in choices and name == "layout":  # the nearest spelling would be another order of the axes
        raise TunekitError(f"unknown layout {value!r:.40}: choose from {', '.join(choices)}")
    if word not in choices:
        raise unknown(name, value, choices)
    return word


def _number(name: str, value: Any, most: float, wanted: str) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= min(most, 1e300)):
        raise TunekitError(f"{name} must be {wanted}, not {value!r:.40}")
    return float(value)


def _digest(name: str, value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(f"[0-9a-f]{{{DIGEST_LENGTH}}}", value)):
        raise TunekitError(f"{name} must be the digest of a function, as `explain` gives it, not {value!r:.40}")
    return value


def _axes(name: str, value: Any) -> str:
    letters = str(value).lower()
    if letters == NO_AXES:
        return letters
    if not letters or not set(letters) <= set(MASK_AXES):
        raise TunekitError(f"{name} must be some of the letters {MASK_AXES}, or {NO_AXES}, not {value!r:.40}")
    return "".join(axis for axis in MASK_AXES if axis in letters)
