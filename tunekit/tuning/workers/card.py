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


class SharedCard:
    def __init__(self, compilers: Compilers) -> None:
        self.compilers = compilers
        # The variants that have passed the full check, with their findings on the cases that no problem changes.
        self.passed: dict[tuple[Spec, Candidate], tuple[Finding, ...]] = {}
        self._changed, self._race = threading.Condition(), threading.Lock()
        self._sharing = self._racers = 0  # a racer counts from when it starts to wait

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Beside other workers, once all who wait to race have done so."""
        with self._changed:
            self._changed.wait_for(lambda: not self._racers)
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
            self._racers += 1
            self._changed.wait_for(lambda: not self._sharing)
        try:
            with self._race:
                yield
        finally:
            with self._changed:
                self._racers -= 1
                self._changed.notify_all()
