"""Packed heads in groups that fill no whole pack, and in packs of more rows than a warp has."""

import itertools

import pytest

from tests.support.contract import ON_A_GPU, named

CUDA_FAMILIES = [case for case in ON_A_GPU if case.id.startswith("cuda")]
pytestmark = pytest.mark.parametrize("kernel", CUDA_FAMILIES, indirect=True)
HEADS = [(71, 1), (58, 2), (96, 2), (18, 2)]
LOOKING_BACK = {"causal": True, "align": "bottom_right"}


def check_each_group(kernel, flags):
    has_tma_store = "sm90" in kernel.family.name
    always_packs_and_splits = kernel.family.name == "cuda_sm80_decode"
    for (heads, kv_heads), seq, split_keys in itertools.product(HEADS, (1, 3, 70), (0, 2)):
        inputs = kernel.inputs(batch=3, heads=heads, kv_heads=kv_heads, seq=seq, kv_seq=900, **flags)
        store = {"tma_store": not split_keys} if has_tma_store else {}
        knobs = {"pack_heads": True, "split_keys": split_keys, **store}
        kernel.check(*inputs, **{} if always_packs_and_splits else knobs)


@pytest.mark.parametrize(
    "flags",
    [
        {"layout": "blhd"},
        {"alibi": True, "sinks": True, **LOOKING_BACK},
        {"ragged": "packed", **LOOKING_BACK},
        {"ragged": "padded"},
        {"mask": "bool", "mask_axes": "bhqk", "mask_hidden": 0.3},
        {"mask": "additive", "mask_axes": "hqk"},
    ],
    ids=named,
)
def test_each_head_gets_its_own_result(kernel, flags):
    check_each_group(kernel, flags)


@pytest.mark.needs("page")
def test_with_pages(kernel):
    check_each_group(kernel, {"page": 16, "causal": True})
