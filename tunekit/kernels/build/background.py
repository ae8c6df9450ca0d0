"""Filling the disk cache ahead of the calls that will read it.

The compilers run in a process of their own, so the caller may fork or exit at any moment, and its GIL stays free.
Nobody waits for that process: a call whose binary is not there yet compiles it itself.
"""

import contextlib
import fcntl
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tunekit.errors import TunekitError
from tunekit.kernels.build.cache import build, cache_path
from tunekit.kernels.build.process import Child, ChildError
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import Target
from tunekit.paths import cache_dir
from tunekit.problem import Spec

_MOST_CORES = 8
_NICENESS = 10

Order = tuple[str, Spec, Config, Target]


def cores() -> int:
    """`TUNEKIT_BUILD_CORES`, else half of this process's, up to 8. With 0 nothing is built in the background."""
    stated = os.environ.get("TUNEKIT_BUILD_CORES", "").strip()
    available = len(os.sched_getaffinity(0))
    if not stated:
        return min(available // 2, _MOST_CORES)
    if not stated.isdecimal():
        raise TunekitError(f"TUNEKIT_BUILD_CORES must be a whole number from 0, not {stated!r:.40}")
    return min(int(stated), available)


def build_in_background(variants: Iterable[Variant]) -> threading.Thread | None:
    """Start on those that are not cached, in order. None if there is nothing to do, or the cache cannot be written."""
    orders: list[Order] = [
        (variant.family.name, variant.spec, dict(variant.config), variant.target)
        for variant in variants
        if variant.family.name in BUILT_IN and not os.path.exists(cache_path(variant))
    ]
    if not (orders and cores() and sys.executable):
        return None
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
        child = Child("builder", _NICENESS)
    except OSError:
        return None
    builder = threading.Thread(target=_wait_for_builds, args=(child, orders), daemon=True)
    builder.start()
    return builder


def _wait_for_builds(child: Child, orders: Sequence[Order]) -> None:
    with contextlib.suppress(ChildError), contextlib.closing(child):
        child.call(f"{__name__}:_build_all", cores(), orders, timeout_s=None)


def _build_all(count: int, orders: Sequence[Order]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ThreadPoolExecutor(count) as threads:
        for core in range(count):
            threads.submit(_build_on_core, core, orders[core::count])


def _build_on_core(core: int, orders: Sequence[Order]) -> None:
    """The lock on a core's file bounds all builders that share the cache, such as those of a job's ranks."""
    for name, spec, config, target in orders:
        with open(cache_dir() / f".core-{core}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(Exception):  # the call that needs this binary will meet the error and report it
                build(Variant(built_in(name), spec, config, target))
