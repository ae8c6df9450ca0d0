"""The reference's gradients against autograd, and the faults that their check catches."""

import math

import pytest
import torch

from tests.support.checks import assert_right
from tunekit.problem import Problem
from tunekit.tuning.check import check
from tunekit.tuning.check import reference as reference_module
from tunekit.tuning.check.check import expect
from tunekit.tuning.check.dropout import kept
from tunekit.tuning.check.gradients import gradients
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import Formula, Functions

FEATURES = [
    {"layout": "blhd", "v_dim": 8},
    {"causal": True, "align": "bottom_right", "kv_seq": 5, "softcap": 2.0, "dtype": "bf16"},
    {"ragged": "padded", "mask": "additive", "alibi": True, "window_left": 3},
    {"requests": "1x0/4 1x5/0 1x7/1 1x9/13", "batch": 4, "causal": True, "dropout": 0.3},
    {"sinks": True, "mask": "bool"},
    {"mask": "additive", "mask_axes": "hqk", "mask_gradient": True, "softcap": 2.0, "dropout": 0.3, "ragged": "padded"},
    {"mask": "additive", "mask_axes": "bq", "mask_gradient": True, "sinks": True},
]


def inputs(kind="normal", variations=(), **flags):
    sizes = {"batch": 3, "heads": 4, "kv_heads": 2, "seq": 9, "kv_seq": 13, "dim": 16}
    return make_inputs(Problem.of(**sizes | flags, backward=True), "cpu", kind, variations=variations)


def by_autograd(operands, settings):
    """Each sequence by itself. The formula gives only what it adds to the scores."""
    formula, leaves = Formula(operands, settings), [x.double().nan_to_num().requires_grad_() for x in operands[:3]]
    if settings.mask_gradient:
        leaves.append(operands.mask.double().requires_grad_())
        formula = Formula(operands._replace(mask=leaves[3]), settings)
    loss = 0
    for entry in range(formula.batch):

        def rows(tensor, start, count, entry=entry):
            whole = tensor[start[entry] :].transpose(0, 1) if formula.packed else tensor[entry]
            return whole[:, : count[entry]]

        q, d_out = (rows(x, formula.q_start, formula.queries) for x in (leaves[0], operands.d_out))
        k, v = (rows(x, formula.kv_start, formula.keys).repeat_interleave(formula.group, 0) for x in leaves[1:3])
        if not q.numel() * k.numel():
            continue
        scores = q @ k.mT * settings.scale
        if settings.softcap:
            scores = settings.softcap * torch.tanh(scores / settings.softcap)
        chosen = formula.rows(entry * formula.heads + torch.arange(formula.heads), torch.arange(q.shape[1]))
        bias = formula.biased(torch.zeros(*q.shape[:2], formula.kv_seq, dtype=torch.float64), chosen)
        sinks = torch.full([formula.heads], -1e4) if operands.sinks is None else operands.sinks
        scores = torch.cat([scores + bias[..., : k.shape[1]], sinks.view(-1, 1, 1).expand(-1, q.shape[1], 1)], -1)
        weights = scores.softmax(-1)[..., :-1]
        if settings.dropout_p:
            indices = (*(index[..., None] for index in chosen), torch.arange(k.shape[1]))
            weights = weights * kept(operands.dropout_seed, settings.dropout_p, *indices) / (1 - settings.dropout_p)
        loss += (weights @ v * d_out).sum() + (scores.logsumexp(-1) * operands.d_lse[formula.lse_index(chosen)]).sum()
    return torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("flags", FEATURES, ids=str)
def test_the_gradients_are_autograds_in_chunks_of_any_size_and_pass_when_rounded(flags, monkeypatch):
    operands, settings = inputs(variations=["spare_rows", "lse_gradient"], **flags)
    wanted = by_autograd(operands, settings)
    torch.testing.assert_close(tuple(gradients(Formula(operands, settings))), wanted, atol=1e-12, rtol=0)
    monkeypatch.setitem(reference_module.CHUNK, "cpu", 64)
    torch.testing.assert_close(tuple(gradients(Formula(operands, settings))), wanted, atol=1e-12, rtol=0)
    assert_right([gradient.to(operands.q.dtype) for gradient in wanted], operands, settings)


def test_a_users_functions_give_what_the_same_features_give():
    operands, settings = inputs(causal=True, softcap=2.0, alibi=True)
    slopes, seen = operands.alibi_slopes.double(), torch.ones(9, 13, dtype=torch.bool).tril()
    functions = Functions(
        lambda score, b, h, i, j: 2 * torch.tanh(score / 2) - slopes[h] * (i - j).abs(), lambda b, h, i, j: seen[i][j]
    )
    featured = Formula(operands, settings)
    plain = Formula(operands._replace(alibi_slopes=None), settings._replace(is_causal=False, softcap=None), functions)
    torch.testing.assert_close(plain.evaluate(plain.every_row()), featured.evaluate(plain.every_row()))
    torch.testing.assert_close(gradients(plain), gradients(featured))


def without_last_rows(operands):
    d_out = operands.d_out.clone()
    d_out[:, :, -3:] = 0
    return operands._replace(d_out=d_out)


def without_last_head(operands):
    return operands._replace(d_out=operands.d_out * torch.tensor([1, 1, 1, 0]).view(-1, 1, 1))


# What a faulty kernel would compute: the right gradients of other inputs.
FAULTS = {
    "leaves out D": lambda x, settings: (x._replace(saved_out=x.saved_out * 0), settings),
    "leaves out the LSE's gradient": lambda x, settings: (x._replace(d_lse=None), settings),
    "skips the last queries": lambda x, settings: (without_last_rows(x), settings),
    "skips one head of a group": lambda x, settings: (without_last_head(x), settings),
    "is 3% too large": lambda x, settings: (x._replace(d_out=x.d_out * 1.03), settings),
    "sees one key too many": lambda x, settings: (x, settings._replace(is_causal=False, window_size=(-1, 1))),
    "leaves out the cap": lambda x, settings: (x, settings._replace(softcap=None)),
    "drops other weights": lambda x, settings: (x._replace(dropout_seed=x.dropout_seed + 1), settings),
}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_check_catches_planted_faults(dtype):
    flags = {"batch": 1, "seq": 200, "kv_seq": 200, "causal": True, "softcap": 5.0, "dropout": 0.1, "dtype": dtype}
    operands, settings = inputs(variations=["lse_gradient"], **flags)
    expected = expect(operands, settings)

    def fault_of(*changed):
        return expected.judge(*gradients(Formula(*changed), ideal=True)).fault

    assert fault_of(operands, settings) is None
    assert [name for name, change in FAULTS.items() if not fault_of(*change(operands, settings))] == []


def test_a_packed_row_of_no_sequence_must_be_zero():
    operands, settings = inputs(variations=["spare_rows"], ragged="packed")
    dq, dk, dv = gradients(Formula(operands, settings), ideal=True)
    dk[-1, 1, 2] = math.nan
    with pytest.raises(AssertionError, match=rf"dk\[{len(dk) - 1}, 1, 2\] is nan, not 0"):
        assert_right((dq, dk, dv), operands, settings)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"ragged": "packed"},
        *({"mask": "additive", "mask_axes": axes, "mask_gradient": True} for axes in ("bhqk", "hqk", "bk")),
    ],
    ids=str,
)
def test_a_sample_of_groups_is_widened_to_a_disputed_element(flags, monkeypatch):
    monkeypatch.setattr(check, "SAMPLED_SCORES", 1)
    operands, settings = inputs(**flags)
    sample, results = expect(operands, settings, sample_seed=0), gradients(Formula(operands, settings), ideal=True)
    for wanted, result in zip(sample.wanted, results, strict=True):
        unseen = torch.ones_like(result, dtype=torch.bool).index_put_(wanted.rows, torch.tensor(False))
        place = tuple(unseen.nonzero()[-1].tolist())
        wrong = result.clone().index_put_(unseen.nonzero()[-1].unbind(), result.max() + 1)
        faulty = [wrong if each is result else each for each in results]
        assert sample.judge(*faulty).fault is None
        assert sample.widened([(wanted.name, place)]).judge(*faulty).fault.startswith(f"{wanted.name}{list(place)}")
