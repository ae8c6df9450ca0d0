"""Heads of 512 and latent ones, by single thread blocks and by pairs."""

import pytest
import torch

from tests.support.contract import named

pytestmark = [pytest.mark.gpu, pytest.mark.needs("wide", "page", "latent")]
WIDE = {"dim": 512, "heads": 6, "kv_heads": 2, "dtype": "bf16"}
LATENT = {"dim": 576, "v_dim": 512, "heads": 128, "kv_heads": 1, "dtype": "bf16", "causal": True, "latent": True}
in_both_tiles = pytest.mark.parametrize("block_m", [64, 128])


def on(family):
    return pytest.mark.parametrize("kernel", [(family, "cuda")], ids=[family], indirect=True)


@on("cuda_sm90_wide")
@in_both_tiles
@pytest.mark.parametrize(
    "flags",
    [
        {"seq": 700, "kv_seq": 1500, "batch": 3, "dtype": "fp16", "sinks": True},
        {"seq": 333, "batch": 5, "causal": True, "ragged": "padded", "softcap": 20.0},
        {"seq": 900, "batch": 7, "window_left": 200, "window_right": 9, "ragged": "packed", "alibi": True},
        {"requests": "1x700/1500 9x1/3000 1x3/0", "batch": None, "page": 16, "causal": True},
        {"requests": "1x90/100 3x1/999", "batch": None, "page": 3, "causal": True},
    ],
    ids=named,
)
def test_heads_of_512(kernel, flags, block_m):
    for kind in ("uniform", "peaked"):
        kernel.check(*kernel.inputs(kind, **WIDE | flags), block_m=block_m)


@on("cuda_sm90_wide")
@pytest.mark.parametrize("requests", ["5x900/900 9x1/2000", "1x3000/10 2x400/500"], ids=["mixed", "empty tiles"])
def test_pairs_take_the_same_tiles_from_the_queue(kernel, requests):
    inputs = kernel.inputs(**WIDE, batch=None, requests=requests, page=16, causal=True)
    expected, _ = kernel.check(*inputs, block_m=128)
    plan = kernel.plan(*inputs, block_m=128)
    assert all(torch.equal(plan(*inputs[0])[0], expected) for _ in range(20))


@on("cuda_sm90_latent")
@in_both_tiles
@pytest.mark.parametrize("page_loads", ["tma", "cp_async"])
@pytest.mark.parametrize(
    ("requests", "page"), [("200x1/130", 64), ("2x3/5000 5x1/77 1x2/1", 16), ("1x70/900 3x1/2000", 1)]
)
def test_latent_heads(kernel, requests, page, page_loads, block_m):
    inputs = kernel.inputs("peaked", batch=None, requests=requests, page=page, **LATENT)
    kernel.check(*inputs, block_m=block_m, page_loads=page_loads)


@on("cuda_sm90_latent")
def test_no_knob_changes_the_bits_of_an_invariant_call(kernel):
    flags = LATENT | {"batch": None, "requests": "2x1/7000 3x2/100 1x5/4098", "page": 64, "batch_invariant": True}
    inputs = kernel.inputs("peaked", **flags)
    expected = kernel.check(*inputs, block_m=64, split_keys=1)
    for got, wanted in zip(kernel.run(*inputs, block_m=128, split_keys=0), expected, strict=True):
        assert torch.equal(got, wanted)


@on("cuda_sm90_latent")
@in_both_tiles
@pytest.mark.parametrize(("requests", "heads"), [("64x1/1500", 64), ("4x1/9000", 20), ("5x2/4000 3x2/1", 128)])
def test_split_requests_give_the_same_bits_each_time(kernel, requests, heads, block_m):
    operands, settings = kernel.inputs(batch=None, requests=requests, page=64, **LATENT | {"heads": heads})
    expected, _ = kernel.check(operands, settings, block_m=block_m)
    plan = kernel.plan(operands, settings, block_m=block_m)
    assert all(torch.equal(plan(*operands)[0], expected) for _ in range(20))
