"""V as the first columns of a paged K: any heads, query tokens and pages, and top-k attention by pages of one token."""

import math

import pytest
import torch

from tests.support.checks import assert_right
from tests.support.contract import gpu_only, named
from tunekit.runtime.inputs.operands import describe

pytestmark = pytest.mark.needs("page", "latent")
DEEPSEEK = {"dim": 576, "v_dim": 512, "heads": 16, "kv_heads": 1, "dtype": "bf16", "causal": True, "page": 64}


def latent(kernel, requests, kind="normal", variations=(), **flags):
    operands, settings = kernel.inputs(kind, variations, batch=None, requests=requests, latent=True, **DEEPSEEK | flags)
    assert describe(operands, settings).problem.latent
    return operands, settings


@pytest.mark.parametrize("dims", [{}, {"dim": 320, "v_dim": 256, "dtype": "fp16"}], ids=named)
def test_unequal_requests_of_one_to_four_tokens(kernel, dims):
    kernel.check(*latent(kernel, "1x4/150 1x1/3 1x2/65", "peaked", ["gaps"], heads=20, page=7, **dims))


@gpu_only
@pytest.mark.parametrize("heads", [8, 20, 64, 128])
@pytest.mark.parametrize("requests", ["70x1/300", "1x2/9000 5x2/700 2x2/2", "1x4/500 3x1/4100 1x0/9 1x3/0"])
def test_any_number_of_heads(kernel, heads, requests):
    inputs = latent(kernel, requests, heads=heads)
    for first, second in zip(kernel.check(*inputs), kernel.run(*inputs), strict=True):
        assert torch.equal(first, second)


@gpu_only
@pytest.mark.parametrize("page", [1, 5, 16, 48, 256])
def test_page_sizes(kernel, page):
    kernel.check(*latent(kernel, "1x2/700 2x1/333", page=page))


def test_top_k_attention_is_a_row_of_the_table_for_each_token(kernel):
    operands, settings = latent(kernel, "3x1/100", page=1)
    pool = torch.randperm(120, generator=torch.Generator().manual_seed(0))
    chosen = kernel.tensor(torch.stack([pool[:100], pool[20:], pool[10:110].sort().values]))
    chosen[1, 37:] = -1
    kernel.check(operands._replace(page_table=chosen, kv_lengths=kernel.tensor([100, 37, 100])), settings)


def test_a_bad_page_spoils_only_its_own_request(kernel):
    operands, settings = latent(kernel, "2x1/48", page=16)
    expected, _ = kernel.check(operands, settings)
    operands.page_table[0, 1] = len(operands.k)
    out, _ = kernel.run(operands, settings)
    assert out[0].isnan().all() and torch.equal(out[1], expected[1])


@gpu_only
@pytest.mark.needs("family")
def test_one_graph_serves_other_lengths_and_tables(kernel):
    operands, settings = latent(kernel, "4x1/4000")
    operands.kv_lengths.fill_(9)
    plan = kernel.plan(operands, settings)
    results = plan(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.into(results, operands)
    operands.kv_lengths.copy_(kernel.tensor([4000, 3, 0, 0]))
    operands.page_table.copy_(operands.page_table.flip(0))
    graph.replay()
    assert_right(results, operands, settings)
    assert (results[1][:, 2:] == -math.inf).all()
