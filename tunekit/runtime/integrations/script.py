"""Internal: one process of a script under `tunekit run`. It patches SDPA, and leaves its counts behind at its exit."""

import atexit
import contextlib
import json
import os
import uuid
from pathlib import Path

from tunekit.paths import write_atomically
from tunekit.runtime.explanation import stats
from tunekit.runtime.integrations.patch import patch_sdpa
from tunekit.runtime.integrations.record import Recorder

_until_exit = contextlib.ExitStack()


def start() -> None:
    recorder = Recorder()
    patch_sdpa()
    if os.environ.get("TUNEKIT_RUN_RECORD"):
        _until_exit.enter_context(recorder.listening())
    if folder := os.environ.get("TUNEKIT_RUN_FOLDER"):
        atexit.register(_write_counts, Path(folder), recorder, os.getpid())


def _write_counts(folder: Path, recorder: Recorder, pid: int) -> None:
    if os.getpid() != pid or not folder.is_dir():  # a fork has its parent's counts; a daemon may outlive the command
        return
    problems = [(problem.flags(), calls) for problem, calls in recorder.problems().items()]
    counts = {**stats(), "problems": problems}
    write_atomically(folder / f"{uuid.uuid4().hex}.json", json.dumps(counts).encode(), durable=False)
