"""What the workers of one GPU share. They check side by side, and each races alone."""

import contextlib
import threading
from collections.abc import Iterator

from tunekit.problem import Spec
from tunekit.table.gpus import memory_to_share
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.outcomes import Candidate, Finding

_MOST_WORKERS, _WORKER_BYTES = 8, 9 * 2**30


def workers_for(gpu: int, cores: int) -> int:
    """How many to start where there are many problems: cuDNN compiles for a second on each new kind of shape."""
    return max(1, min(_MOST_WORKERS, cores // 2, memory_to_share(gpu) // _WORKER_BYTES))


class Turns:
    """At something that workers use side by side, or one of them alone."""

    def __init__(self) -> None:
        self._changed, self._lock = threading.Condition(), threading.Lock()
        self._sharing = self._loners = 0  # a loner counts from when it starts to wait

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Beside other workers, once all who wait to be alone have been so."""
        with self._changed:
            self._changed.wait_for(lambda: not self._loners)
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._loners += 1
            self._changed.wait_for(lambda: not self._sharing)
        try:
            with self._lock:
                yield
        finally:
            with self._changed:
                self._loners -= 1
                self._changed.notify_all()


class SharedCard:
    def __init__(self, compilers: Compilers) -> None:
        self.compilers = compilers
        # The variants that have passed the full check, with their findings on the cases that no problem changes.
        self.passed: dict[tuple[Spec, Candidate], tuple[Finding, ...]] = {}
        self.time = Turns()  # held for a check or a race
        self.memory = Turns()  # held for a whole problem
