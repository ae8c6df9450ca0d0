"""Internal: a Dask cluster as a pool, with a runner for each worker. Records stream back through the scheduler."""

import contextlib
import logging
import pickle
import re
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tunekit.errors import TunekitError
from tunekit.kernels.target import Target
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.tuner import Assignment, Event, Tuner
from tunekit.tuning.workers.pool import Runner, WorkerLostError
from tunekit.tuning.workers.worker import Worker
from tunekit.version import __version__

try:
    import distributed
except ImportError:
    raise TunekitError('--scheduler needs Dask: in a checkout of tunekit, run pip install ".[dask]"') from None

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.1


class DaskPool:
    can_grow = True

    def __init__(self, address: str, settings: SearchSettings) -> None:
        self._settings = settings
        self._seen: set[str] = set()
        self._used: list[str] = []
        if not re.fullmatch(r"\S+:\d{1,5}", address):  # given none, Dask would start a cluster of its own
            raise TunekitError(f"a scheduler's address is like tcp://HOST:8786, not {address!r}")
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise TunekitError(f"cannot reach a Dask scheduler at {address}: {error}") from None

    def new_runners(self) -> Sequence[Runner]:
        runners, refusals = [], []
        for address in sorted(_workers(self._client) - self._seen):
            self._seen.add(address)
            try:
                runners.append(DaskRunner(self._client, address, self._settings))
                self._used.append(address)
            except TunekitError as error:
                refusals.append(f"the worker {address} is refused: {error}")
            except OSError:
                continue  # it left as it came
        if refusals and not self._used:
            raise TunekitError(refusals[0])
        for refusal in refusals:
            warnings.warn(refusal, stacklevel=2)
        return runners

    def close(self) -> None:
        with contextlib.suppress(OSError, TunekitError):
            if left := list(_workers(self._client).intersection(self._used)):
                self._client.run(_release, workers=left, on_error="ignore")
        # A client that is still trying to reach a lost scheduler logs a traceback as it closes.
        logger = logging.getLogger("distributed.client")
        disabled, logger.disabled = logger.disabled, True
        try:
            self._client.close()
        finally:
            logger.disabled = disabled


class DaskRunner:
    def __init__(self, client: Any, address: str, settings: SearchSettings) -> None:
        def version() -> str | None:  # nested, so that it travels whole and runs whatever is installed there
            try:
                from tunekit.version import __version__ as installed
            except ImportError:
                return None
            return installed

        self._client, self._address, self._settings = client, address, settings
        if (theirs := self._ask(version)) != __version__:
            raise TunekitError(f"it has {f'tunekit {theirs}' if theirs else 'no tunekit'}, and this is {__version__}")
        self.target: Target = self._ask(_target)

    def prepare(self, assignment: Assignment) -> None:
        pass

    def tune(self, assignment: Assignment, emit: Callable[[Event], None], stopped: Callable[[], bool]) -> None:
        client, name = self._client, f"tunekit-{uuid.uuid4().hex}"
        events, stop = distributed.Queue(name, client), distributed.Event(name, client)
        # As bytes, or Dask would take the assignment apart in search of futures.
        work = pickle.dumps((assignment, self._settings))
        future = client.submit(_tune, work, name, key=name, workers=[self._address], allow_other_workers=False)
        try:
            while True:
                done, lost = future.done(), self._address not in _workers(client)
                for message in events.get(batch=True):
                    event = pickle.loads(message)
                    warnings.warn(event, stacklevel=2) if isinstance(event, Warning) else emit(event)
                if done and future.status == "finished":
                    break
                if lost or future.status == "cancelled":
                    raise WorkerLostError(f"the worker {self._address} was lost")
                if done:
                    raise TunekitError(f"on the worker {self._address}: {future.exception()!r}")
                if stopped():
                    stop.set()
                time.sleep(_POLL_SECONDS)
            if refusal := future.result():
                raise refusal
        finally:
            with contextlib.suppress(OSError):
                stop.clear() if future.done() else stop.set()
                future.cancel()
                events.close()

    def _ask(self, function: Callable[[], object]) -> Any:
        return self._client.run(function, workers=[self._address])[self._address]


def _workers(client: Any) -> set[str]:
    with contextlib.suppress(OSError):
        if client.status == "running":
            return set(client.nthreads())
    raise TunekitError("the Dask scheduler has gone; the trials so far are kept")


# The rest runs in the cluster's workers. Each keeps one `Worker` from problem to problem.
_worker: Worker | None = None
_busy = threading.Lock()


def _target() -> Target:
    return _own_worker().target


def _own_worker() -> Worker:
    global _worker
    _worker = _worker or Worker()
    return _worker


def _release() -> None:
    global _worker
    if _worker and _busy.acquire(blocking=False):
        _worker.close()
        _worker = None
        _busy.release()


def _tune(work: bytes, name: str) -> TunekitError | None:
    assignment, settings = pickle.loads(work)
    client = distributed.get_client()
    events, stop = distributed.Queue(name, client), distributed.Event(name, client)
    try:
        with _busy, warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: events.put(pickle.dumps(UserWarning(str(message))))
            Tuner(assignment, settings, _own_worker()).run(
                assignment, lambda event: events.put(pickle.dumps(event)), stop.is_set
            )
    except TunekitError as error:
        return error
    finally:
        events.close()
    return None
