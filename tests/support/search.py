"""A simulated card, on which whole searches take milliseconds, and which can be told to misbehave."""

import hashlib
import math
from contextlib import nullcontext

from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.family import Variant
from tunekit.kernels.target import ARCHITECTURES
from tunekit.kernels.user_family import resolve_family
from tunekit.tuning.workers.outcomes import Conditions, Finding, Outcome, Race, Timing

GPU = "Simulated H100"
# Six configs of the Triton family that are valid at head dim 64.
SIX = {"block_m": [64, 128], "block_n": [32, 64, 128]} | {
    "warps": 4,
    "stages": 2,
    "loads": "pointer",
    "separate_loops": True,
    "pack_heads": False,
    "split_keys": 0,
    "v_splits": 1,
}
SIX_FLAGS = [
    *("--family", "triton", "--set"),
    " ".join(f"{knob}={str(values).strip('[]')}" for knob, values in SIX.items()),
]


def tile(config):
    return config.get("block_m", 64), config.get("block_n", 64)  # some families fix theirs


def smooth_time(problem, candidate):
    """Fastest at 128 x 64 in cuda_sm90. Each other knob's value costs up to 3%."""
    rows, keys = tile(candidate.config)
    time_us = 100 * (1 + 0.2 * abs(math.log2(rows / 128)) + 0.1 * abs(math.log2(keys / 64)))
    for knob, value in candidate.config.items():
        if not knob.startswith("block_"):
            time_us *= 1 + 0.03 * hashlib.sha256(f"{knob}={value}".encode()).digest()[0] / 255
    return time_us * (1 if candidate.family == "cuda_sm90" else 1.5)


class SimulatedWorker(nullcontext):
    """Stands in for `Worker`. Tests replace its functions and read its lists."""

    compilers = 8

    def __init__(self, gpu=GPU):
        super().__init__(self)
        self.target = ARCHITECTURES["sm_90"]._replace(gpu=gpu)
        self.versions = {"torch": "2.11", "cudnn": None}
        self.time = smooth_time
        self.final_time = lambda problem, candidate: self.time(problem, candidate)
        self.sdpa_us = 1000.0
        self.gate_fault = self.full_fault = lambda candidate: None
        self.before_trial = lambda problem: None
        self.measured, self.finals, self.checked, self.precompiled = [], [], [], []

    def precompile(self, problem, candidates):
        self.precompiled += [(problem, len(self.measured), candidate) for candidate in candidates]

    def measure(self, problem, candidates):
        for candidate in candidates:
            self.before_trial(problem)
            self.measured.append((problem, candidate))
            yield self._outcome(problem, candidate, self.gate_fault(candidate), self.time(problem, candidate))

    def final(self, problem, candidates):
        self.finals.append(candidates)
        outcomes = [
            self._outcome(problem, each, self.gate_fault(each), self.final_time(problem, each)) for each in candidates
        ]
        return Race(outcomes, self.sdpa_us and Timing(self.sdpa_us, 0.1), Conditions(sm_clock_mhz=1980))

    def check_and_race(self, problem, candidates, effort):
        self.before_trial(problem)
        return self.final(problem, candidates)

    def check(self, problem, candidates):
        self.checked += candidates
        return [self._outcome(problem, each, self.full_fault(each), None) for each in candidates]

    def _outcome(self, problem, candidate, fault, time_us):
        family = resolve_family(candidate.family)
        return Outcome(
            candidate,
            "wrong" if fault else "ok",
            fault,
            Variant(family, problem.spec, candidate.config, self.target).source_hash,
            compiler_version(family.language),
            findings=(Finding("normal", 1e-3, 0.3),),
            timing=Timing(time_us, 0.1) if time_us and not fault else None,
        )


def simulate(monkeypatch, *workers):
    """Make these the machine's cards, and leave the shipped table out. Returns the first."""
    workers = workers or [SimulatedWorker()]
    monkeypatch.setattr("tunekit.tuning.workers.pool.device_count", lambda: len(workers))
    monkeypatch.setattr("tunekit.tuning.workers.card.memory_to_share", lambda _: 0)
    monkeypatch.setattr("tunekit.tuning.workers.pool.Worker", lambda device, compilers=None: workers[device or 0])
    monkeypatch.setattr("tunekit.tuning.workers.worker.Worker", lambda device: workers[device or 0])
    monkeypatch.setattr("tunekit.tuning.store.results.load_table", lambda _: ())
    return workers[0]
