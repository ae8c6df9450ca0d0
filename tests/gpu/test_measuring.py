import csv
import os

import pytest
import torch

from tunekit.cli import main
from tunekit.kernels.registry import supporting
from tunekit.kernels.target import target_at
from tunekit.problem import Problem
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import reference
from tunekit.tuning.measure.peers import PEERS
from tunekit.tuning.measure.timing import rotation
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker


def default(problem):
    family = supporting(problem.spec, target_at(0))[0]
    return Candidate(family.name, family.default(problem, target_at(0)))


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the card to itself")
def test_one_config_entered_first_and_last_is_a_tie():
    problem = Problem.of(seq=1024, dim=64)
    twin = default(problem)
    with Worker(0) as worker:
        final = worker.final(problem, [twin] * 6)
    if final.conditions.other_processes:
        pytest.skip("needs the card to itself")
    first, last = final.outcomes[0].timing, final.outcomes[-1].timing
    assert not first.beats(last)
    assert not last.beats(first)


def test_large_problems_pass_the_gate_the_final_and_the_full_check_on_sampled_rows():
    features = [{}, {"causal": True, "ragged": "packed"}, {"ragged": "padded", "alibi": True, "dtype": "bf16"}]
    problems = [Problem.of(seq=1024, dim=64, **flags) for flags in features]
    if target_at(0).capability >= 89:
        problems.append(Problem.of(seq=1024, dim=128, batch=2, qk_dtype="e4m3"))
    with Worker(0, compilers=4) as worker:
        for problem in problems:
            worker.precompile(problem, [default(problem)])
        for problem in problems:
            final = worker.final(problem, [default(problem)])
            outcomes = [*final.outcomes, *worker.check(problem, [default(problem)])]
            assert [(each.status, each.reason) for each in outcomes] == [("ok", None)] * 2, problem
            assert (final.baseline is not None) == (problem.qk_dtype is None)
        assert worker.versions["torch"] == torch.__version__


def test_timed_inputs_exceed_the_l2():
    problem = Problem.of(batch=1, seq=512, dim=128)
    inputs = rotation(problem, make_inputs(problem, "cuda")[0])
    sizes = {tensor.data_ptr(): tensor.nbytes for operands in inputs for tensor in operands[:3]}
    assert sum(sizes.values()) > 2 * target_at(0).l2_bytes


def test_the_varlen_peer_computes_the_problem():
    problem = Problem.of(batch=3, heads=4, kv_heads=2, seq=90, kv_seq=200, dim=64, causal=True, ragged="packed")
    operands, settings = make_inputs(problem, "cuda")
    out = PEERS["varlen"](problem, operands).forward(operands)()
    torch.testing.assert_close(out.double(), reference(operands, settings).out, atol=5e-3, rtol=0)


def test_bench_reports_the_score_matrix_of_unfused_attention_as_memory(tmp_path):
    flags = ["--seq", "1024", "--dim", "64", "--batch", "2", "--kv-heads", "4", "--causal", "--host"]
    assert main(["bench", *flags, "--peers", "varlen,flash,efficient,unfused", "--csv", f"{tmp_path}/out.csv"]) == 0
    varlen, flash, efficient, unfused = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [bool(row["reason"]) for row in (varlen, flash, efficient, unfused)] == [True, False, False, False]
    assert int(flash["peak_bytes"]) < 2 * 12 * 1024 * 1024 * 2 < int(unfused["peer_peak_bytes"])
