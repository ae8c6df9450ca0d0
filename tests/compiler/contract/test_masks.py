import itertools
import math

import pytest
import torch

from tests.support.checks import assert_right
from tests.support.contract import gpu_only, named
from tunekit.runtime.inputs.mask_plan import plan_in_torch

KINDS = [torch.bool, torch.float16, torch.float32]


def as_mask(kernel, visible, dtype, hidden=-math.inf):
    return kernel.tensor(visible if dtype == torch.bool else torch.where(visible, 0.0, hidden), dtype)


def random_mask(kernel, shape, dtype):
    noise = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return kernel.tensor(noise > -1 if dtype == torch.bool else noise.masked_fill(noise < -1, -math.inf), dtype)


def squares(shape, side):
    """Squares that are wholly hidden, wholly visible, and random."""
    generator = torch.Generator().manual_seed(1)
    rows, keys = (torch.arange(size) // side for size in shape[2:])
    kind = torch.randint(3, (*shape[:2], int(rows[-1]) + 1, int(keys[-1]) + 1), generator=generator)
    kind = kind[:, :, rows[:, None], keys]
    return (kind == 1) | ((kind == 2) & (torch.rand(shape, generator=generator) < 0.5))


@gpu_only
@pytest.mark.parametrize("keys", [49, 197, 208])
@pytest.mark.parametrize("dtype", KINDS)
def test_every_broadcast_of_a_mask_and_its_transpose_and_slices(kernel, dtype, keys):
    operands, settings = kernel.inputs(batch=2, heads=3, seq=70, kv_seq=keys)
    for shape in itertools.product((1, 2), (1, 3), (1, 70), (1, keys)):
        mask = random_mask(kernel, shape, dtype)
        sliced = random_mask(kernel, (*shape[:3], 2 * shape[3] + 8), dtype)
        for view in (mask, mask.mT.contiguous().mT, sliced[..., 8::2], sliced[..., 1 : 1 + shape[3]]):
            kernel.check(operands._replace(mask=view), settings)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
def test_padding_on_the_left_on_the_right_in_the_middle_and_everywhere(kernel, dtype):
    operands, settings = kernel.inputs(batch=4, seq=9, kv_seq=300)
    key = torch.arange(300)
    visible = torch.stack([key >= 170, key < 61, (key < 7) | (key >= 290), key < 0])[:, None, None]
    out, lse = kernel.check(operands._replace(mask=as_mask(kernel, visible, dtype)), settings)
    assert (out[3] == 0).all() and (lse[3] == -math.inf).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
def test_one_hidden_score_in_a_visible_block(kernel, dtype):
    operands, settings = kernel.inputs(seq=40, kv_seq=200)
    operands.k[0, 0, 131] = 3 * operands.q[0, 0, 37]  # it would take all of the row's weight
    visible = torch.ones(1, 1, 40, 200, dtype=torch.bool)
    visible[0, 0, 37, 131] = False
    kernel.check(operands._replace(mask=as_mask(kernel, visible, dtype)), settings)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_padding_by_the_lowest_finite_number(kernel, dtype, name):
    operands, settings = kernel.inputs(batch=2, seq=9, kv_seq=300, dtype=name)
    key = torch.arange(300)
    visible = torch.stack([key >= 170, key < 61])[:, None, None]
    kernel.check(operands._replace(mask=as_mask(kernel, visible, dtype, torch.finfo(dtype).min)), settings)


@pytest.mark.parametrize("split_keys", [0, 2])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
@pytest.mark.needs("family")
def test_wholly_hidden_blocks_are_never_multiplied(kernel, dtype, split_keys):
    operands, settings = kernel.inputs(seq=20, kv_seq=800)
    key = torch.arange(800)
    operands = operands._replace(mask=as_mask(kernel, ((key < 100) | (key >= 770)).view(1, 1, 1, -1), dtype))
    clean, _ = kernel.check(operands, settings, split_keys=split_keys)
    operands.v[:, :, 256:768] = math.nan
    assert torch.equal(kernel.run(operands, settings, split_keys=split_keys)[0], clean)


@gpu_only
@pytest.mark.needs("plan_bias")  # the other families multiply such blocks
def test_the_lowest_finite_number_hides_blocks_from_rows_that_see_another_key(kernel):
    operands, settings = kernel.inputs(seq=200, kv_seq=800, dtype="bf16")
    visible = torch.ones(1, 1, 200, 800, dtype=torch.bool).tril()
    mask = as_mask(kernel, visible, torch.bfloat16, torch.finfo(torch.bfloat16).min)
    operands = operands._replace(mask=mask)
    clean, _ = kernel.check(operands, settings)
    operands.v[:, :, 512:] = math.nan
    assert torch.equal(kernel.run(operands, settings)[0], clean)


@pytest.mark.parametrize("flags", [{}, {"causal": True}, {"window_left": 40}, {"ragged": "padded"}], ids=named)
def test_a_row_whose_ordinary_keys_are_out_of_its_sight_gets_the_mean_of_the_others(kernel, flags):
    operands, settings = kernel.inputs(seq=260, dtype="bf16", **flags)
    visible = torch.zeros(1, 1, 260, 260, dtype=torch.bool)
    visible[..., 3 if "window_left" in flags else 259] = True
    visible[:, :, 20] = False
    mask = as_mask(kernel, visible, torch.bfloat16, torch.finfo(torch.bfloat16).min)
    kernel.check(operands._replace(mask=mask), settings)


def test_a_mask_that_is_edited_in_place_counts_at_the_next_call(kernel):
    operands, settings = kernel.inputs(seq=20, kv_seq=200)
    operands = operands._replace(mask=kernel.tensor(torch.arange(200) < 30, torch.bool).view(1, 1, 1, -1))
    plan = kernel.plan(operands, settings)
    assert_right(plan(*operands), operands, settings)
    operands.mask.data.logical_not_()
    assert_right(plan(*operands), operands, settings)


@gpu_only
@pytest.mark.parametrize("rows", [1, 1000])
def test_a_graph_plans_the_mask_again_at_each_replay(kernel, rows):
    operands, settings = kernel.inputs(batch=2, heads=40, seq=1000)
    operands = operands._replace(mask=kernel.tensor(squares((2, 1, rows, 1000), 256), torch.bool))
    plan, graph = kernel.plan(operands, settings), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = plan(*operands)
    for _ in range(3):
        operands.mask.data.logical_not_()
        graph.replay()
        assert_right(results, operands, settings)


@pytest.mark.parametrize("shape", [(2, 1, 1, 300), (1, 2, 50, 300)])
@pytest.mark.needs("family")
def test_a_plan_that_is_handed_in_gives_the_same_bits(kernel, shape):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=50, kv_seq=300)
    operands = operands._replace(mask=as_mask(kernel, squares(shape, 128), torch.bool))
    out, _ = kernel.check(operands._replace(mask_plan=plan_in_torch(operands.mask)), settings)
    assert torch.equal(out, kernel.run(operands, settings)[0])


@gpu_only
@pytest.mark.parametrize("knobs", [{}, {"pack_heads": True, "split_keys": 3}], ids=named)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
@pytest.mark.parametrize(
    "flags",
    [
        {"causal": True, "align": "bottom_right", "softcap": 5.0, "sinks": True},
        {"window_left": 300, "window_right": 40, "alibi": True, "ragged": "padded"},
        {"qk_dtype": "int8", "dropout": 0.2},
    ],
    ids=named,
)
def test_masks_with_the_other_features(kernel, flags, dtype, knobs):
    operands, settings = kernel.inputs(batch=2, heads=6, kv_heads=2, seq=333, kv_seq=904, **flags)
    for shape in ((1, 6, 333, 904), (2, 1, 333, 904), (2, 6, 1, 904)):
        kernel.check(operands._replace(mask=as_mask(kernel, squares(shape, 128), dtype)), settings, **knobs)
