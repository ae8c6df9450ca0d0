import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.support.processes import running
from tunekit import TunekitError
from tunekit.kernels.build.process import Child, ChildError, ChildTimeoutError


@pytest.fixture
def child():
    child = Child("worker")
    yield child
    child.close()


def test_errors_come_back_and_leave_the_child_usable(child):
    with pytest.raises(ChildError, match="ValueError: invalid literal"):
        child.call("builtins:int", "x", timeout_s=60)
    with pytest.raises(TunekitError, match="unknown architecture"):
        child.call("tunekit.kernels.target:for_arch", "sm_1", timeout_s=60)
    assert child.call("os:getppid", timeout_s=60) == os.getpid()


def test_a_death_is_reported_with_its_last_words(child):
    with pytest.raises(ChildError, match="the worker exited with 1: out of luck"):
        child.call("sys:exit", "out of luck", timeout_s=60)


def test_a_child_that_gives_no_answer_is_killed(child):
    pid = child.call("os:getpid", timeout_s=60)
    with pytest.raises(ChildTimeoutError):
        child.call("signal:pause", timeout_s=0.1)
    assert pid not in running()


def test_a_child_outlives_the_thread_that_made_it_and_is_out_of_reach_of_ctrl_c():
    made = []
    thread = threading.Thread(target=lambda: made.append((c := Child("worker"), c.call("os:getpid", timeout_s=60))))
    thread.start()
    thread.join()
    ((child, pid),) = made
    assert child.call("os:getpgid", 0, timeout_s=60) == pid != os.getpgid(0)
    child.close()


def test_a_child_stuck_in_c_code_dies_with_its_killed_parent():
    script = """
from tunekit.kernels.build.process import Child
child = Child("worker")
pid = child.call("os:getpid", timeout_s=60)
child.post("re:match", "(a+)+b", "a" * 64)
print(pid, flush=True)
child.answer(600)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 30
    while pid in running():
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            pytest.fail("the child was left behind")
        time.sleep(0.02)
