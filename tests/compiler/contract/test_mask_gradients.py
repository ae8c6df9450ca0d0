"""What every backward family must give for the gradient of an additive mask."""

import math

import pytest
import torch

from tests.support.checks import assert_right
from tests.support.contract import BACKWARD_EVERYWHERE, BACKWARD_ON_A_GPU, named
from tunekit.tuning.check.inputs import with_saved_results

everywhere = pytest.mark.parametrize("kernel", BACKWARD_EVERYWHERE, indirect=True)
on_a_gpu = pytest.mark.parametrize("kernel", BACKWARD_ON_A_GPU, indirect=True)
needs = pytest.mark.needs
MANY_FEATURES = {"causal": True, "align": "bottom_right", "alibi": True, "ragged": "padded", "dim": 48, "v_dim": 32}


def learned(kernel, axes, variations=(), **flags):
    usual = {"batch": 2, "heads": 2, "seq": 67, "kv_seq": 77, "dtype": "bf16", "mask": "additive"}
    return kernel.inputs(variations=variations, mask_axes=axes, mask_gradient=True, **usual | flags)


@everywhere
@pytest.mark.parametrize(
    "axes",
    [
        *("bhqk", "hqk", "bqk", "qk", "bhk", "bk", "hk", "k"),
        *(pytest.param(axes, marks=needs("keys_summed")) for axes in ("bhq", "q", "h", "one")),
    ],
)
def test_it_is_summed_over_the_axes_of_size_1(kernel, axes):
    operands, settings = learned(kernel, axes, ["lse_gradient"], kv_heads=1)
    *_, d_mask = kernel.check(operands, settings)
    assert d_mask.shape == operands.mask.shape


@everywhere
@pytest.mark.parametrize("axes", ["bhqk", "hqk"])
@pytest.mark.parametrize(("seq", "kv_seq"), [(1, 1), (1, 130), (130, 1), (49, 49), (64, 128)])
def test_any_lengths_and_strides(kernel, axes, seq, kv_seq):
    kernel.check(*learned(kernel, axes, ["lse_gradient", "transposed_mask", "gaps"], seq=seq, kv_seq=kv_seq))


@everywhere
def test_an_expanded_mask_gets_a_whole_gradient(kernel):
    operands, settings = learned(kernel, "k")
    *_, d_mask = kernel.check(operands._replace(mask=operands.mask.expand(2, 2, 67, 77)), settings)
    assert not torch.equal(d_mask[0], d_mask[1])


@everywhere
@pytest.mark.parametrize("axes", ["bhqk", "qk"])
def test_scores_that_the_mask_hides_get_zeros(kernel, axes):
    operands, settings = learned(kernel, axes, seq=140, kv_seq=300, batch=1)
    operands.mask[..., :130, 128:] = -math.inf
    operands.mask[..., 3, :] = -math.inf
    *_, d_mask = kernel.check(with_saved_results(operands, settings), settings)
    hidden = operands.mask == -math.inf
    assert not d_mask[hidden].any()
    if kernel.family or axes == "bhqk":  # PyTorch rounds each head's part before the sum, and two may then cancel
        assert d_mask[~hidden].all()


@everywhere
@pytest.mark.parametrize("axes", ["bhqk", "hqk", "bk"])
def test_scores_that_causality_and_lengths_hide_get_zeros(kernel, axes):
    longest = "1x351/401" if kernel.on_gpu else "1x80/130"
    sizes = {"requests": f"1x20/70 1x0/9 {longest}", "batch": None, "seq": None, "kv_seq": None}
    *_, d_mask = kernel.check(*learned(kernel, axes, ["lse_gradient"], **MANY_FEATURES | sizes))
    if "q" in axes:
        assert not d_mask.triu(51).any()
    if "b" in axes:
        assert not d_mask[0, ..., 70:].any() and not d_mask[1].any()


@everywhere
@pytest.mark.parametrize(
    "flags",
    [
        {"dropout": 0.2, "mask": "additive_fp32", "dtype": "fp16", "dim": 80, "window_left": 9, "window_right": 3},
        pytest.param({"softcap": 1.5, "deterministic": True}, marks=needs("learned_softcap", "ordered_mask_sum")),
    ],
    ids=named,
)
def test_with_other_features(kernel, flags):
    kernel.check(*learned(kernel, "hqk", seq=333 if kernel.on_gpu else 67, kv_seq=301, **flags))


@everywhere
def test_a_sink_reaches_it_through_the_lse(kernel):
    operands, settings = learned(kernel, "hqk", sinks=True)
    given = operands if kernel.family is None else operands._replace(sinks=None)
    assert_right(kernel.run(given, settings), operands, settings)


@everywhere
def test_rows_that_a_huge_bias_swamps_get_the_gradient_of_eager_attention(kernel):
    operands, settings = learned(kernel, "hqk")
    operands.mask[:, 0, :37] = -1e9
    operands = with_saved_results(operands, settings)
    q, k, v, mask = (tensor.float().requires_grad_() for tensor in operands[:4])
    out = (q @ k.mT * settings.scale + mask).softmax(-1) @ v
    (eager,) = torch.autograd.grad(out, mask, operands.d_out.float())
    errors = (kernel.run(operands, settings)[3] - eager).abs()
    assert (errors.amax(-1) < 0.05 * eager.abs().amax(-1)).all()


@on_a_gpu
@needs("family")
@pytest.mark.parametrize(("batch", "heads", "seq"), [(700, 4, 49), (8, 12, 577)])
def test_many_entries_share_a_bias_in_little_memory(kernel, batch, heads, seq):
    operands, settings = learned(kernel, "hqk", batch=batch, heads=heads, seq=seq, kv_seq=seq)
    kernel.check(operands, settings)
    frozen = kernel.plan(operands, settings._replace(mask_gradient=False))
    added = kernel.plan(operands, settings).workspace_bytes - frozen.workspace_bytes
    assert added < 8 * operands.mask.numel() + 2**24


@on_a_gpu
@needs("family")
@pytest.mark.parametrize("axes", ["bhqk", pytest.param("hqk", marks=needs("ordered_mask_sum"))])
def test_a_deterministic_one_repeats_bit_for_bit(kernel, axes):
    operands, settings = learned(kernel, axes, batch=40, heads=4, seq=197, kv_seq=197, deterministic=True)
    first = kernel.check(operands, settings)
    for _ in range(3):
        assert all(map(torch.equal, first, kernel.run(operands, settings)))
