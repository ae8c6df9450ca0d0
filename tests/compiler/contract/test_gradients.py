"""What every backward family must give for dQ, dK and dV."""

import pytest
import torch

from tests.support.contract import BACKWARD_EVERYWHERE, named
from tunekit.runtime.fallback import SCORES_VANISH
from tunekit.tuning.check.dropout import kept
from tunekit.tuning.check.inputs import with_saved_results

pytestmark = pytest.mark.parametrize("kernel", BACKWARD_EVERYWHERE, indirect=True)


def test_scores_far_below_zero_do_not_overflow_in_a_tiles_padding(kernel):
    gradients = kernel.check(*kernel.inputs(seq=20, kv_seq=192, variations=["low_scores"]))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_scores_in_the_hundreds(kernel):
    operands, settings = kernel.inputs(seq=40, kv_seq=192, dtype="bf16")
    operands.q.mul_(16)
    operands.k.mul_(16)
    gradients = kernel.check(with_saved_results(operands, settings), settings)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_empty_sequences_and_stray_rows_get_zeros(kernel):
    operands, settings = kernel.inputs(batch=None, requests="1x0/4 1x5/0 1x7/1", variations=["spare_rows"])
    dq, dk, dv = kernel.check(operands, settings)
    assert len(dq) > 12 and not dq[:5].any() and not dq[12:].any()
    assert not dk[:4].any() and not dk[5:].any()
    assert not dv[:4].any() and dv[4].all() and not dv[5:].any()


def test_padding_that_holds_nan_gets_zeros(kernel):
    operands, settings = kernel.inputs(batch=None, requests="1x3/70 1x66/5", ragged="padded")
    assert operands.q.isnan().any() and operands.k.isnan().any()
    dq, dk, dv = kernel.check(operands, settings)
    assert not dq[0, :, 3:].any() and not dk[1, :, 5:].any() and not dv[1, :, 5:].any()


def test_the_gradient_of_the_lse_alone_is_the_weighted_keys(kernel):
    operands, settings = kernel.inputs(seq=20, kv_seq=150)
    operands = operands._replace(d_out=operands.d_out * 0, d_lse=torch.ones_like(operands.saved_lse))
    dq, _, dv = kernel.check(operands, settings)
    q, k = operands.q.float(), operands.k.float()
    weights = (settings.scale * q @ k.mT).softmax(-1)
    torch.testing.assert_close(dq.float(), settings.scale * weights @ k, atol=2e-4, rtol=2e-3)
    assert not dv.any()


def test_the_strides_of_the_outputs_gradient_change_no_bit(kernel):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=20, kv_seq=40, deterministic=True)
    transposed = operands.d_out.transpose(1, 2).contiguous().transpose(1, 2)
    broadcast = operands.d_out[:1, :1, :1].expand_as(operands.d_out)
    for d_out in (transposed, broadcast):
        strided, dense = (kernel.run(operands._replace(d_out=each), settings) for each in (d_out, d_out.contiguous()))
        assert all(map(torch.equal, strided, dense))


@pytest.mark.parametrize("knobs", [{"fold_heads": 1}, {"fold_heads": 2}, {"fold_heads": 3}], ids=named)
@pytest.mark.parametrize("dim", [64, 128])
def test_keys_and_values_get_the_sum_over_their_group(kernel, dim, knobs):
    kernel.check(*kernel.inputs(heads=6, kv_heads=2, seq=30, kv_seq=50, dim=dim), **knobs)


@pytest.mark.needs("family", "slice_columns")
@pytest.mark.parametrize(
    "flags",
    [
        {"dim": 512, "causal": True},
        {"dim": 264, "v_dim": 72, "ragged": "packed", "batch": 2, "dropout": 0.1, "softcap": 3.0},
        {"dim": 128, "mask": "additive", "mask_axes": "hqk", "dtype": "bf16"},
    ],
    ids=named,
)
def test_warps_may_share_the_columns_of_a_tile(kernel, flags):
    tiles = dict.fromkeys(["block_m", "block_n", "dq_block_m", "dq_block_n"], 16)
    inputs = kernel.inputs(heads=2, kv_heads=1, seq=21, kv_seq=37, **flags)
    kernel.check(*inputs, **tiles, warps=8, dq_warps=8, stages=2, slice_columns=True)


def test_keys_and_values_may_be_broadcast_over_the_batch(kernel):
    operands, settings = kernel.inputs(batch=2, heads=2, kv_heads=1, seq=20, kv_seq=30)
    operands = operands._replace(k=operands.k[:1].expand_as(operands.k), v=operands.v[:1].expand_as(operands.v))
    kernel.check(with_saved_results(operands, settings), settings)


def test_a_saturated_softcap_gives_zeros_at_hidden_keys(kernel):
    operands, settings = kernel.inputs(seq=20, kv_seq=70, causal=True, softcap=2.0)
    operands.q[..., 0] = 20
    operands.k[..., 0] = 20
    dq, dk, dv = kernel.check(with_saved_results(operands, settings), settings)
    assert dq.isfinite().all() and not dk[..., 20:, :].any() and not dv[..., 20:, :].any()


@pytest.mark.needs("dropout")
def test_the_defined_weights_are_dropped(kernel):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=64, kv_seq=128, dropout=0.25)
    operands.q.zero_()
    operands.d_out.copy_(torch.eye(64))
    _, _, dv = kernel.run(with_saved_results(operands, settings), settings)
    weights = dv.mT
    indices = torch.meshgrid(*(torch.arange(size, device=kernel.device) for size in weights.shape), indexing="ij")
    torch.testing.assert_close(weights, (kept(operands.dropout_seed, 0.25, *indices) / (128 * 0.75)).to(weights))


@pytest.mark.needs("family")
def test_a_second_run_on_the_same_buffers_does_not_add_to_the_first(kernel):
    operands, settings = kernel.inputs(heads=2, kv_heads=1, seq=20, kv_seq=400)
    plan = kernel.plan(operands, settings, fold_heads=1)
    results = [result.empty(kernel.device) for result in plan.results]
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=kernel.device)
    plan.into(results, operands, workspace)
    first = [result.clone() for result in results]
    plan.into(results, operands, workspace)
    torch.testing.assert_close(results, first)


@pytest.mark.parametrize("hiding", [-65504.0, -1e9])
def test_a_finite_mask_hides_blocks_from_rows_that_see_another_key(kernel, hiding):
    operands, settings = kernel.inputs(batch=2, seq=140, kv_seq=400, dtype="bf16", mask="additive")
    mask = operands.mask.new_zeros(2, 1, 140, 400)
    mask[0, ..., 100:], mask[1, ..., :270] = hiding, hiding
    kernel.check(with_saved_results(operands._replace(mask=mask), settings), settings)


@pytest.mark.parametrize("mask", ["additive", "additive_fp32"])
@pytest.mark.parametrize("shape", [(2, 2, 21), (1, 2, 21), (2, 1, 1), (1, 1, 1)], ids=str)
def test_a_bias_may_lie_anywhere_among_nan(kernel, shape, mask):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=21, kv_seq=67, mask=mask)
    bias = torch.randn(*shape, 67, generator=torch.Generator().manual_seed(0)).to(operands.mask)
    operands = with_saved_results(operands._replace(mask=bias), settings)
    for row_length, keys in ((72, slice(67)), (72, slice(1, 68)), (69, slice(67)), (134, slice(0, None, 2))):
        view = bias.new_full((*shape, row_length), torch.nan)[..., keys]
        kernel.check(operands._replace(mask=view.copy_(bias)), settings)


def eager_gradients(operands, settings):
    """By autograd in fp32, where a huge bias swamps the scores that it is added to."""
    q, k, v = (tensor.float().requires_grad_() for tensor in operands[:3])
    scores = q @ k.mT * settings.scale
    if settings.softcap:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    scores = scores + operands.mask.float()
    if settings.is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.autograd.grad(scores.softmax(-1) @ v, (q, k, v), operands.d_out.float())


@pytest.mark.parametrize(
    ("huge", "flags"),
    [
        (-1e9, {}),
        (torch.finfo(torch.bfloat16).min, {}),
        (-1e9, {"causal": True, "softcap": 3.0, "dim": 72}),
        (1e9, {}),
        (-1e6, {}),
    ],
    ids=named,
)
def test_rows_that_a_huge_bias_swamps_get_the_gradients_of_eager_attention(kernel, huge, flags):
    operands, settings = kernel.inputs(heads=2, seq=90, kv_seq=150, dtype="bf16", mask="additive", **flags)
    mask = operands.mask.new_zeros(1, 2, 90, 150)
    mask[..., :40] = huge  # left padding, whose own rows see nothing else
    mask[:, 0, :37], mask[:, 1, 70:] = huge, huge
    operands.d_out[:, :, 5:9] = 0
    operands = with_saved_results(operands._replace(mask=mask), settings)
    # Scores survive beside a smaller bias. Eager attention rounds them to it, and the fallback shifts the row instead.
    is_shifted = kernel.family is None and abs(huge) < SCORES_VANISH
    compared = operands._replace(mask=mask - mask.amax(-1, keepdim=True)) if is_shifted else operands
    for ours, eager in zip(kernel.run(operands, settings), eager_gradients(compared, settings), strict=True):
        assert (ours - eager).abs().max() < 0.02 * eager.abs().max()
