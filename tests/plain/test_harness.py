"""Faults that only a sampled reference or a second run could miss, planted in a plan that computes by the formula."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from tunekit.kernels.target import INTERPRETER, for_arch
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import describe
from tunekit.runtime.launch.plan import Plan
from tunekit.tuning.check import check
from tunekit.tuning.check.cases import Case, binary_cases
from tunekit.tuning.check.harness import Harness
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import _fp8_products, reference
from tunekit.tuning.workers.outcomes import Candidate

A, B = Candidate("a", {}), Candidate("b", {})


class Bench:
    def __init__(self, **flags):
        self.problem = Problem.of(batch=2, heads=2, seq=400, kv_seq=50, dim=8, **flags)
        operands, settings = make_inputs(self.problem, "cpu")
        self.right = reference(operands, settings)
        self.harness = Harness(Case("normal", self.problem), operands, settings)
        seen = torch.zeros(self.right.out.shape[:-1], dtype=torch.bool)
        seen[self.harness.expected.wanted[0].rows] = True
        self.unseen = tuple((~seen).nonzero()[-1].tolist())

    def examine(self, candidate, fault=lambda out, lse: None, thorough=True):
        right = self.right

        class Formula(Plan):
            workspace_bytes = 0

            def into(self, results, operands, workspace):
                out, lse = results
                out.copy_(right.out), lse.copy_(right.lse)
                fault(out, lse)

        plan = Formula(SimpleNamespace(spec=self.problem.spec), self.harness.call, torch.device("cpu"))
        return {who: finding.fault for who, finding in self.harness.examine(candidate, plan, thorough).items()}


@pytest.fixture(params=[{}, {"layout": "blhd"}, {"ragged": "packed"}], ids=str)
def bench(request, monkeypatch):
    monkeypatch.setattr(check, "SAMPLED_SCORES", 1)
    return Bench(**request.param)


def test_the_gate_finds_poison_in_a_row_that_the_reference_skips(bench):
    assert bench.examine(A, thorough=False) == {A: None}
    fault = bench.examine(A, lambda out, lse: out[bench.unseen].fill_(math.nan), thorough=False)[A]
    assert fault == f"out{[*bench.unseen, 0]} was not written, or is not finite"


@pytest.mark.parametrize("wrong_one_first", [False, True])
@pytest.mark.parametrize("name", ["out", "lse"])
def test_where_two_variants_differ_the_reference_finds_the_wrong_one(bench, name, wrong_one_first):
    at = bench.unseen[::-1] if name == "lse" and bench.problem.ragged else bench.unseen

    def fault(out, lse):
        {"out": out, "lse": lse}[name][at] += 0.05

    turns = [lambda: bench.examine(A), lambda: bench.examine(B, fault)]
    first, second = (turn() for turn in (turns[::-1] if wrong_one_first else turns))
    assert not any(first.values())
    assert second[B].startswith(f"{name}{list(at)}"[:-1])
    assert not second.get(A)


def test_a_result_that_changes_by_one_bit_between_runs_is_wrong(bench):
    runs = itertools.count()
    fault = bench.examine(A, lambda out, lse: lse.view(torch.int32)[1, 1].add_(next(runs)))[A]
    assert fault.startswith("lse[1, 1")
    assert fault.endswith("differs between two runs")


def test_a_write_before_the_output_is_found(bench):
    fault = bench.examine(A, lambda out, lse: out.as_strided((1,), (1,), out.storage_offset() - 1).zero_())
    assert fault == {A: "it wrote outside its output or workspace"}


SPECS = [
    {"causal": True, "window_left": 1, "alibi": True, "softcap": 1.0, "sinks": True},
    {"ragged": "padded", "mask": "additive_fp32", "qk_dtype": "e4m3", "window_right": 1},
    {"ragged": "packed", "backward": True, "deterministic": True, "dropout": 0.1, "dtype": "bf16"},
    {"page": 16, "kv_dtype": "e4m3", "causal": True, "window_left": 1},
    {"backward": True, "mask": "bool"},
    {"mask": "blocks", "mask_rows": 48},
]


@pytest.mark.parametrize("flags", SPECS, ids=str)
def test_the_cases_of_a_binary_pose_its_spec_and_have_finite_results(flags):
    spec = Problem.of(seq=1, dim=16, **flags).spec
    for case in binary_cases(spec, INTERPRETER):
        operands, settings = make_inputs(case.problem, "cpu", case.kind, case.seed, variations=case.variations)
        assert describe(operands, settings).problem.spec == spec, case.name
        assert not any(each.values.isnan().any() for each in check.expect(operands, settings).wanted), case.name
    on_gpu = [case.problem for case in binary_cases(spec, for_arch("sm_90"))]
    assert {problem.spec for problem in on_gpu} == {Problem.of(seq=1, dim=16, **flags).spec}
    assert max(p.batch * p.heads * -(-p.seq // 256) for p in on_gpu) > 3 * for_arch("sm_90").sms


def test_float8_sums_keep_14_bits_of_the_largest_product():
    q = torch.tensor([[[256.0, 2.0**-5, 2.0**-6, -(2.0**-7)]]])
    assert _fp8_products(q, torch.ones(1, 1, 4)).item() == 256 + 2.0**-5
    assert _fp8_products(q * 0, torch.ones(1, 1, 4)).item() == 0
