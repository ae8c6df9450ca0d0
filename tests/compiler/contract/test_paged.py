"""K and V in pages: any page size, table and strides, a mixed batch, and an 8-bit cache."""

import math

import pytest
import torch

from tests.support.checks import assert_right
from tests.support.contract import gpu_only, named

pytestmark = pytest.mark.needs("page")
GROUPED = {"heads": 2, "kv_heads": 1}
MIXED = "1x70/150 1x3/90 2x1/21"


def paged(kernel, requests, kind="normal", page=16, **flags):
    """Pages lie shuffled, tables are padded with -1, and the end of each last page holds NaN."""
    return kernel.inputs(kind, batch=None, requests=requests, page=page, **{"causal": True, **GROUPED} | flags)


def with_page(operands, value):
    """A pool with one more page, which holds `value`; and that page's number."""
    k, v = (torch.cat([pool, torch.full_like(pool[:1], value)]) for pool in (operands.k, operands.v))
    return operands._replace(k=k, v=v), len(k) - 1


def assert_same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("page", [1, 7, 16, 48, 256])
def test_page_sizes(kernel, page):
    kernel.check(*paged(kernel, MIXED, page=page))


@gpu_only
@pytest.mark.parametrize("page_loads", ["tma", "cp_async"])
@pytest.mark.parametrize("page", [1, 6, 16, 48, 512])
@pytest.mark.parametrize(
    "flags", [{"dim": 128}, {"dim": 72, "v_dim": 200}, {"dim": 144, "kv_dtype": "e4m3"}], ids=named
)
def test_either_way_of_loading_takes_any_page(kernel, flags, page, page_loads):
    kernel.check(*paged(kernel, "1x70/700 2x1/333", page=page, window_left=300, **flags), page_loads=page_loads)


@pytest.mark.parametrize(
    "flags",
    [
        {"causal": False},
        {"window_left": 40, "alibi": True, "softcap": 20.0, "dtype": "bf16"},
        {"causal": False, "window_left": 30, "window_right": 5},
        {"sinks": True},
        {"heads": 6, "kv_heads": 2, "dim": 32},
    ],
    ids=named,
)
def test_features(kernel, flags):
    kernel.check(*paged(kernel, MIXED, "peaked", **flags))


@gpu_only
@pytest.mark.parametrize("split_keys", [0, 1, 8])
@pytest.mark.parametrize(
    "requests",
    [
        "1x1/9000 3x1/1100 70x1/90",  # one request is most of the work
        "2x300/700 3x4/500 40x1/130",
        "1x70/9000 1x200/200 2x1/600",  # too few tall tiles to fill the card
    ],
)
def test_a_mixed_batch_is_right_and_repeats(kernel, requests, split_keys):
    inputs = paged(kernel, requests, heads=8, kv_heads=2)
    assert_same(kernel.check(*inputs, split_keys=split_keys), kernel.run(*inputs, split_keys=split_keys))


def test_equal_queries_need_no_offsets(kernel):
    operands, settings = paged(kernel, "1x3/100 2x3/17")
    kernel.check(operands._replace(q_lengths=None), settings)


def test_a_spare_page_in_the_table_has_no_effect(kernel):
    operands, settings = paged(kernel, "1x1/15 1x1/16 1x1/17 1x1/21 1x1/40")
    expected = kernel.check(operands, settings)
    operands, spare = with_page(operands, 1e4)
    table = operands.page_table.masked_fill(operands.page_table < 0, spare)
    assert_same(kernel.run(operands._replace(page_table=table), settings), expected)


@pytest.mark.parametrize("page", [1, 16])
def test_pages_before_the_window_may_be_freed(kernel, page):
    operands, settings = paged(kernel, "1x1/200 1x20/200", page=page, window_left=30)
    expected = kernel.check(operands, settings)
    operands, freed = with_page(operands, math.nan)
    for number in (freed, -1):
        table = operands.page_table.clone()
        table[0, : (199 - 30) // page], table[1, : (180 - 30) // page] = number, number
        assert_same(kernel.run(operands._replace(page_table=table), settings), expected)


def test_requests_share_pages(kernel):
    operands, settings = paged(kernel, "1x1/100 1x5/90")
    operands.page_table[1, :4] = operands.page_table[0, :4]
    kernel.check(operands, settings)


@pytest.mark.parametrize("order", ["side by side", "heads outside"])
def test_k_and_v_in_one_pool(kernel, order):
    operands, settings = paged(kernel, MIXED, kv_heads=2)
    if order == "side by side":
        k, v = torch.cat([operands.k, operands.v], dim=-1).chunk(2, dim=-1)
    else:
        k, v = torch.stack([operands.k, operands.v], dim=1).transpose(2, 3).contiguous().transpose(2, 3).unbind(1)
    kernel.check(operands._replace(k=k, v=v), settings)


@gpu_only
@pytest.mark.parametrize("page", [1, 16])
def test_the_last_page_of_a_huge_pool(kernel, page):
    operands, settings = paged(kernel, f"1x1/{page}", page=page)
    pool = operands.k.new_empty(2**31 // (page * 128) + 9, page, 1, 128)
    k, v = pool.chunk(2, dim=-1)
    k[-1], v[-1] = operands.k[0], operands.v[0]
    far = operands._replace(k=k, v=v, page_table=kernel.tensor([[len(pool) - 1]]))
    assert_same(kernel.run(far, settings), kernel.check(operands, settings))


@pytest.mark.parametrize("page", [1, 16])
def test_bad_page_numbers_and_lengths_spoil_only_their_own_request(kernel, page):
    operands, settings = paged(kernel, "5x1/48", page=page)
    expected, _ = kernel.check(operands, settings)
    operands.page_table[:3, 1] = kernel.tensor([-1, 2**31 - 1, -(2**31)])
    operands.kv_lengths[3] = 2**31 - 1
    out, _ = kernel.run(operands, settings)
    assert out[:4].isnan().all()
    assert torch.equal(out[4], expected[4])


@pytest.mark.parametrize("split_keys", [0, 1])
def test_one_bad_page_among_many_spoils_its_request(kernel, split_keys):
    operands, settings = paged(kernel, "1x1/900 1x1/100")
    expected, _ = kernel.check(operands, settings, split_keys=split_keys)
    operands.page_table[0, 30] = len(operands.k)
    out, lse = kernel.run(operands, settings, split_keys=split_keys)
    assert out[0].isnan().all() and lse[:, 0].isnan().all()
    assert torch.equal(out[1], expected[1])


def test_rows_after_the_last_request_are_zero(kernel):
    operands, settings = paged(kernel, "1x5/40 3x1/70")
    out, lse = kernel.check(operands._replace(q_lengths=kernel.tensor([0, 4, 5, 6, 6])), settings)
    assert not out[6:].any() and (lse[:, 6:] == -math.inf).all()


@pytest.mark.needs("family")
def test_one_plan_serves_other_lengths_and_tables(kernel):
    """On a GPU, as a captured graph."""
    longest = 4000 if kernel.on_gpu else 400
    operands, settings = paged(kernel, f"4x1/{longest}")
    operands.kv_lengths.fill_(9)
    plan = kernel.plan(operands, settings)
    results = plan(*operands)

    def replay():
        plan.into(results, operands)

    if kernel.on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay()
        replay = graph.replay
    operands.kv_lengths.copy_(kernel.tensor([longest, 3, 0, 0]))
    operands.page_table.copy_(operands.page_table.flip(0))
    replay()
    assert_right(results, operands, settings)
    assert not results[0][2:].any()


def test_slots_with_no_queries(kernel):
    operands, settings = paged(kernel, "1x5/40 3x1/70")
    kernel.check(operands._replace(q_lengths=kernel.tensor([0, 0, 5, 5, 8])), settings)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("requests", ["1x70/100", "3x1/50", "1x1/900"], ids=["prefill", "decode", "split"])
def test_an_8_bit_cache(kernel, requests, dtype):
    operands, settings = paged(kernel, requests, kv_dtype="e4m3", dtype=dtype, kv_heads=2)
    k, v = (pool.float().sign().mul(pool.float().abs().log1p() / 4).to(pool.dtype) for pool in (operands.k, operands.v))
    k_scale, v_scale = (kernel.tensor(scale, torch.float32) for scale in ([0.3], [3.0, 0.5]))
    kernel.check(operands, settings)
    kernel.check(operands._replace(k=k, v=v, k_scale=k_scale, v_scale=v_scale), settings)


@gpu_only
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_8_bit_number_is_widened_exactly(kernel, dtype):
    operands, settings = paged(kernel, "1x1/1", page=1, kv_dtype="e4m3", dtype=dtype, v_dim=256)
    v = kernel.tensor(range(256), torch.uint8).view(torch.float8_e4m3fn).view(operands.v.shape)
    out, _ = kernel.run(operands._replace(v=v, v_scale=None), settings)
    torch.testing.assert_close(out[0, 0].float(), v.float().flatten(), rtol=0, atol=0, equal_nan=True)


@gpu_only
@pytest.mark.parametrize("split_keys", [0, 1])
def test_a_long_8_bit_context_loses_no_weight(kernel, split_keys):
    operands, settings = paged(kernel, "1x1/131072", kv_dtype="e4m3")
    ones = torch.ones_like(operands.v, dtype=torch.float16).to(operands.v.dtype)
    operands = operands._replace(q=torch.zeros_like(operands.q), v=ones, v_scale=None)
    out, _ = kernel.run(operands, settings, split_keys=split_keys)
    assert (out == 1).all()
