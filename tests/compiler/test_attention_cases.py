"""Inputs that other attention kernels get wrong, through the public API, on everything that can serve a call."""

import math

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tests.support.serving import assert_attention, attend_and_check
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings


@pytest.mark.parametrize("additive", [False, True])
def test_rows_that_a_mask_hides_wholly_are_zero(server, additive):
    q, k, v = server.qkv(1, 1, 8, 64)
    mask = (torch.arange(8, device=server.device) < 4)[:, None].repeat(1, 8)
    if additive:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    assert not attend_and_check(q, k, v, mask)[:, :, 4:].any()
    server.assert_served()


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_causal_with_unequal_lengths(server, align):
    for queries, keys in [(2, 5), (5, 2), (1, 300), (130, 300)]:
        attend_and_check(*server.qkv(1, 1, queries, 64, keys=keys), is_causal=True, align=align)
    server.assert_served()


def test_huge_equal_scores_do_not_overflow(server):
    q = torch.full((1, 1, 128, 128), 133120, dtype=torch.bfloat16, device=server.device)
    assert torch.equal(tunekit.attention(q, q, q), q)
    server.assert_served()


def test_very_low_equal_scores_give_the_mean_of_v(server):
    q, k, v = server.qkv(1, 1, 16, 128, keys=256, dtype=torch.bfloat16)
    out = attend_and_check(q.fill_(64), k.fill_(-128), v)
    torch.testing.assert_close(out, v.float().mean(2, keepdim=True).expand_as(out).bfloat16(), atol=2e-3, rtol=0)
    server.assert_served()


def test_causal_with_a_scale_of_zero_or_less(server):
    q, k, v = server.qkv(1, 2, 130, 64)
    running_mean = v.float().cumsum(2) / torch.arange(1, 131, device=v.device)[:, None]
    torch.testing.assert_close(attend_and_check(q, k, v, is_causal=True, scale=0), running_mean.half())
    assert_attention(tunekit.attention(q, k, v, is_causal=True, scale=-0.125), -q, k, v, is_causal=True, scale=0.125)
    server.assert_served()


def test_lengths_off_the_tiles_with_rising_scores(server):
    for length in (1, 15, 63, 65, 127, 129, 4095):
        q, k, v = server.qkv(1, 1, length if server.device == "cuda" else min(length, 65), 64, keys=length)
        rising = torch.linspace(0, 2, length, device=k.device)[:, None]
        attend_and_check(q.abs(), (k / 8 + rising).half(), v)
    server.assert_served()


@pytest.mark.parametrize(("dim", "v_dim"), [*((d, d) for d in (1, 8, 40, 63, 72, 80, 96, 256, 512)), (128, 512)])
def test_any_head_dim(server, dim, v_dim):
    attend_and_check(*server.tensors((1, 1, 33, dim), (1, 1, 70, dim), (1, 1, 70, v_dim)))
    server.assert_served()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_inputs_give_an_empty_result_or_zeros(server, batch, queries, keys):
    q, k, v = server.qkv(batch, 2, queries, 64, keys=keys)
    out, lse = tunekit.attention(q, k, v, is_causal=True, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(tunekit.attention(q, k, v), torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:3], -math.inf, device=q.device))


def test_one_query_head_broadcasts_to_no_heads(server):
    q, k = server.tensors((2, 1, 8, 64), (2, 0, 8, 64))
    assert tunekit.attention(q, k, k).shape == (2, 0, 8, 64)


def test_packed_sequences_without_keys_give_zeros(server):
    q, k, v = server.tensors((6, 2, 64), (4, 2, 64), (4, 2, 64))
    offsets = torch.tensor([[0, 1, 3, 4, 6], [0, 0, 2, 2, 4]], dtype=torch.int32, device=server.device)
    out = tunekit.attention_varlen(q, k, v, *offsets, 2, 2)
    assert not out[[0, 3]].any()
    operands = Operands(q, k, v, q_lengths=offsets[0], kv_lengths=offsets[1])
    assert_right(out, operands, Settings(scale=1 / 8, align="bottom_right", max_seqlens=(2, 2)))
    server.assert_served()
    assert torch.equal(tunekit.attention_varlen(q, k[:0], v[:0], offsets[0], offsets[1] * 0, 2, 0), q * 0)
    assert tunekit.attention_varlen(q[:0], k[:0], v[:0], *offsets[:, :1], 0, 0).shape == (0, 2, 64)


def test_offsets_beyond_32_bits(server):
    q, dense_k, v = server.qkv(1, 1, 129, 64)
    k = torch.empty_strided(dense_k.shape, (0, 0, 2**24, 1), dtype=q.dtype, device=q.device).copy_(dense_k)
    assert_attention(tunekit.attention(q, k, v), q, dense_k, v)
    server.assert_served()


@pytest.mark.parametrize("shape", [(65536, 8, 4, 64), (1, 65536, 4, 64)])
def test_more_batch_entries_or_heads_than_a_grid_axis_holds(gpu_server, shape):
    q, k, v = torch.randn(3, *shape, dtype=torch.float16, device="cuda")
    out = tunekit.attention(q, k, v)
    for end in (slice(None, 64), slice(-64, None)):
        assert_attention(*(tensor[end, end] for tensor in (out, q, k, v)))
    assert out.isfinite().all()
    gpu_server.assert_served()


@pytest.mark.parametrize(
    ("q_axes", "k_axes", "v_axes", "grouped"),
    [
        ((2, 4), (2, 1), (2, 1), False),
        ((1, 8), (1, 2), (1, 2), True),
        ((1, 4), (1, 2), (1, 1), True),
        ((2, 1), (1, 2), (2, 2), False),
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 2, 2), (2, 1, 2), (2,), False),
    ],
)
def test_broadcasting_is_sdpas(server, q_axes, k_axes, v_axes, grouped):
    q, k, v = server.tensors((*q_axes, 9, 64), (*k_axes, 17, 64), (*v_axes, 17, 64))
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(x.cpu().double() for x in (q, k, v)), enable_gqa=grouped
    )
    torch.testing.assert_close(
        tunekit.attention(q, k, v, enable_gqa=grouped).cpu(), wanted.half(), atol=1e-3, rtol=2e-3
    )
    server.assert_served()


def test_keys_and_values_with_a_stride_of_zero(server):
    q, k, v = server.tensors((2, 2, 9, 64), (1, 1, 17, 64), (2, 1, 1, 64))
    attend_and_check(q, k.expand(2, 2, 17, 64), v.expand(2, 2, 17, 64))
    server.assert_served()


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((2, 2, 9, 64), (0, 64, 128, 1)), ((1, 4, 1, 64), (64, 0, 1, 1)), ((1, 1, 3, 64), (1, 1, 0, 1))],
)
def test_queries_with_a_stride_of_zero(server, shape, strides):
    memory, k, v = server.tensors((2048,), (*shape[:2], 17, 64), (*shape[:2], 17, 64))
    for _ in range(2):
        attend_and_check(memory.as_strided(shape, strides), k, v)
    server.assert_served()


def test_one_shape_in_several_layouts(server):
    q, k, v = server.qkv(2, 2, 33, 64)
    transposed = v.transpose(1, 2).contiguous().transpose(1, 2)
    spaced = v.repeat_interleave(2, -1)[..., ::2]
    odd_rows = torch.nn.functional.pad(v, (0, 1))[..., :64]
    for value in (v, transposed, spaced, odd_rows) * 2:
        assert_attention(tunekit.attention(q, k, value), q, k, v)
    server.assert_served()


@pytest.mark.parametrize("masked", [False, True])
def test_views_that_start_inside_a_buffer(server, masked):
    tensors = server.qkv(1, 2, 32, 64) + (server.tensors((1, 2, 32, 32)) if masked else [])
    wanted = attend_and_check(*tensors)
    for start in (1, 2, 3):
        for index, tensor in enumerate(tensors):
            view = tensor.new_empty(start + tensor.numel())[start:].view_as(tensor).copy_(tensor)
            assert torch.equal(tunekit.attention(*tensors[:index], view, *tensors[index + 1 :]), wanted)
    server.assert_served()


def test_torchs_causal_bias_is_understood(server):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = server.qkv(1, 1, 3, 64, keys=9)
    for bias, align in ((causal_lower_right, "bottom_right"), (causal_upper_left, "top_left")):
        assert_attention(tunekit.attention(q, k, v, bias(3, 9)), q, k, v, is_causal=True, align=align)
    server.assert_served()
