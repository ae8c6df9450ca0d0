"""GPU models by name, and those in this machine, with the standard library alone."""

import ctypes
import os
import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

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
SM_COUNT, _COMPUTE_MODE, L2_BYTES, _MAJOR, _MINOR, SHARED_PER_SM = 16, 20, 38, 75, 76, 81  # CUdevice_attribute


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
    return as_posed(card_at(0)) if device_count() else Card(INTERPRETER)


def device_count() -> int:
    """0 where there is no driver."""
    try:
        return int(_read("cuDeviceGetCount", ctypes.c_int()))
    except OSError:
        return 0


def card_at(index: int) -> Card:
    name = _read("cuDeviceGetName", ctypes.create_string_buffer(256), 256, index)
    return Card(name.decode(), f"sm_{attribute(index, _MAJOR)}{attribute(index, _MINOR)}", attribute(index, SM_COUNT))


def attribute(index: int, number: int) -> int:
    return int(_read("cuDeviceGetAttribute", ctypes.c_int(), number, index))


def memory_to_share(index: int) -> int:
    """The GPU's bytes, or 0 if its compute mode lets only one process use it."""
    return 0 if attribute(index, _COMPUTE_MODE) else _read("cuDeviceTotalMem_v2", ctypes.c_size_t(), index)


def driver_version() -> str:
    """The newest CUDA version that the driver supports, such as "13.0"."""
    number = _read("cuDriverGetVersion", ctypes.c_int())
    return f"{number // 1000}.{number % 1000 // 10}"


def _read(function: str, result: Any, *arguments: int) -> Any:
    """What a function of the driver leaves in its first argument. A device's handle is its number."""
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuInit(0) or driver[function](ctypes.byref(result), *arguments):
        raise OSError(f"the CUDA driver's {function} failed with error {status}")
    return result.value
