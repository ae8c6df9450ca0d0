"""Compiles in parallel processes, so that a compiler that aborts or hangs costs one variant."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from tunekit.bounded import Bounded
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.build.cache import build, cached
from tunekit.kernels.build.process import Child, ChildError
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.target import Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Spec

_REMEMBERED = 2048  # builds, the failed ones above all: the disk cache does not hold those
_NICENESS = 10  # the worker goes first: it has torch to import and a card to keep busy


class Compilers:
    """Each thread of the pool drives one process, which it starts when it first needs it."""

    def __init__(self, processes: int, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._threads = ThreadPoolExecutor(processes, "tunekit compile")
        self._builds: Bounded[str, Future[Binary]] = Bounded(_REMEMBERED)
        self._children: dict[int, Child] = {}
        self._lock, self._closed = threading.Lock(), False

    def submit(self, family: str, variant: Variant) -> Future[Binary]:
        """The future raises `BuildError` or `ChildError`. Variants with one source share one future."""
        with self._lock:
            future = self._builds.get(variant.source_hash)
            if future is None or future.cancelled():
                future = self._builds.keep(variant.source_hash, self._start(family, variant))
            return future

    def _start(self, family: str, variant: Variant) -> Future[Binary]:
        if not (binary := cached(variant)):
            return self._threads.submit(self._compile, family, variant)
        done: Future[Binary] = Future()
        done.set_result(binary)
        return done

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for child in self._children.values():
            child.kill()
        self._threads.shutdown()
        while self._children:
            self._children.popitem()[1].close()

    def _compile(self, family: str, variant: Variant) -> Binary:
        with self._lock:
            if self._closed:
                raise BuildError("the compilers were stopped")
            child = self._children.get(threading.get_ident())
            if child and not child.alive:
                child.close()
            if not (child and child.alive):
                child = self._children[threading.get_ident()] = Child("compiler", _NICENESS)
        request = (family, variant.spec, dict(variant.config), variant.target)
        try:
            binary: Binary = child.call(f"{__name__}:_build", *request, timeout_s=self._timeout_s)
        except ChildError as error:
            if child.alive:
                raise BuildError(str(error)) from None
            raise
        return binary


def _build(family: str, spec: Spec, config: Config, target: Target) -> Binary:
    return build(Variant(resolve_family(family), spec, config, target))
