"""Faults that only a sampled reference or a second run could miss, planted in a plan that computes by the formula."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from tunekit.problem import Problem
from tunekit.runtime.launch.plan import Plan
from tunekit.tuning.check import harness as harness_module
from tunekit.tuning.check.cases import full_cases
from tunekit.tuning.check.harness import Harness
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import _fp8_products, reference
from tunekit.tuning.workers.outcomes import Candidate

A, B = Candidate("a", {}), Candidate("b", {})


class Bench:
    def __init__(self, **flags):
        self.problem = Problem.of(batch=2, heads=2, seq=400, kv_seq=50, dim=8, **flags)
        operands, options = make_inputs(self.problem, "cpu")
        self.right = reference(operands, options)
        self.harness = Harness("normal", operands, options._replace(return_lse=True), sample_seed=0)
        seen = torch.zeros(self.right.out.shape[:-1], dtype=torch.bool)
        seen[self.harness.expected.out_index] = True
        self.unseen = tuple((~seen).nonzero()[-1].tolist())

    def examine(self, candidate, fault=lambda out, lse: None, thorough=True):
        right = self.right

        class Formula(Plan):
            def into(self, results, operands):
                out, lse = results
                out.copy_(right.out), lse.copy_(right.lse)
                fault(out, lse)

        plan = Formula(SimpleNamespace(spec=self.problem.spec), self.harness.call, torch.device("cpu"))
        return {who: finding.fault for who, finding in self.harness.examine(candidate, plan, thorough).items()}


@pytest.fixture(params=[{}, {"layout": "blhd"}, {"ragged": "packed"}], ids=str)
def bench(request, monkeypatch):
    monkeypatch.setattr(harness_module, "SAMPLED_SCORES", 1)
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
    assert fault == {A: "it wrote outside its output"}


@pytest.mark.parametrize("seq", [1, 2, 8, 9, 37, 1024])
def test_the_full_check_adds_odd_lengths_of_the_same_spec(seq):
    problem = Problem.of(seq=seq, dim=64, causal=True)
    (other,) = {case.problem for case in full_cases(problem)} - {problem}
    assert other.spec == problem.spec
    assert other.seq % 2 == other.kv_seq % 2 == 1
    assert other.seq != other.kv_seq


def test_float8_sums_keep_14_bits_of_the_largest_product():
    q = torch.tensor([[[256.0, 2.0**-5, 2.0**-6, -(2.0**-7)]]])
    assert _fp8_products(q, torch.ones(1, 1, 4)).item() == 256 + 2.0**-5
    assert _fp8_products(q * 0, torch.ones(1, 1, 4)).item() == 0
