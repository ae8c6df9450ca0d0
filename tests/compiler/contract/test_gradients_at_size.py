"""Backward passes over many tiles, which the interpreter is too slow for."""

import pytest
import torch

from tests.support.contract import BACKWARD_ON_A_GPU, named

pytestmark = pytest.mark.parametrize("kernel", BACKWARD_ON_A_GPU, indirect=True)
SIZES = {"batch": 3, "heads": 6, "kv_heads": 2, "seq": 500, "kv_seq": 700}


@pytest.mark.parametrize("knobs", [{"fold_heads": 1}, {"fold_heads": 4}], ids=named)
@pytest.mark.parametrize("causal", [False, True])
def test_deterministic_gradients_repeat_bit_for_bit(kernel, causal, knobs):
    operands, settings = kernel.inputs(batch=2, heads=16, kv_heads=4, seq=2048, causal=causal, deterministic=True)
    first, plan = kernel.check(operands, settings, **knobs), kernel.plan(operands, settings, **knobs)
    for _ in range(20):
        assert all(map(torch.equal, plan(*operands), first))


@pytest.mark.parametrize("dims", [(8, 8), (40, 40), (72, 72), (96, 96), (160, 160), (192, 128), (256, 256), (64, 256)])
def test_head_dims(kernel, dims):
    kernel.check(*kernel.inputs(**SIZES, dim=dims[0], v_dim=dims[1], causal=True, dtype="bf16"))


@pytest.mark.parametrize(
    "flags",
    [
        {"window_left": 200, "window_right": 70, "alibi": True, "align": "bottom_right"},
        {"ragged": "packed", "causal": True, "dropout": 0.1},
        {"ragged": "padded", "softcap": 3.0, "dim": 128},
        {"mask": "bool", "mask_axes": "bk", "mask_hidden": 0.4, "dropout": 0.1},
        {"mask": "bool", "mask_hidden": 0.7, "causal": True, "dim": 128},
        {"mask": "additive", "mask_axes": "hqk"},
        {"mask": "additive", "mask_axes": "hqk", "kv_seq": 704, "dim": 128, "causal": True, "dtype": "bf16"},
        {"mask": "additive", "mask_axes": "bk", "mask_hidden": 0.4},
        {"mask": "additive", "mask_hidden": 0.7, "alibi": True, "dropout": 0.1},
        {"mask": "additive_fp32", "mask_axes": "qk", "dim": 32},
    ],
    ids=named,
)
def test_features(kernel, flags):
    kernel.check(*kernel.inputs("peaked", ["lse_gradient"], **SIZES | flags))


def test_many_queries_on_few_keys_are_split(kernel):
    kernel.check(*kernel.inputs(heads=4, seq=3000, kv_seq=77), split_queries=1)
