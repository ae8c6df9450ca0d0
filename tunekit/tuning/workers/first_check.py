"""The program that checks a binary before it first serves: see select/first_check.py.

It prints the fault, or "" for none, as a line of JSON. It exits with an error if it cannot tell.
"""

import json
import os
import pickle
import sys
import threading
from typing import NoReturn

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import RejectedError
from tunekit.kernels.target import Target, target_at
from tunekit.table.gpus import device_count
from tunekit.tuning.check.cases import Case, binary_cases
from tunekit.tuning.workers import device
from tunekit.tuning.workers.outcomes import Built, Candidate
from tunekit.tuning.workers.process import first_line

_HANG_SECONDS = 60  # for one case, which takes milliseconds


def fault_of(built: Built, target: Target) -> str:
    """The first that the small cases of its spec find, on the device that has been started."""
    for case in binary_cases(built.spec, target):
        device.prepare(case)
        if fault := _fault_in(case, built):
            return f"{fault} ({case.name} inputs)"
    return ""


def _fault_in(case: Case, built: Built) -> str | None:
    watchdog = threading.Timer(_HANG_SECONDS, _finish, [f"it hangs ({case.name} inputs)"])
    watchdog.start()
    try:
        return device.examine(case, built, thorough=True)[built.candidate].fault
    except (RejectedError, TunekitError):  # the card has no memory to spare, which says nothing of the binary
        raise
    except RuntimeError as error:
        return first_line(error)
    finally:
        watchdog.cancel()


def _finish(fault: str) -> NoReturn:
    print(json.dumps(fault), flush=True)
    os._exit(0)  # a kernel may still be running, or have ruined the context


def _main() -> None:
    family, spec, config, target, binary = pickle.load(sys.stdin.buffer)
    ordinals = [ordinal for ordinal in range(device_count()) if target_at(ordinal) == target]
    if not ordinals:
        sys.exit(f"it finds no {target.gpu}")
    device.start(ordinals[0])
    _finish(fault_of(Built(Candidate(family, config), spec, binary), target))


if __name__ == "__main__":
    _main()
