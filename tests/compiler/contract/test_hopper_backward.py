"""The knobs of the Hopper backward pass that change which warps do what, on calls that give each block many tiles."""

import pytest
import torch

from tests.support.contract import named

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("kernel", [("cuda_sm90_backward", "cuda")], ids=["cuda_sm90_backward"], indirect=True),
]
DQ_GROUP = {"dq_group": True, "block_m": 64, "dq_columns": 64}
THREE_BLOCKS = {
    "block_n": 64,
    "blocks_per_sm": 3,
    "dq_columns": 64,
    "ds_stages": 1,
    "dq_lag": False,
    "dq_staged": False,
}


@pytest.mark.parametrize(
    ("flags", "knobs"),
    [
        ({"dim": 128, "causal": True}, {"schedule": "batched", "eager": True}),
        ({"dim": 128, "causal": True}, DQ_GROUP | {"schedule": "frugal", "eager": False}),
        ({"dim": 64}, DQ_GROUP | {"stages": 4, "kv_in_registers": True, "eager": True}),
        ({"dim": 40, "ragged": "packed", "causal": True}, DQ_GROUP | {"kv_in_registers": True, "dq_sum": "unordered"}),
    ],
    ids=named,
)
def test_with_whole_groups_with_chains_and_with_shares_apart(kernel, flags, knobs):
    many = kernel.inputs(batch=30, heads=6, kv_heads=2, seq=300, kv_seq=700, dtype="bf16", **flags)
    for fold_heads in (3, 1):
        kernel.check(*many, **knobs, fold_heads=fold_heads)
    few = kernel.inputs(batch=2, heads=9, kv_heads=1, seq=300, kv_seq=330, dtype="bf16", **flags)
    kernel.check(*few, **knobs, fold_heads=1)


def test_thread_blocks_that_share_an_sm(kernel):
    bias = {"mask": "additive", "mask_axes": "hqk", "mask_gradient": True, "dim": 32, "dtype": "bf16"}
    kernel.check(*kernel.inputs(batch=300, heads=4, seq=49, **bias), **THREE_BLOCKS)
    kernel.check(*kernel.inputs(batch=20, heads=8, kv_heads=4, seq=200, kv_seq=330, **bias), **THREE_BLOCKS)


def test_shares_that_lie_apart_are_added_in_a_fixed_order(kernel):
    operands, settings = kernel.inputs(heads=32, kv_heads=1, seq=256, dim=128, causal=True, dtype="bf16")
    first, plan = kernel.check(operands, settings), kernel.plan(operands, settings)
    for _ in range(10):
        assert all(map(torch.equal, plan(*operands), first))


def test_the_frugal_schedule_keeps_the_small_slopes_of_a_saturated_softcap(kernel):
    flags = {"heads": 4, "seq": 35, "kv_seq": 600, "dim": 192, "v_dim": 128, "softcap": 30.0, "dtype": "fp16"}
    kernel.check(*kernel.inputs(variations=["low_scores"], **flags))
