"""Features combine freely, with each other and with the knobs that divide the work."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.contract import gpu_only, named

SCORES = {"alibi": True, "softcap": 20.0}
FEATURES = [
    {"causal": True, "window_left": 100, "dtype": "bf16", **SCORES},
    {"ragged": "padded", "window_left": 70, "window_right": 20, "align": "bottom_right", "alibi": True},
    {"ragged": "packed", "causal": True, **SCORES},
    {"ragged": "packed", "window_left": 90, "qk_dtype": "int8", "dtype": "bf16", "alibi": True},
    {"ragged": "padded", "causal": True, "qk_dtype": "e4m3", "softcap": 20.0},
    {"ragged": "padded", "mask": "bool", "causal": True, "align": "bottom_right", "qk_dtype": "int8"},
    {"mask": "additive", "window_left": 130, "align": "bottom_right", "layout": "blhd", **SCORES},
]
WHOLE = {"pack_heads": False, "split_keys": 0, "v_splits": 1}
DIVIDED = {"pack_heads": True, "split_keys": 8, "v_splits": 2}


@pytest.mark.parametrize("knobs", [WHOLE, DIVIDED], ids=["whole", "divided"])
@pytest.mark.parametrize("flags", FEATURES, ids=named)
def test_features_together(kernel, flags, knobs):
    sizes = {"batch": 2, "heads": 2, "kv_heads": 1, "seq": 30, "kv_seq": 208, "v_dim": 128}
    kernel.check(*kernel.inputs("peaked", **sizes, **flags), **knobs)


@gpu_only
@pytest.mark.parametrize("knobs", [WHOLE, DIVIDED], ids=["whole", "divided"])
@pytest.mark.parametrize("flags", FEATURES, ids=named)
def test_features_together_over_many_tiles(kernel, flags, knobs):
    sizes = {"batch": 3, "heads": 12, "kv_heads": 4, "seq": 777, "kv_seq": 912, "v_dim": 128}
    kernel.check(*kernel.inputs(**sizes, **flags), **knobs)


@pytest.mark.parametrize(("split_keys", "pack_heads"), [(0, False), (0, True), (1, False), (1, True), (8, True)])
def test_decode(kernel, split_keys, pack_heads):
    heads, keys = (32, 5000) if kernel.on_gpu else (2, 1100 if split_keys == 8 else 200)
    inputs = kernel.inputs("peaked", heads=heads, kv_heads=-(-heads // 4), seq=1, kv_seq=keys, dim=128, dtype="bf16")
    kernel.check(*inputs, split_keys=split_keys, pack_heads=pack_heads)


@pytest.mark.parametrize(("v_dim", "v_splits"), [(512, 2), (512, 4), (192, 3), (200, 2)])
def test_the_outputs_columns_in_parts(kernel, v_dim, v_splits):
    kernel.check(*kernel.inputs(seq=70, kv_seq=100, v_dim=v_dim, causal=True), v_splits=v_splits)


@pytest.mark.parametrize("flags", [{}, {"causal": True}, {"window_left": 150, "mask": "bool"}], ids=named)
@pytest.mark.needs("separate_loops")
def test_one_loop_for_all_tiles(kernel, flags):
    kernel.check(*kernel.inputs(seq=200, **flags), separate_loops=False)


@pytest.mark.parametrize("split_keys", [0, 4])
def test_results_repeat_bit_for_bit_in_any_thread(kernel, split_keys):
    operands, settings = kernel.inputs(seq=9, kv_seq=3000 if kernel.on_gpu else 200)
    first = kernel.check(operands, settings, split_keys=split_keys)
    plan = kernel.plan(operands, settings, split_keys=split_keys)
    with ThreadPoolExecutor(3) as pool:
        for again in pool.map(lambda _: plan(*operands), range(3)):
            assert all(map(torch.equal, again, first))


@gpu_only
def test_one_plan_on_several_streams_at_once(kernel):
    operands, settings = kernel.inputs(heads=8, kv_heads=2, seq=1, kv_seq=20000, dim=128, dtype="bf16")
    kernel.check(operands, settings, split_keys=1)
    plan = kernel.plan(operands, settings, split_keys=1)
    calls = [operands._replace(v=operands.v + shift) for shift in range(4)]
    alone = [plan(*call) for call in calls]
    streams, together = [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # holds each stream back until all of them have work queued
    for _ in range(10):
        for stream, call, wanted in zip(streams, calls, alone, strict=True):
            with torch.cuda.stream(stream):
                together.append((plan(*call), wanted))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, got, wanted)) for got, wanted in together)
