import math

import pytest
import torch

from tests.support.contract import gpu_only, named


def with_equal_scores(kernel, sinks, **flags):
    """Every score is 0 and every value 1, so the output is the share of the weight that the keys keep."""
    operands, settings = kernel.inputs(sinks=True, **flags)
    operands.q.zero_()
    operands.v.fill_(1)
    return operands._replace(sinks=kernel.tensor(sinks, torch.float32)), settings


def assert_all_close(tensor, value):
    torch.testing.assert_close(tensor, torch.as_tensor(value).to(tensor).expand_as(tensor))


def test_a_sink_as_heavy_as_the_keys_halves_the_output(kernel):
    out, lse = kernel.check(*with_equal_scores(kernel, [math.log(4)], seq=3, kv_seq=4))
    assert_all_close(out, 0.5)
    assert_all_close(lse, math.log(8))


@pytest.mark.parametrize("split_keys", range(9))
def test_a_sink_counts_once_however_the_keys_are_split(kernel, split_keys):
    window = {"causal": True, "align": "bottom_right", "window_left": 3}
    out, _ = kernel.run(*with_equal_scores(kernel, [math.log(4)], seq=1, kv_seq=4096, **window), split_keys=split_keys)
    assert_all_close(out, 0.5)
    out, _ = kernel.run(*with_equal_scores(kernel, [math.log(640)], seq=1, kv_seq=640), split_keys=split_keys)
    assert_all_close(out, 0.5)


def test_a_sink_is_neither_scaled_nor_capped(kernel):
    operands, settings = with_equal_scores(kernel, [math.log(12)], seq=3, kv_seq=4, softcap=1.0)
    assert_all_close(kernel.check(operands, settings._replace(scale=0.1))[0], 0.25)


@pytest.mark.parametrize("pack_heads", [False, True])
def test_each_query_head_has_its_own_sink(kernel, pack_heads):
    head = torch.arange(8.0)
    inputs = with_equal_scores(kernel, (4 * head + 4).log(), heads=8, kv_heads=2, seq=3, kv_seq=4)
    assert_all_close(kernel.check(*inputs, pack_heads=pack_heads)[0], 1 / (head[:, None, None] + 2))


@pytest.mark.parametrize("split_keys", [0, 2])
def test_rows_with_no_key_and_sinks_that_take_all_the_weight_give_zeros(kernel, split_keys):
    operands, settings = with_equal_scores(kernel, [0.5, -math.inf, 3e38], batch=2, heads=3, seq=2, kv_seq=300)
    out, lse = kernel.run(operands._replace(kv_lengths=kernel.tensor([0, 300])), settings, split_keys=split_keys)
    assert (out[0] == 0).all() and (out[1, 2] == 0).all() and (out[1, 1] == 1).all()
    assert_all_close(lse[0], operands.sinks[:, None])
    assert_all_close(lse[1, 2], 3e38)


@gpu_only
@pytest.mark.parametrize("knobs", [{}, {"split_keys": 2, "pack_heads": True}], ids=named)
@pytest.mark.parametrize("ragged", [None, "padded", "packed"])
def test_sinks_over_many_tiles(kernel, ragged, knobs):
    kernel.check(*kernel.inputs("peaked", batch=3, heads=4, kv_heads=2, seq=500, ragged=ragged, sinks=True), **knobs)
