"""Faults that the named problem does not show, and that the full check must find all the same."""

import pytest

from tests.support.planted import HIDDEN, STRAYING, plant, planted
from tests.support.planted_templates import (
    BACKWARD_FAULTS,
    CUDA_FAULTS,
    HOPPER_BACKWARD_FAULTS,
    INVARIANCE_FAULTS,
    MASK_GRADIENT_FAULTS,
    plant_in,
)
from tunekit.kernels.build.render import render
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import INTERPRETER, for_arch
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.tuning.check.cases import binary_cases, gate_cases
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker

CUDA = {"cuda_sm90": CUDA_FAULTS, "cuda_sm80": CUDA_FAULTS, "cuda_sm90_backward": HOPPER_BACKWARD_FAULTS}


def causal_problem(name):
    return Problem.of(seq=1024, dim=64, causal=True, backward=built_in(name).operation == "backward")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("family"))


@pytest.mark.parametrize("device", ["cpu", pytest.param(0, marks=pytest.mark.gpu, id="gpu")])
def test_faults_beyond_the_problem_pass_the_gate_and_fail_the_full_check(family, device):
    problem = Problem.of(batch=1, heads=1, seq=64, dim=16, causal=True)
    candidates = [planted(family, fault) for fault in ["none", *HIDDEN]]
    with Worker(device, compilers=4) as worker:
        assert {outcome.status for outcome in worker.measure(problem, candidates)} == {"ok"}
        statuses = {each.candidate.config["fault"]: each.status for each in worker.check(problem, candidates)}
    assert statuses == {"none": "ok"} | dict.fromkeys(HIDDEN, "wrong")


@pytest.mark.parametrize("fault", STRAYING)
@pytest.mark.parametrize("device", ["cpu", pytest.param(0, marks=pytest.mark.gpu, id="gpu")])
def test_a_read_beside_a_tensor_is_found_though_it_changes_no_result(family, device, fault):
    with Worker(device, compilers=1) as worker:
        (outcome,) = worker.check(Problem.of(batch=1, heads=1, seq=64, dim=16), [planted(family, fault)])
    assert outcome.status == "crashed"
    assert outcome.reason.endswith(" inputs)")


@pytest.mark.parametrize(("name", "fault"), [(name, fault) for name, faults in CUDA.items() for fault in faults])
def test_each_fault_changes_the_real_cuda_source(tmp_path, name, fault):
    target, families = for_arch("sm_90"), [built_in(name), resolve_family(plant_in(tmp_path, name, fault))]
    problem = causal_problem(name)
    config = families[0].default(problem, target)
    real, faulty = (render(Variant(family, problem.spec, config, target)) for family in families)
    assert real != faulty


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUDA)
def test_each_fault_in_the_real_cuda_templates_is_wrong(tmp_path, name):
    with Worker(0, compilers=7) as worker:
        if worker.target.arch != "sm_90":
            pytest.skip("needs a Hopper GPU")
        problem = causal_problem(name)
        config = built_in(name).default(problem, worker.target) | ({} if problem.backward else {"pack_heads": False})
        sources = {"none": name} | {fault: plant_in(tmp_path, name, fault) for fault in CUDA[name]}
        outcomes = worker.check(problem, [Candidate(source, config) for source in sources.values()])
    statuses = {fault: outcome.status for fault, outcome in zip(sources, outcomes, strict=True)}
    assert statuses == {"none": "ok"} | dict.fromkeys(CUDA[name], "wrong"), [outcome.reason for outcome in outcomes]


@pytest.mark.parametrize(
    ("faults", "flags"),
    [
        (BACKWARD_FAULTS, {"batch": 1}),
        (MASK_GRADIENT_FAULTS, {"batch": 3, "mask": "additive", "mask_axes": "hqk", "mask_gradient": True}),
    ],
    ids=["plain", "learned bias"],
)
def test_each_fault_in_the_real_backward_template_is_wrong(tmp_path, faults, flags):
    problem, name = Problem.of(heads=1, seq=20, dim=16, backward=True, **flags), "triton_backward"
    sources = {"none": name} | {fault: plant_in(tmp_path, name, fault) for fault in faults}
    with Worker("cpu") as worker:
        config = built_in(name).default(problem, worker.target)
        outcomes = worker.check(problem, [Candidate(source, config) for source in sources.values()])
    statuses = {fault: outcome.status for fault, outcome in zip(sources, outcomes, strict=True)}
    assert statuses == {"none": "ok"} | dict.fromkeys(faults, "wrong"), [each.reason for each in outcomes]


def test_the_check_finds_bits_that_depend_on_the_batch_the_chunk_or_a_knob(tmp_path, monkeypatch):
    problem = Problem.of(batch=1, heads=1, seq=8, dim=16, causal=True, batch_invariant=True)
    of_bits = [case for case in binary_cases(problem.spec, INTERPRETER) if case.same_bits]
    monkeypatch.setattr("tunekit.tuning.workers.worker.binary_cases", lambda *_: of_bits)  # the others take long
    monkeypatch.setattr("tunekit.tuning.workers.worker.problem_cases", lambda problem: gate_cases(problem)[:1])
    sources = ["triton", *(plant_in(tmp_path, "triton", fault) for fault in INVARIANCE_FAULTS)]
    with Worker("cpu") as worker:
        config = built_in("triton").default(problem, worker.target) | {"separate_loops": False}
        right, by_batch, by_chunk, by_knob = worker.check(problem, [Candidate(source, config) for source in sources])
    assert right.status == "ok", right.reason
    assert "of queries 0 to 8 has other bits alone than in a batch" in by_batch.reason
    assert "of queries 8 to 8 has other bits alone than in a batch" in by_chunk.reason
    assert "other bits than with the family's default" in by_knob.reason
