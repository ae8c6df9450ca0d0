"""The arguments that SDPA does not have, alone and together."""

import math
import random

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tests.support.serving import attend_and_check
from tunekit.problem import Problem
from tunekit.tuning.check.inputs import make_inputs


def test_a_window_keeps_its_edges(server):
    q, k, v = server.qkv(1, 1, 16, 64)
    v.copy_(torch.arange(16)[:, None])
    assert tunekit.attention(q * 0, k, v, window_size=(3, 0))[0, 0, 10, 0] == 8.5
    assert tunekit.attention(q * 0, k, v, window_size=[3, 2])[0, 0, 10, 0] == 9.5
    server.assert_served()


def test_a_window_that_hides_whole_tiles(server):
    assert attend_and_check(*server.qkv(1, 1, 600, 64), window_size=(9, 0)).isfinite().all()
    server.assert_served()


def test_the_lse_is_a_natural_log(server):
    q, k, v = server.qkv(1, 1, 4, 64, keys=256)
    _, lse = tunekit.attention(q * 0, k, v, return_lse=True)
    torch.testing.assert_close(lse, torch.full((1, 1, 4), math.log(256), device=q.device))
    server.assert_served()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
def test_masks_broadcast(server, dtype):
    q, k, v = server.qkv(2, 4, 32, 64)
    for mask in server.tensors((32, 32), (2, 1, 1, 32), (4, 32, 32), (32, 1), dtype=torch.float32):
        attend_and_check(q, k, v, mask > -1 if dtype == torch.bool else mask.to(dtype))
    server.assert_served()


def test_a_row_of_the_lowest_finite_mask_value_is_the_mean_of_v(server):
    q, k, v = server.qkv(1, 1, 32, 64, dtype=torch.bfloat16)
    mask = torch.zeros(32, 32, dtype=q.dtype, device=q.device)
    mask[5] = torch.finfo(q.dtype).min
    mean = v[0, 0].float().mean(0).bfloat16()
    torch.testing.assert_close(tunekit.attention(q, k, v, mask)[0, 0, 5], mean, atol=4e-3, rtol=0)
    server.assert_served()


def test_unused_cache_slots_may_hold_nan(server):
    q, k, v = server.qkv(4, 1, 3, 64, keys=128)
    lengths = torch.tensor([32, 64, 96, 48], dtype=torch.int32, device=q.device)
    clean = attend_and_check(q, k, v, kv_lengths=lengths)
    unused = (torch.arange(128, device=q.device) >= lengths[:, None])[:, None, :, None]
    q[1, 0, 2] = clean[1, 0, 2] = math.nan
    out = tunekit.attention(q, k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan), kv_lengths=lengths)
    torch.testing.assert_close(out, clean, atol=0, rtol=0, equal_nan=True)
    server.assert_served()


@pytest.mark.parametrize("qk_dtype", ["int8", "e4m3"])
def test_8_bit_queries_and_keys(server, qk_dtype):
    problem = Problem.of(batch=1, heads=4, kv_heads=2, seq=33, dim=56, qk_dtype=qk_dtype)
    operands, settings = make_inputs(problem, server.device)
    out = tunekit.attention(*operands[:3], enable_gqa=True, q_scale=operands.q_scale, k_scale=1 / 32)
    assert_right(out, operands._replace(k_scale=operands.k_scale.new_tensor([1 / 32])), settings)


def test_packed_sequences_with_every_feature(server):
    flags = {"causal": True, "window_left": 9, "alibi": True, "softcap": 4.0}
    problem = Problem.of(batch=3, heads=2, kv_heads=1, seq=40, kv_seq=70, dim=64, ragged="packed", **flags)
    o, settings = make_inputs(problem, server.device)
    arguments = {"is_causal": True, "window_size": (9, -1), "alibi_slopes": o.alibi_slopes, "softcap": 4.0}
    result = tunekit.attention_varlen(*o[:3], o.q_lengths, o.kv_lengths, 40, 70, return_lse=True, **arguments)
    assert_right(result, o, settings)
    server.assert_served()


# Each set of compile-time features is a binary, so there are few of them; all that is run-time is drawn at random.
@pytest.mark.parametrize("features", ["", "causal", "window alibi softcap lengths", "mask causal"])
def test_random_calls_agree_with_the_reference(server, features):
    rng = random.Random(features)
    for seed in range(8 if server == ("cpu", "triton") else 40):
        batch, kv_heads, group, dim = rng.randint(1, 2), rng.randint(1, 2), rng.choice([1, 1, 3]), rng.randint(57, 64)
        queries, keys = (rng.choice([1, rng.randint(2, 40), rng.randint(100, 200)]) for _ in range(2))
        heads = kv_heads * group
        shapes = (batch, heads, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, 64)
        q, k, v = (_laid_out(tensor, rng) for tensor in server.tensors(*shapes, seed=seed))
        arguments = {
            "is_causal": "causal" in features,
            "enable_gqa": True,
            "scale": rng.choice([None, None, 0.3, 0.0, -0.1]),
            "align": rng.choice(["top_left", "bottom_right"]),
            "return_lse": rng.random() < 0.3,
        }
        if "window" in features:
            arguments |= {
                "window_size": (rng.randint(-1, 50), rng.randint(1, 50)),
                "alibi_slopes": server.tensors(rng.choice([(heads,), (batch, heads)]), dtype=torch.float32)[0].abs()
                / 8,
                "softcap": rng.uniform(2, 30),
                "q_lengths": torch.tensor([rng.randint(0, queries) for _ in range(batch)], device=q.device).int(),
                "kv_lengths": torch.tensor([rng.randint(0, keys) for _ in range(batch)], device=q.device).int(),
            }
        if "mask" in features:
            shape = [rng.choice([1, size]) for size in (batch, heads, queries, keys)]
            arguments["attn_mask"] = _laid_out(server.tensors(shape)[0] > -0.5, rng)
        attend_and_check(q, k, v, **arguments)
    server.assert_served()


def _laid_out(tensor, rng):
    """The same values with the axes in another order in memory, with gaps, at another offset."""
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 1, 3), rng.sample(range(4), 4)])
    strides, step = [0] * 4, 1
    for axis in reversed(order):
        strides[axis] = step
        step *= tensor.shape[axis] + rng.choice([0, 0, 0, 1, 8])
    offset = rng.choice([0, 0, 8, 3])
    return tensor.new_zeros(offset + step).as_strided(tensor.shape, strides, offset).copy_(tensor)


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_packed_call_writes_into_out(server, step):
    q, k, v = server.tensors(*[(30, 2, 32)] * 3)
    offsets = torch.tensor([0, 7, 30], dtype=torch.int32, device=server.device)
    arguments = q, k, v, offsets, offsets, 23, 23
    wanted = tunekit.attention_varlen(*arguments, return_lse=True)
    out = q.new_full((30, 2 * step, 32), torch.nan)[:, ::step]
    for _ in range(2):
        result, lse = tunekit.attention_varlen(*arguments, return_lse=True, out=out.fill_(torch.nan))
        assert result is out and torch.equal(out, wanted[0]) and torch.equal(lse, wanted[1])
    server.assert_served()
    with pytest.raises(tunekit.TunekitError, match=r"out must be .* \(30, 2, 32\)"):
        tunekit.attention_varlen(*arguments, out=out[1:])
