"""Filling the disk cache ahead of the calls that will read it.

The compilers run in a process of their own, so the caller may fork or exit at any moment, and its GIL stays free.
Nobody waits for that process: a call whose binary is not there yet compiles it itself.
"""

import contextlib
import fcntl
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence

from tunekit.errors import TunekitError
from tunekit.kernels.build.cache import build, cache_path
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import Target
from tunekit.paths import cache_dir
from tunekit.problem import Spec

_MOST_CORES = 8
_NICENESS = 10
_POLL_SECONDS = 0.1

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


def build_in_background(variants: Iterable[Variant]) -> "subprocess.Popen[bytes] | None":
    """Start on those that are not cached, in order. None if there is nothing to do, or the cache cannot be written."""
    orders: list[Order] = [
        (variant.family.name, variant.spec, dict(variant.config), variant.target)
        for variant in variants
        if variant.family.name in BUILT_IN and not os.path.exists(cache_path(variant))
    ]
    if not orders or not sys.executable:
        return None
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_dir()) as file:
            pickle.dump((os.getpid(), cores(), orders), file)
            file.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": ""},
            )
    except OSError:
        return None
    threading.Thread(target=process.wait, daemon=True).start()
    return process


def _build_on_core(core: int, orders: Sequence[Order]) -> None:
    """The lock on a core's file bounds all builders that share the cache, such as those of a job's ranks."""
    for name, spec, config, target in orders:
        with open(cache_dir() / f".core-{core}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(Exception):  # the call that needs this binary will meet the error and report it
                build(Variant(built_in(name), spec, config, target))


def _main() -> None:
    parent, count, orders = pickle.load(sys.stdin.buffer)
    os.nice(_NICENESS)
    threads = [threading.Thread(target=_build_on_core, args=(core, orders[core::count])) for core in range(count)]
    for thread in threads:
        thread.start()
    while os.getppid() == parent and any(thread.is_alive() for thread in threads):
        time.sleep(_POLL_SECONDS)
    os._exit(0)  # a compiler cannot be interrupted


if __name__ == "__main__":
    _main()
