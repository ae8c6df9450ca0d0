"""One process of a script under `tunekit run`. It applies the patch, and leaves its counts behind in a file."""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunekit.integrations.patch import patch
from tunekit.integrations.record import Recorder
from tunekit.paths import write_atomically
from tunekit.runtime.explanation import TallyKey, all_calls

_until_exit = contextlib.ExitStack()


def start() -> None:
    recorder = Recorder()
    patch()
    if os.environ.get("TUNEKIT_RUN_RECORD"):
        _until_exit.enter_context(recorder.listening())
    if folder := os.environ.get("TUNEKIT_RUN_FOLDER"):
        _CountsFile(Path(folder), recorder)


class _CountsFile:
    """Each process writes one of its own. The hooks keep this object alive."""

    def __init__(self, folder: Path, recorder: Recorder) -> None:
        self._folder, self._recorder = folder, recorder
        self._name = uuid.uuid4().hex
        self._inherited: Counter[TallyKey] = Counter()  # by a fork
        self._written = all_calls()
        self._has_failed = False
        self._write(ended=False)
        self._write_at_exit()
        os.register_at_fork(after_in_child=self._forget_the_parents)
        multiprocessing.util.register_after_fork(self, _CountsFile._write_at_exit)
        for name in ("send", "send_bytes"):
            setattr(Connection, name, self._writing_first(getattr(Connection, name)))

    def _write_at_exit(self) -> None:
        atexit.register(self._write)
        multiprocessing.util.Finalize(None, self._write, exitpriority=0)  # multiprocessing's forks skip atexit

    def _writing_first(self, send: Callable[..., None]) -> Callable[..., None]:
        """A worker may be terminated as soon as it has sent its result, as those of a `Pool` are."""

        @functools.wraps(send)
        def write_and_send(*args: Any, **kwargs: Any) -> None:
            if multiprocessing.parent_process() and all_calls() != self._written:
                self._write(ended=False)
            send(*args, **kwargs)

        return write_and_send

    def _forget_the_parents(self) -> None:
        self._name = uuid.uuid4().hex
        self._recorder.calls.clear()
        self._inherited = self._written = all_calls()

    def _write(self, ended: bool = True) -> None:
        if self._has_failed or not self._folder.is_dir():  # a daemon may outlive the command
            return
        self._written = all_calls()
        counts = {
            "calls": [(*key, calls) for key, calls in (self._written - self._inherited).items()],
            "problems": [(problem.flags(), calls) for problem, calls in self._recorder.problems().items()],
            "modules": list(sys.modules) if ended else None,  # which tell how else a script may have attended
        }
        try:
            write_atomically(self._folder / f"{self._name}.json", json.dumps(counts).encode(), durable=False)
        except OSError as error:
            self._has_failed = True
            print(f"tunekit: cannot write this process's counts to {self._folder}: {error.strerror}", file=sys.stderr)
