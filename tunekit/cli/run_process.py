"""The script's process. A signal for `tunekit run` has the effect that it would have on `python`."""

import ctypes
import os
import signal
import subprocess
from typing import Any

_PR_SET_PDEATHSIG = 1
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def exit_status(command: list[str], environment: dict[str, str]) -> int:
    """Runs the command, and gives its status as a shell does."""
    libc, parent = ctypes.CDLL(None), os.getpid()

    def die_with_parent() -> None:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    witness = _Witness()
    with subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=die_with_parent) as script:

        def pass_on(number: int, _: Any) -> None:
            if not witness.was_signalled():
                script.send_signal(number)

        before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
        try:
            status = script.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            witness.stop()
    return status if status >= 0 else 128 - status


class _Witness:
    """A process of our group, which any of the signals ends.

    A terminal or a job scheduler signals the whole group, the script included. A second Ctrl-C would interrupt the
    script's cleanup, so such a signal must not be passed on. A handler cannot tell it from one for this process alone.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={})

    def was_signalled(self) -> bool:
        """Since the last question. A process with a fatal signal pending never runs again, so there is no race."""
        asked = self._cat
        self._start()
        asked.communicate()
        return asked.returncode != 0

    def stop(self) -> None:
        self._cat.communicate()
