"""Real kernels with planted faults, in the interpreter and on a GPU."""

import contextlib

import pytest

from tests.support.planted import BREAKING, WRONG, plant, planted
from tests.support.processes import children
from tunekit import TunekitError
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.process import ChildError, ChildTimeoutError
from tunekit.kernels.family import Variant
from tunekit.kernels.target import for_arch
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.tuning.measure.effort import BRIEF
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker

DEVICES = ["cpu", pytest.param(0, marks=pytest.mark.gpu, id="gpu")]


def causal(keys):
    return Problem.of(batch=1, heads=1, seq=64, kv_seq=keys, dim=16, causal=True, align="bottom_right")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module", params=DEVICES)
def worker(request):
    with Worker(request.param, compilers=4) as worker:
        yield worker


def by_fault(outcomes):
    return {outcome.candidate.config["fault"]: outcome for outcome in outcomes}


@pytest.mark.parametrize("keys", [257, 16384])
def test_every_planted_fault_is_wrong_and_gets_no_time(worker, family, keys):
    # The interpreter's time goes with the number of tiles.
    block_n = 1024 if worker.target.arch == "cpu" and keys > 1024 else 64
    outcomes = by_fault(worker.measure(causal(keys), [planted(family, f, block_n=block_n) for f in [*WRONG, "none"]]))
    right = outcomes.pop("none")
    assert (right.status, right.reason) == ("ok", None)
    assert right.timing.time_us > 0
    assert {fault: (each.status, each.timing) for fault, each in outcomes.items()} == dict.fromkeys(
        WRONG, ("wrong", None)
    )
    assert "wrote outside its output" in outcomes["writes_past_output"].reason
    assert "changed its inputs" in outcomes["changes_input"].reason
    assert "out[0, 0, 0, 0] is nan" in outcomes["writes_nothing"].reason


def test_a_final_gates_its_entrants_and_times_pytorch(worker, family):
    problem = Problem.of(batch=1, heads=1, seq=64, dim=16)
    final = worker.final(problem, [planted(family, fault) for fault in ("none", "too_large", "none")])
    assert [(each.status, bool(each.timing)) for each in final.outcomes] == [
        ("ok", True),
        ("wrong", False),
        ("ok", True),
    ]
    assert final.baseline.time_us > 0
    assert worker.final(causal(257), [planted(family, "none")]).baseline.time_us > 0  # with a mask built for it


def test_the_full_check_finds_what_the_gate_cannot(worker, family):
    problem, candidates = causal(64), [planted(family, "none"), planted(family, "wrong_off_tile")]
    assert [outcome.status for outcome in worker.measure(problem, candidates)] == ["ok", "ok"]
    right, wrong = worker.check(problem, candidates)
    assert (right.status, len(right.findings), wrong.status) == ("ok", 3, "wrong")
    assert wrong.reason.endswith("(normal off-tile inputs)")


def test_the_workers_of_a_card_check_a_variant_in_full_once_and_then_on_each_timed_call(worker, family):
    candidates = [planted(family, fault, block_m=32) for fault in ("none", "wrong_off_tile")]
    race = worker.check_and_race(causal(64), candidates, BRIEF)
    assert [(each.status, bool(each.timing)) for each in race.outcomes] == [("ok", True), ("wrong", False)]
    assert len(race.outcomes[0].findings) == 3 and race.outcomes[0].binary_findings

    other = Worker("cpu" if worker.target.arch == "cpu" else 0, beside=worker)
    with contextlib.closing(other._remote):
        (outcome,), baseline, _ = other.check_and_race(causal(70), candidates[:1], BRIEF)
    assert (len(outcome.findings), outcome.binary_findings) == (1, ())
    assert outcome.timing.time_us > 0 and baseline.time_us > 0


def test_a_config_against_the_rules_is_rejected_with_the_reason(worker, family):
    (outcome,) = worker.measure(Problem.of(batch=1, heads=1, seq=8, dim=128), [planted(family, "none", block_n=1024)])
    assert (outcome.status, outcome.reason) == ("rejected", "Q and two stages of K and V do not fit in shared memory")


def test_the_worker_outlives_a_problem_too_large_and_an_abandoned_batch(worker, family):
    candidates = [planted(family, "none"), planted(family, "none", block_m=32)]
    with pytest.raises(TunekitError, match="too large"):
        list(worker.measure(Problem.of(batch=2**20, seq=2**20, dim=16), candidates))
    batch = worker.measure(causal(65), candidates)
    next(batch)
    batch.close()
    assert [outcome.status for outcome in worker.measure(causal(65), candidates)] == ["ok", "ok"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_variant_that_breaks_its_process_costs_one_trial(family, device):
    before = children()
    with Worker(device, compilers=5, timeout_s=4 if device == "cpu" else 10) as worker:
        outcomes = by_fault(worker.measure(causal(64), [planted(family, fault) for fault in [*BREAKING, "none"]]))
    assert {fault: outcome.status for fault, outcome in outcomes.items()} == {
        "does_not_compile": "compile_error",
        "aborts": "crashed",
        "illegal_access": "crashed",
        "never_returns": "timeout",
        "none": "ok",
    }
    assert "Abort" in outcomes["aborts"].reason
    assert all(outcomes[fault].reason for fault in BREAKING)
    assert children() <= before


def test_a_compiler_that_fails_aborts_or_hangs_costs_one_build(family):
    def submit(candidate):
        family = resolve_family(candidate.family)
        return compilers.submit(candidate.family, Variant(family, spec, candidate.config, target))

    spec, target, before = causal(64).spec, for_arch("sm_80"), children()
    compilers = Compilers(1, timeout_s=120)
    try:
        with pytest.raises(BuildError):
            submit(planted(family, "does_not_compile")).result()
        with pytest.raises(ChildError, match=r"the compiler died of signal 6"):
            submit(planted(family, "aborts")).result()
        sound = Candidate("cuda_sm80", resolve_family("cuda_sm80").default(causal(64), target))
        assert submit(sound) is submit(sound)
        assert submit(sound).result().registers > 0
        compilers.close()
        compilers = Compilers(1, timeout_s=0.5)
        with pytest.raises(ChildTimeoutError):
            submit(planted(family, "hangs_the_compiler")).result()
    finally:
        compilers.close()
    assert children() <= before


def test_a_gpu_that_is_not_there_is_bad_input():
    with Worker(4096) as worker, pytest.raises(TunekitError, match="there is no GPU 4096"):
        _ = worker.target
