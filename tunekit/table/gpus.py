"""GPU models by name, and the one in this machine, with the standard library alone."""

import ctypes
import os
import re
from functools import cache, lru_cache
from typing import NamedTuple

from tunekit.errors import TunekitError

INTERPRETER = "cpu-interpreter"
_ARCHITECTURES = {
    "sm_121": r"gb10",
    "sm_120": r"rtx 50[5-9]0|rtx pro .*blackwell",
    "sm_110": r"thor",
    "sm_103": r"g?b300",
    "sm_100": r"g?b[12]00",
    "sm_90": r"h100|h800|g?h200|h20",
    "sm_89": r"l4|l20|l40s?|rtx 40[5-9]0|ada",
    "sm_87": r"orin",
    "sm_86": r"a2|a10g?|a16|a40|rtx 30[5-9]0|rtx a\d+",
    "sm_80": r"a100|a800|a30",
}
HOPPER = "sm_90"
_POSES = ("sm_80", "sm_86")
_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR, _SHARED_PER_SM = 16, 38, 75, 76, 81  # CUdevice_attribute


class Card(NamedTuple):
    gpu: str
    arch: str | None = None
    sms: int | None = None


@lru_cache(maxsize=256)
def model(gpu: str) -> str:
    """One spelling for each model. Only case, spacing and the maker's name are dropped: an H20 is no H200."""
    return " ".join(gpu.lower().split()).removeprefix("nvidia ")


def architecture(gpu: str) -> str | None:
    """That of a well-known model."""
    if posed := re.search(r"posed as (sm_\d+)$", model(gpu)):
        return posed[1]
    return next((arch for arch, names in _ARCHITECTURES.items() if re.search(rf"\b({names})\b", model(gpu))), None)


def posed_arch() -> str | None:
    """`TUNEKIT_POSE`: the architecture that a Hopper card stands in for, in tests and benchmarks."""
    arch = os.environ.get("TUNEKIT_POSE", "").strip()
    if arch and arch not in _POSES:
        raise TunekitError(f"TUNEKIT_POSE must be {' or '.join(_POSES)}, not {arch!r:.40}")
    return arch or None


def as_posed(card: Card) -> Card:
    """A posed card has a name of its own, so its timings are never taken for those of either real one."""
    if (arch := posed_arch()) is None:
        return card
    if card.arch != HOPPER:
        raise TunekitError(f"TUNEKIT_POSE needs a Hopper card, and {card.gpu} is an {card.arch}")
    return Card(f"{card.gpu} posed as {arch}", arch, card.sms)


@cache
def local_card() -> Card:
    """The first GPU that CUDA shows to this process; the interpreter where there is none."""
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    try:
        cuda = _driver()
    except OSError:
        return Card(INTERPRETER)
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0) or cuda.cuDeviceGetName(name, len(name), device):
        return Card(INTERPRETER)
    return as_posed(Card(name.value.decode(), f"sm_{_attribute(_MAJOR)}{_attribute(_MINOR)}", _attribute(_SM_COUNT)))


def local_limits() -> tuple[int, int, int]:
    """Of `local_card`, which must be a GPU: an SM's bytes of shared memory, the SMs, and the bytes of L2."""
    return _attribute(_SHARED_PER_SM), _attribute(_SM_COUNT), _attribute(_L2_BYTES)


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _attribute(number: int) -> int:
    cuda, device, value = _driver(), ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(device), 0)
    cuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
    return value.value
