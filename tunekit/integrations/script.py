"""One process of a script under `tunekit run`. It patches SDPA, and leaves its counts behind at its exit."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import uuid
from pathlib import Path

from tunekit.integrations.patch import patch_sdpa
from tunekit.integrations.record import Recorder
from tunekit.paths import write_atomically
from tunekit.runtime.explanation import stats

_until_exit = contextlib.ExitStack()


def start() -> None:
    recorder = Recorder()
    patch_sdpa()
    if os.environ.get("TUNEKIT_RUN_RECORD"):
        _until_exit.enter_context(recorder.listening())
    if folder := os.environ.get("TUNEKIT_RUN_FOLDER"):
        _Counts(Path(folder), recorder)


class _Counts:
    """Each process writes a file of its own. The hooks keep this object alive."""

    def __init__(self, folder: Path, recorder: Recorder) -> None:
        self._folder, self._recorder = folder, recorder
        self._name = uuid.uuid4().hex
        self._write_at_exit()
        os.register_at_fork(after_in_child=self._forget_the_parents)
        multiprocessing.util.register_after_fork(self, _Counts._write_at_exit)

    def _write_at_exit(self) -> None:
        atexit.register(self._write)
        multiprocessing.util.Finalize(None, self._write, exitpriority=0)  # multiprocessing's forks skip atexit

    def _forget_the_parents(self) -> None:
        self._name = uuid.uuid4().hex
        self._recorder.calls.clear()
        stats(reset=True)

    def _write(self) -> None:
        if not self._folder.is_dir():  # a daemon may outlive the command
            return
        problems = [(problem.flags(), calls) for problem, calls in self._recorder.problems().items()]
        counts = {**stats(), "problems": problems}
        write_atomically(self._folder / f"{self._name}.json", json.dumps(counts).encode(), durable=False)
