import itertools
import math

import pytest
import torch

from tests.support.checks import assert_right
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands, describe, out_dtype
from tunekit.runtime.inputs.settings import Settings
from tunekit.tuning.check import reference as reference_module
from tunekit.tuning.check.check import sample_rows
from tunekit.tuning.check.dropout import kept
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import Formula, reference

FEATURES = [
    {},
    {"causal": True, "layout": "blhd", "dtype": "bf16"},
    {"causal": True, "align": "bottom_right", "kv_seq": 5},
    {"window_left": 3, "window_right": 1, "alibi": True, "softcap": 2.0, "align": "bottom_right"},
    {"ragged": "padded", "causal": True, "align": "bottom_right", "mask": "additive"},
    {"ragged": "packed", "causal": True, "alibi": True},
    {"mask": "bool", "v_dim": 8},
    {"qk_dtype": "int8", "ragged": "padded"},
    {"qk_dtype": "e4m3", "ragged": "packed"},
    {"sinks": True, "ragged": "padded", "causal": True, "align": "bottom_right", "kv_seq": 5, "softcap": 2.0},
    {"page": 4, "kv_seq": 16, "causal": True, "window_left": 2, "sinks": True},
    {"page": 1, "kv_dtype": "e4m3", "alibi": True},
    {"dropout": 0.3, "ragged": "packed"},
    {"mask": "bool", "mask_axes": "hk"},
]


def small(**flags):
    return Problem.of(**{"batch": 3, "heads": 4, "kv_heads": 2, "seq": 9, "kv_seq": 13, "dim": 16} | flags)


def one_row(problem, operands, entry, head, row):
    """The definition, a key at a time."""
    p, lengths, kv_head = problem, problem.lengths(), head // (problem.heads // problem.kv_heads)
    queries, keys = lengths[entry]
    if p.page:
        pages = operands.page_table[entry].tolist()
        k, v = (torch.cat([pool[page].double() for page in pages])[:, kv_head] for pool in operands[1:3])
        q = operands.q[entry * p.seq :, head]
    elif p.ragged == "packed":
        q_first, kv_first = (sum(pair[side] for pair in lengths[:entry]) for side in (0, 1))
        q, k, v = operands.q[q_first:, head], operands.k[kv_first:, kv_head], operands.v[kv_first:, kv_head]
    else:
        q, k, v = operands.q[entry, head], operands.k[entry, kv_head], operands.v[entry, kv_head]
    position, seen = row + (keys - queries) * (p.align == "bottom_right"), {}
    for j in range(keys if row < queries else 0):
        score = float(q[row].double() @ k[j].double()) * p.dim**-0.5
        if p.qk_dtype:
            score *= float(operands.q_scale[head]) * float(operands.k_scale[kv_head])
        if p.kv_dtype:
            score *= float(operands.k_scale[kv_head])
        if p.softcap:
            score = p.softcap * math.tanh(score / p.softcap)
        if p.alibi:
            score -= float(operands.alibi_slopes[head]) * abs(position - j)
        if p.mask:
            value = float(operands.mask.expand(p.batch, p.heads, p.seq, -1)[entry, head, row, j])
            score += value if p.mask == "additive" else 0 if value else -math.inf
        too_early = p.window_left is not None and j < position - p.window_left
        too_late = (p.causal and j > position) or (p.window_right is not None and j > position + p.window_right)
        if not (too_early or too_late or score == -math.inf):
            seen[j] = math.exp(score)
    total = sum(seen.values()) + (math.exp(operands.sinks[head]) if p.sinks and row < queries else 0)
    if p.dropout:
        keep = kept(operands.dropout_seed, p.dropout, entry, head, torch.tensor(row), torch.arange(keys))
        seen = {j: weight / (1 - p.dropout) for j, weight in seen.items() if keep[j]}
    out = sum((v[j].double() * weight / total for j, weight in seen.items()), torch.zeros(p.v_dim).double())
    return out * (operands.v_scale[kv_head] if p.kv_dtype else 1), math.log(total) if total else -math.inf


@pytest.mark.parametrize("flags", FEATURES, ids=str)
def test_the_reference_follows_the_definition_in_chunks_of_any_size(flags, monkeypatch):
    problem = small(**flags)
    operands, settings = make_inputs(problem, "cpu")
    out, lse = reference(operands, settings)
    for entry, head, row in itertools.product(range(problem.batch), range(problem.heads), range(problem.seq)):
        at = lse_at = (entry, head, row)
        if problem.ragged == "packed":
            if row >= problem.lengths()[entry][0]:
                continue
            at = (sum(pair[0] for pair in problem.lengths()[:entry]) + row, head)
            lse_at = at[::-1]
        wanted, wanted_lse = one_row(problem, operands, entry, head, row)
        assert torch.allclose(out[at], wanted, rtol=0, atol=1e-12)
        assert float(lse[lse_at]) == pytest.approx(wanted_lse, abs=1e-12)
    monkeypatch.setitem(reference_module.CHUNK, "cpu", 64)
    torch.testing.assert_close(reference(operands, settings), (out, lse))


@pytest.mark.parametrize("flags", FEATURES, ids=str)
@pytest.mark.parametrize("kind", ["normal", "uniform", "peaked"])
def test_inputs_pose_their_problem_and_a_rounded_reference_passes(flags, kind):
    problem = small(**flags)
    operands, settings = make_inputs(problem, "cpu", kind)
    assert describe(operands, settings).problem == problem
    out, lse = reference(operands, settings)
    assert_right((out.to(out_dtype(operands)), lse.float()), operands, settings)


def test_inputs_follow_their_seed_and_padding_is_nan():
    first, again, other = (make_inputs(small(ragged="padded"), "cpu", seed=seed)[0] for seed in (1, 1, 2))
    assert first.v[0, :, first.kv_lengths[0] :].isnan().all()
    assert torch.equal(first.v.nan_to_num(), again.v.nan_to_num())
    assert not torch.equal(first.v.nan_to_num(), other.v.nan_to_num())


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", ["normal", "uniform", "peaked"])
def test_an_output_two_percent_too_large_fails(dtype, kind):
    operands, settings = make_inputs(small(seq=64, kv_seq=257, dtype=dtype), "cpu", kind)
    with pytest.raises(AssertionError, match=r"out\[\d+, \d+, \d+, \d+\] is"):
        assert_right((reference(operands, settings).out * 1.02).to(operands.v.dtype), operands, settings)


@pytest.mark.parametrize("value", [math.nan, math.inf, 7.0])
def test_one_wrong_element_is_named(value):
    operands, settings = make_inputs(small(), "cpu")
    out, lse = reference(operands, settings)
    bad_out, bad_lse = out.half(), lse.float()
    bad_out[2, 1, 5, 3] = bad_lse[1, 3, 8] = value
    with pytest.raises(AssertionError, match=r"out\[2, 1, 5, 3\]"):
        assert_right(bad_out, operands, settings)
    with pytest.raises(AssertionError, match=r"lse\[1, 3, 8\]"):
        assert_right((out.half(), bad_lse), operands, settings)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_calls_give_nothing_or_zeros(batch, queries, keys):
    q, k = torch.ones(batch, 2, queries, 8).half(), torch.ones(batch, 2, keys, 8).half()
    assert not reference(Operands(q, k, k), Settings(scale=1.0)).out.any()
    assert_right(torch.zeros_like(q), Operands(q, k, k), Settings(scale=1.0))


def test_a_sample_of_a_large_call_meets_every_head_tile_and_edge():
    q = torch.zeros(1).half().expand(16, 12, 1024, 64)
    formula = Formula(Operands(q, q, q), Settings(scale=1.0))
    rows = sample_rows(formula, 2**25, seed=0)
    assert rows.row.numel() * 1024 <= 2**25
    assert len(set(zip(rows.entry.flatten().tolist(), rows.head.flatten().tolist(), strict=True))) == 16 * 12
    assert all(set(range(64)) == {row // 16 for row in head} and {0, 1023} <= set(head) for head in rows.row.tolist())
    assert sample_rows(formula, 2**28, seed=0) is None


def test_no_temporary_of_the_reference_grows_with_the_product_of_the_lengths(monkeypatch):
    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    operands, settings = make_inputs(Problem.of(batch=1, heads=2, seq=1024, dim=8, causal=True, alibi=True), "cpu")
    monkeypatch.setitem(reference_module.CHUNK, "cpu", 2**15)
    sizes = []
    with Sizes():
        reference(operands, settings)
    assert max(sizes) == 2**15


@pytest.mark.parametrize("hidden", [0.1, 0.4, 0.8])
@pytest.mark.parametrize("axes", ["k", "bk", "q", "qk", "bqk", "bhqk"])
def test_a_mask_hides_its_share_in_whole_stretches(axes, hidden):
    problem = small(seq=200, kv_seq=200, mask="additive", mask_axes=axes, mask_hidden=hidden)
    visible = make_inputs(problem, "cpu")[0].mask.isfinite()
    assert [size > 1 for size in visible.shape] == [axis in axes for axis in "bhqk"]
    assert 1 - visible.double().mean() == pytest.approx(hidden, abs=0.011)
    assert (visible.diff().sum(-1) <= 2).all()
