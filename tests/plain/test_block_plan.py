"""A `BlockMask`'s plan is, byte for byte, that of its dense mask."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from tunekit.kernels.functions.program import parse
from tunekit.runtime.flex import block_plan, entry
from tunekit.runtime.flex.evaluate import evaluate
from tunekit.runtime.flex.operations import trace_score_mod
from tunekit.runtime.inputs.mask_plan import plan_in_torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_mask_mod(rng, rows, keys, device):
    noise = torch.rand(rows, keys, generator=torch.Generator().manual_seed(rng.getrandbits(32))).to(device)
    width, share = rng.randint(1, 300), rng.choice([0.002, 0.5, 0.998])
    return rng.choice(
        [
            lambda b, h, i, j: (j <= i + 9 * b) & (i - j < width + 40 * h),
            lambda b, h, i, j: noise[i, j] < share,
            lambda b, h, i, j: j < width,
            lambda b, h, i, j: i >= width,
            lambda b, h, i, j: b == h,
        ]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("may_synchronise", [True, False])
def test_random_masks_sizes_and_blocks(device, may_synchronise, monkeypatch):
    monkeypatch.setattr(block_plan, "_TILES_AT_ONCE", 7)
    rng = random.Random(0)
    for _ in range(40):
        rows, keys = (rng.choice([1, 70, 128, 256, 300, 384]) for _ in range(2))
        mask_mod, size = random_mask_mod(rng, rows, keys, device), rng.choice([128, 128, 32, 256, (48, 200)])
        block_mask = create_block_mask(mask_mod, 2, 2, rows, keys, device, BLOCK_SIZE=size)
        q, k = torch.empty(2, 2, rows, 8), torch.empty(2, 2, keys, 8)
        blocks = entry._blocks(block_mask, entry.trace_mask_mod(mask_mod, block_mask.kv_indices.device), q, k)
        plan = block_plan.make_mask_plan(blocks, may_synchronise=may_synchronise)
        assert torch.equal(plan, plan_in_torch(create_mask(mask_mod, 2, 2, rows, keys, device))), (rows, keys, size)


def test_an_index_counts_from_the_end_and_takes_the_last_element_where_out_of_range():
    table, index = torch.tensor([10, 11, 12]), torch.tensor([-(2**31), -5, -4, -3, -1, 0, 2, 3, 2**31 - 1]).int()
    traced = trace_score_mod(lambda score, b, h, i, j: table[j], None)
    values = evaluate(parse(traced.text), traced.numbers, traced.tensors, torch.zeros(()), index, index, index, index)
    assert values.tolist() == [12, 12, 12, 10, 12, 10, 12, 12, 12]
