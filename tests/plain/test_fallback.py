"""The fallback's guards, against a back end with the faults that real ones have, and its memory."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tunekit
from tests.support.checks import assert_right
from tests.support.serving import Server, assert_attention, attend_and_check
from tunekit.runtime import cudnn_faults, fallback
from tunekit.runtime.inputs.mask_plan import plan_in_torch
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.policy import KERNEL_DEVICES
from tunekit.select.forms import reach
from tunekit.table import Table


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pytorch(request):
    """The fallback, also for the calls that a family's default config would take."""
    devices = set(KERNEL_DEVICES)
    KERNEL_DEVICES.clear()
    tunekit.use_table(Table())
    yield Server(request.param, None)
    KERNEL_DEVICES.update(devices)
    tunekit.use_table(Table())


@pytest.fixture
def faulty_sdpa(monkeypatch):
    def sdpa(q, k, v, mask, dropout_p, causal, scale, enable_gqa):
        assert all(x is None or (x.numel() and x.data_ptr() % 16 == 0) for x in (q, k, v, mask))
        scores = q.float() @ k.float().mT
        if causal:
            scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
        scores = scores * scale
        if mask is not None:
            scores = scores + (torch.where(mask, 0, -65504.0) if mask.dtype == torch.bool else mask)
            if torch.is_grad_enabled() and mask.requires_grad:
                assert q.requires_grad or k.requires_grad or v.requires_grad
        scores = scores * math.log2(math.e) * math.log(2)  # which takes the lowest finite value to -inf
        blind = (scores == -math.inf).all(-1, keepdim=True)
        return (scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v.float()).to(v.dtype)

    monkeypatch.setattr(fallback, "sdpa", sdpa)


def test_no_input_that_back_ends_get_wrong_reaches_one(faulty_sdpa):
    q, k, v = torch.randn(3, 1, 1, 8, 16).half()
    mask = torch.ones(8, 8, dtype=torch.bool).tril(-4)
    attend_and_check(q, k, v, mask)
    attend_and_check(q, k, v, mask.half().log())
    attend_and_check(q, k, v, is_causal=True, scale=0.0)
    attend_and_check(q, k, v, is_causal=True, scale=-0.125)
    attend_and_check(q, k[:, :, :0], v[:, :, :0])
    attend_and_check(q, k, v)
    attend_and_check(torch.randn(129).half()[1:].view_as(q), k, v)
    attend_and_check(q, k, v, torch.randn(65).half()[1:].view(8, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("heads", [1, 2])
def test_a_row_of_huge_negative_mask_values_averages_the_keys_at_its_top(faulty_sdpa, dtype, heads):
    q, k, v = torch.randn(3, 2, 2, 8, 16).to(dtype)
    mask = torch.randn(8, 8).to(dtype)
    mask[:3], mask[3] = torch.finfo(dtype).min, -math.inf
    mask[1, 4:], mask[2, :2] = -math.inf, -1e20
    out = tunekit.attention(q, k, v, mask.repeat(heads, 1, 1))
    for row, keys in enumerate((8, 4, 2)):
        torch.testing.assert_close(out[:, :, row], v[:, :, :keys].mean(2))
    assert not out[:, :, 3].any()
    assert_attention(out[:, :, 4:], q[:, :, 4:], k, v, mask[4:])


def test_fp64_keeps_its_scores_beside_a_huge_mask_value():
    q, k, v = torch.randn(3, 1, 2, 8, 16, dtype=torch.float64)
    wanted = tunekit.attention(q, k, v)
    torch.testing.assert_close(tunekit.attention(q, k, v, q.new_full((8, 8), -1e10)), wanted, atol=1e-4, rtol=0)
    lowest = q.new_full((8, 8), torch.finfo(q.dtype).min)
    torch.testing.assert_close(tunekit.attention(q, k, v, lowest), v.mean(2, keepdim=True).expand_as(v))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_masked_result_is_laid_out_as_sdpas(gradients):
    x = torch.randn(2, 8, 4, 16, requires_grad=gradients).transpose(1, 2)
    mask = torch.randn(2, 4, 8, 8)
    with torch.set_grad_enabled(gradients):
        for hiding in (mask, mask > 0):
            assert tunekit.attention(x, x, x, hiding).stride() == fallback.sdpa(x, x, x, hiding).stride() == x.stride()


def test_a_mask_alone_gets_its_gradient(faulty_sdpa):
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    mask = torch.randn(8, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(tunekit.attention(q, k, v, mask).sum(), mask)
    (wanted,) = torch.autograd.grad(((q @ k.mT / 4 + mask).softmax(-1) @ v).sum(), mask)
    torch.testing.assert_close(gradient, wanted)


def test_a_row_with_no_key_spreads_no_nan_into_gradients(faulty_sdpa):
    x = torch.randn(3, 1, 1, 8, 16, dtype=torch.float32, requires_grad=True)
    mask = torch.ones(8, 8, dtype=torch.bool).tril(-4)
    for hiding in (mask, mask.float().log()):
        (gradient,) = torch.autograd.grad(tunekit.attention(*x, hiding).sum(), x)
        (wanted,) = torch.autograd.grad(tunekit.attention(x[0, :, :, 4:], x[1], x[2], hiding[4:]).sum(), x)
        torch.testing.assert_close(gradient, wanted)


@pytest.mark.parametrize("extra", [{}, {"softcap": 3.0, "alibi_slopes": torch.tensor([0.5, 0.1]), "return_lse": True}])
def test_gradients_of_the_features_are_right_across_blocks(monkeypatch, extra):
    monkeypatch.setattr(fallback, "BLOCK_SCORES", 40)
    arguments = {"window_size": (2, 1), "kv_lengths": torch.tensor([5, 2]), "align": "bottom_right", "enable_gqa": True}

    def function(q, k, v):
        result = tunekit.attention(q, k, v, **arguments, **extra)
        return result[0] if extra else result

    tensors = [torch.randn(2, heads, 5, 2, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)


def test_memory_is_bounded_by_the_block(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(fallback, "BLOCK_SCORES", 2**14)
    q, k, v = torch.randn(3, 1, 2, 500, 8).half()
    arguments = {"is_causal": True, "softcap": 5.0, "return_lse": True, "attn_mask": torch.rand(500) > 0.1}
    with Largest() as largest:
        result = tunekit.attention(q, k, v, **arguments)
    assert_attention(result, q, k, v, **arguments)
    assert 0 < largest.elements <= 2**14


def test_only_limits_that_hide_nothing_are_dropped():
    def seen(causal, left, right, align, queries, keys):
        right, first = 0 if causal else right, 0 if align == "top_left" else keys - queries
        offsets = (j - i - first for i in range(queries) for j in range(keys))
        return [(left is None or ahead >= -left) and (right is None or ahead <= right) for ahead in offsets]

    sides, lengths = (None, 0, 1, 2, 3), range(1, 5)
    for *limits, align, seq, kv_seq in itertools.product(
        (False, True), sides, sides, ("top_left", "bottom_right"), lengths, lengths
    ):
        kept = reach(*limits, align, seq, kv_seq)
        for queries, keys in itertools.product(range(1, seq + 1), range(1, kv_seq + 1)):
            assert seen(*kept, align, queries, keys) == seen(*limits, align, queries, keys)
        assert (kept == (False, None, None)) == all(seen(*limits, align, seq, kv_seq))


def test_a_mask_that_comes_with_its_plan_still_goes_to_sdpa(monkeypatch):
    monkeypatch.setattr(fallback, "_in_blocks", None)
    (q, k, v), mask = torch.randn(3, 1, 2, 8, 16).half(), torch.rand(1, 1, 8, 8) > 0.3
    out = fallback.fallback(Operands(q, k, v, mask, mask_plan=plan_in_torch(mask)), Settings(scale=0.25))
    assert_attention(out, q, k, v, mask)


def upstream_gradients(out):
    """Contiguous, token-major, misaligned and broadcast."""
    d_out = torch.randn_like(out, memory_format=torch.contiguous_format)
    misaligned = d_out.new_empty(d_out.numel() + 1)[1:].view_as(d_out).copy_(d_out)
    return d_out, d_out.transpose(1, 2).contiguous().transpose(1, 2), misaligned, d_out[:1, :1].expand_as(d_out)


@pytest.mark.parametrize("extra", [{}, {"is_causal": True, "scale": -1.0}, {"window_size": (2, 0)}], ids=str)
@pytest.mark.parametrize("token_major", [False, True])
def test_a_back_end_gets_every_upstream_gradient_in_one_layout(monkeypatch, extra, token_major):
    seen, real = [], fallback.sdpa

    def sdpa(*args, **kwargs):
        out = real(*args, **kwargs)
        strides = out.stride()
        out.grad_fn.register_prehook(lambda d: seen.append(d[0].stride() == strides and d[0].data_ptr() % 16 == 0))
        return out

    monkeypatch.setattr(fallback, "sdpa", sdpa)
    x = torch.randn(2, 6, 6, 16, requires_grad=True)
    x = x.transpose(1, 2) if token_major else x
    for d_out in upstream_gradients(x):
        torch.autograd.grad(tunekit.attention(x, x, x, **extra), x, d_out)
    assert seen == [True] * 4


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("shape", "keys", "causal"), [((8, 8, 16, 64), 16, True), ((1, 32, 2, 160), 383, False)])
def test_gradients_are_right_for_upstream_gradients_of_each_layout_in_turn(pytorch, shape, keys, causal, compiled):
    torch.compiler.reset()
    q, k, v = (x.requires_grad_() for x in pytorch.qkv(*shape, keys=keys, dtype=torch.bfloat16))
    attend = torch.compile(tunekit.attention, backend="aot_eager", fullgraph=True) if compiled else tunekit.attention
    for d_out in upstream_gradients(q):
        out = attend(q, k, v, is_causal=causal)
        operands = Operands(q.detach(), k.detach(), v.detach(), saved_out=out.detach(), d_out=d_out)
        assert_right(torch.autograd.grad(out, (q, k, v), d_out), operands, Settings(0.0, causal, shape[-1] ** -0.5))


def left_padded_mask(hidden, heads, device):
    """Causal, for 5 and 0 tokens of padding. The first rows of the first entry see no key."""
    place = torch.arange(24, device=device)
    visible = (place <= place[:, None]) & (place >= torch.tensor([5, 0], device=device).view(2, 1, 1, 1))
    bias = torch.randn(2, heads, 24, 24, generator=torch.Generator().manual_seed(1)).to(device)
    return torch.where(visible, bias, hidden).bfloat16()


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.bfloat16).min, -1e5])
@pytest.mark.parametrize("mask_heads", [1, 4])
@pytest.mark.parametrize("way", ["eager", "learned", "lse", "lengths", "compiled"])
def test_rows_that_huge_numbers_hide_have_the_gradients_of_eager_fp32(pytorch, hidden, mask_heads, way):
    tensors = pytorch.tensors((2, 4, 24, 32), (2, 2, 24, 32), (2, 2, 24, 32), dtype=torch.bfloat16)
    tensors.append(left_padded_mask(hidden, mask_heads, pytorch.device))
    leaves = [x.requires_grad_() for x in tensors[: 4 if way == "learned" else 3]]
    (d_out,) = pytorch.tensors((2, 4, 24, 32), seed=2, dtype=torch.bfloat16)

    q, k, v, mask = (x.float() for x in tensors)
    scores = q @ k.repeat_interleave(2, 1).mT * 32**-0.5 + mask
    wanted = scores.softmax(-1) @ v.repeat_interleave(2, 1)
    loss = (wanted * d_out).sum() + (way == "lse") * (scores.softmax(-1).detach() * scores).sum()

    extra = {"lse": {"return_lse": True}, "lengths": {"kv_lengths": torch.full((2,), 24, device=pytorch.device)}}
    attend = partial(tunekit.attention, enable_gqa=True, **extra.get(way, {}))
    if way == "compiled":
        torch.compiler.reset()
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    out, lse = attend(*tensors) if way == "lse" else (attend(*tensors), torch.zeros(()))
    found = out, *torch.autograd.grad((out * d_out).sum() + lse.sum(), leaves)
    for ours, theirs in zip(found, (wanted, *torch.autograd.grad(loss, leaves)), strict=True):
        assert (ours - theirs).abs().max() < 0.02 * theirs.abs().max()


def test_deterministic_gradients_repeat_bit_for_bit(pytorch, monkeypatch):
    monkeypatch.setattr(fallback, "sdpa", None)
    tensors = [x.requires_grad_() for x in pytorch.qkv(1, 2, 600, 16, dtype=torch.float32)]
    first, second = (
        torch.autograd.grad(tunekit.attention(*tensors, deterministic=True).square().sum(), tensors) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


def packed_step(tensors, offsets, longest):
    """The output and the gradients. The loss leaves out NaN, as one over the good sequences would."""
    offsets = torch.tensor(offsets, dtype=torch.int32, device=tensors[0].device)
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = tunekit.attention_varlen(*leaves, offsets, offsets, longest, longest, is_causal=True)
    return out, *torch.autograd.grad(out.nan_to_num().sum(), leaves)


def test_rows_of_no_sequence_are_zero_in_both_passes(pytorch):
    tensors = pytorch.qkv(20, 2, 16)
    for tensor in tensors:
        tensor[:2] = tensor[15:] = math.nan
    for result in packed_step(tensors, [2, 9, 15], 7):
        assert result[2:15].isfinite().all() and not result[:2].any() and not result[15:].any()


@pytest.mark.parametrize(
    "offsets", [[0, 5, 14, 20], [0, 5, 99, 14, 20], [0, 5, -3, 14, 20], [0, 5, 2, 14, 20]], ids=str
)
def test_a_sequence_with_bad_offsets_gives_nan_and_the_others_stay_right(pytorch, offsets):
    tensors = pytorch.qkv(20, 2, 16)
    for found, right in zip(packed_step(tensors, offsets, 6), packed_step(tensors, [0, 5, 10, 14, 20], 6), strict=True):
        right.detach()[5:14].fill_(math.nan)
        torch.testing.assert_close(found, right, equal_nan=True)


@pytest.mark.parametrize(("pages", "keys"), [([2, -1], 5), ([6, 3], 5), ([2, 3], 9)])
def test_a_request_with_a_bad_page_or_length_gives_nan_and_the_others_stay_right(pytorch, pages, keys):
    q, k, v = pytorch.tensors((2, 1, 2, 16), (6, 4, 2, 16), (6, 4, 2, 16))
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=q.device) for x in ([[1, -1], pages], [3, keys]))
    out = tunekit.attention_paged(q, k, v, table, lengths)
    assert out[1].isnan().all()
    assert_attention(*(x.transpose(1, 2) for x in (out[:1], q[:1], k[1:2, :3], v[1:2, :3])))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("queries", "causal", "masked"), [(20, False, False), (20, False, True), (70, True, False)])
def test_cudnn_never_trains_on_half_a_tile_of_keys(pytorch, monkeypatch, queries, causal, masked, compiled):
    if pytorch.device == "cpu":
        monkeypatch.setattr(cudnn_faults, "may_serve", lambda q, v: True)
    q, k, v = pytorch.qkv(2, 2, queries, 64, keys=64)
    q[..., 0], k[..., 0] = 32, -30  # every score is near -120
    mask = torch.ones(queries, 64, dtype=torch.bool, device=q.device).tril(8) if masked else None
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    torch.compiler.reset()
    attend = torch.compile(tunekit.attention, fullgraph=True, backend="aot_eager") if compiled else tunekit.attention
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        out = attend(*leaves, mask, is_causal=causal)
    assert (2, 2, 72, 64) in saved
    operands = Operands(q.detach(), k.detach(), v.detach(), mask)
    settings = Settings(is_causal=causal, scale=0.125)
    assert_right(out, operands, settings)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, leaves, torch.ones_like(out)))


@pytest.mark.parametrize("keys", [24, 64])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("learns_v", [False, True])
@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_dropout_is_the_same_whether_or_not_a_bias_needs_its_gradient(pytorch, keys, kv_heads, learns_v, way):
    """A reentrant checkpoint runs the call both ways. With V the identity, the output is the weights."""
    q, k, _ = pytorch.qkv(2, 4, 9, keys, keys=keys)
    k = k[:, :kv_heads]
    v = torch.eye(keys).to(k).expand_as(k).clone().requires_grad_(learns_v)
    table = q.new_zeros(9, keys, requires_grad=True)
    torch.compiler.reset()
    attend = tunekit.attention if way == "eager" else torch.compile(tunekit.attention, fullgraph=True, backend=way)
    dropped = []
    for gradients in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(gradients):
            out = attend(q / 4, k, v, table * 2, dropout_p=0.25, enable_gqa=True)
        dropped.append(out == 0)
    assert dropped[0].any() and torch.equal(*dropped)
    out.square().sum().backward()
    assert table.grad.any() and table.grad.isfinite().all()
