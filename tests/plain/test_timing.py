import itertools
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from tunekit.tuning.measure import telemetry, timing
from tunekit.tuning.measure.effort import FINAL
from tunekit.tuning.workers.outcomes import Conditions, Timing


def test_a_config_entered_first_and_last_ties_on_a_card_that_slows_down(monkeypatch):
    now, runs_done = [0.0], itertools.count()

    def run(seconds):
        return lambda: now.append(now[-1] + seconds * (1 + 0.1 * next(runs_done) / 105))

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    monkeypatch.setattr(timing, "random", random.Random(0))
    runs = [run(seconds) for seconds in (1.0, 1.2, 0.8, 1.2, 1.0)]
    (first, slow, fast, _, last), _ = timing.Timer().race(runs, 2, FINAL._replace(interpreted_rounds=21))
    assert first.time_us == pytest.approx(1.05e6 / 2, rel=0.01)
    assert last.time_us == pytest.approx(first.time_us, rel=0.005)
    assert not first.beats(last)
    assert not last.beats(first)
    assert fast.beats(first)
    assert first.beats(slow)


def test_a_clear_win_exceeds_both_the_noise_and_the_spread():
    assert Timing.of([5, 1, 3, 2, 400]) == Timing(3, 3)
    assert Timing(98, 0).beats(Timing(100, 0))
    assert not Timing(99.5, 0).beats(Timing(100, 0))
    assert not Timing(98, 3).beats(Timing(100, 3))


def test_telemetry_gives_what_nvml_can_and_never_fails(monkeypatch):
    nvml = SimpleNamespace(
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        nvmlDeviceGetClockInfo=lambda card, clock: 1000 * clock,
        nvmlDeviceGetCurrentClocksEventReasons=lambda card: 0x1 | 0x4 | 0x20,
        nvmlDeviceGetComputeRunningProcesses=lambda card: ["ours", "another"],
    )
    with monkeypatch.context() as patch:
        patch.setattr(telemetry, "_card", lambda device: (nvml, None))
        conditions = telemetry.read_conditions(torch.device("cuda", 0))
    assert conditions == Conditions(1000, 2000, None, "power, thermal", 1)
    assert "another process" in conditions.warning
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert telemetry.read_conditions(torch.device("cuda", 99)) == Conditions()
