"""A child process that runs functions for its parent, and that never outlives it."""

import contextlib
import ctypes
import importlib
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError

_PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """A function raised an unexpected error, or its process died or had to be killed."""

    status = "crashed"


class ChildTimeoutError(ChildError):
    status = "timeout"


class Child:
    """Functions are named "module:function", so the parent need not import them. Answers come in the order asked."""

    def __init__(self, role: str, niceness: int = 0) -> None:
        self._role = role
        self._connection, theirs = Pipe()
        self._output = open(os.memfd_create("output"), "rb", buffering=0)  # noqa: SIM115
        program = f"from {__name__} import _serve; _serve({theirs.fileno()}, {os.getpid()}, {niceness})"
        started: Future[subprocess.Popen[bytes]] = Future()

        def keep() -> None:
            # Linux kills the child when the thread that started it ends, so that thread must last as long.
            try:
                process = subprocess.Popen(
                    [sys.executable or "", "-P", "-c", program],  # an embedded Python may know of none
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            except OSError as error:
                started.set_exception(error)
            else:
                started.set_result(process)
                process.wait()

        self._keeper = threading.Thread(target=keep, name=f"tunekit {role}", daemon=True)
        self._keeper.start()
        with theirs:
            self._process = started.result()

    @property
    def alive(self) -> bool:
        return self._keeper.is_alive()

    def call(self, function: str, *arguments: Any, timeout_s: float | None) -> Any:
        self.post(function, *arguments)
        return self.answer(timeout_s)

    def post(self, function: str, *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` tells how it died
            self._connection.send((function, arguments))

    def answer(self, timeout_s: float | None) -> Any:
        """Raises the function's `TunekitError` or `BuildError`, and `ChildError` for all else that goes wrong."""
        try:
            if not self._connection.poll(timeout_s):
                raise ChildTimeoutError(f"the {self._role} gave no answer in {timeout_s:.0f} s")
            value, error = self._connection.recv()
        except (EOFError, OSError):
            self._keeper.join(5)
            self.kill()
            raise ChildError(self._cause_of_death()) from None
        except BaseException:  # Ctrl-C too: a late answer would be taken for the next one
            self.kill()
            raise
        if error:
            raise error
        return value

    def kill(self) -> None:
        """End the process and those that it started. Any thread may call this."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._keeper.join(30)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()

    def _cause_of_death(self) -> str:
        status, file = self._process.returncode or 0, self._output.fileno()
        how = f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        tail = os.pread(file, 300, max(0, os.fstat(file).st_size - 300)).decode(errors="replace")
        return ": ".join([f"the {self._role} {how}", *tail.strip().splitlines()[-1:]])


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _serve(handle: int, parent: int, niceness: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(niceness)
    connection = Connection(handle)
    while True:
        name, arguments = connection.recv()
        module, function = name.split(":")
        try:
            connection.send((getattr(importlib.import_module(module), function)(*arguments), None))
        except (TunekitError, BuildError) as error:
            connection.send((None, error))
        except Exception as error:
            connection.send((None, ChildError(f"{type(error).__name__}: {first_line(error)}")))
