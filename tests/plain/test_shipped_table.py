"""The table in the package. An edit of the templates fails here until the table is measured again."""

import itertools
import statistics

import pytest

from benchmarks.lookup_model import verdicts
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.table import TORCH, load_table
from tunekit.tuning.search.standard import BENCHMARK, standard_shapes

GPU = "NVIDIA H200"
DIMS = (32, 40, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512)


@pytest.fixture(scope="module")
def shipped():
    return load_table("shipped")


def test_each_entry_has_a_kernel_that_was_measured_on_these_templates(shipped):
    assert {entry.gpu for entry in shipped} == {GPU}
    for entry in shipped:
        kernels = [choice for choice in entry.leaders if choice.family != TORCH]
        assert kernels, entry.name
        for choice in kernels:
            family, spec, target = built_in(choice.family), entry.problem.spec, for_arch(entry.arch)
            assert family.why_not(spec, choice.config, target) is None, entry.name
            assert choice.source_hash == Variant(family, spec, choice.config, target).source_hash, entry.name


@pytest.mark.parametrize("dim", DIMS)
def test_each_head_dim_has_entries_of_its_own_from_short_to_long(shipped, dim):
    for dtype, causal, seq in itertools.product(("fp16", "bf16"), (False, True), (300, 2000, 16000)):
        entry = shipped.lookup(batch=2, heads=16, seq=seq, dim=dim, dtype=dtype, causal=causal, gpu=GPU)
        assert entry is not None and entry.problem.dim == dim, (dtype, causal, seq)


def test_each_benchmark_row_has_an_entry_of_its_own(shipped):
    rows = [shape for shape in standard_shapes() if shape.extra["kind"] == BENCHMARK]
    assert len(rows) > 80
    assert [row.name for row in rows if not shipped.get(row.problem, GPU)] == []


def test_the_choice_for_a_held_out_entry_is_close_to_its_winner(shipped):
    judged = list(verdicts(shipped))
    losses = [verdict.loss for verdict in judged]
    assert len(judged) > 0.8 * len(shipped)
    assert statistics.median(abs(verdict.error) for verdict in judged) < 0.08
    assert statistics.median(losses) < 0.01 and statistics.mean(losses) < 0.03
    assert statistics.quantiles(losses, n=20)[-1] < 0.15
    assert sum(verdict.by_sdpa for verdict in judged) < 0.01 * len(judged)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (16, 16), (24, 24), (112, 48), (64, 256), (320, 320), (512, 512)])
def test_no_hopper_call_goes_to_sdpa_for_want_of_an_entry(shipped, dim, v_dim, backward):
    chooser, card = Chooser(shipped), for_arch("sm_90")._replace(gpu="NVIDIA H200")
    for causal, batch, seq in itertools.product((False, True), (1, 300), (3, 50, 700, 30000)):
        problem = Problem.of(batch=batch, seq=seq, dim=dim, v_dim=v_dim, causal=causal, backward=backward)
        pick = next(chooser.picks(problem, False, card))
        assert pick.variant or pick.entry, problem


@pytest.mark.parametrize("dim", [80, 96, 112])
def test_a_long_decode_whose_heads_share_lines_goes_to_the_family_that_reads_them_together(shipped, dim):
    problem = Problem.of(batch=76, heads=64, seq=1, kv_seq=3406, dim=dim, dtype="bf16", page=16)
    pick = next(Chooser(shipped).picks(problem, True, for_arch("sm_90")._replace(gpu=GPU)))
    assert pick.variant.family.name == "cuda_sm80_decode"
