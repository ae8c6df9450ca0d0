"""`attention_paged` gives what `attention` gives on each request's gathered keys."""

import math

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tests.support.serving import assert_attention
from tunekit.problem import Problem
from tunekit.tuning.check.inputs import make_inputs


class Cache:
    """Shuffled pages with K and V side by side. What no request holds is NaN, and the table is padded with -1."""

    def __init__(self, server, key_counts, page=16, kv_heads=2, dim=64):
        self.keys = server.tensors(*[(count, 2, kv_heads, dim) for count in key_counts], seed=1)
        needs = [-(-count // page) for count in key_counts]
        self.pool = torch.full((sum(needs) + 1, page, 2, kv_heads, dim), math.nan, dtype=torch.float16)
        owned = torch.randperm(sum(needs), generator=torch.Generator().manual_seed(0)).split(needs)
        for pages, keys in zip(owned, self.keys, strict=True):
            position = torch.arange(len(keys))
            self.pool[pages[position // page], position % page] = keys.cpu()
        self.pool = self.pool.to(server.device)
        self.table = torch.nn.utils.rnn.pad_sequence(owned, True, padding_value=-1).int().to(server.device)
        self.lengths = torch.tensor(key_counts, dtype=torch.int32, device=server.device)

    @property
    def arguments(self):
        return self.pool[:, :, 0], self.pool[:, :, 1], self.table, self.lengths

    def assert_right(self, outs, queries, **features):
        for out, q, keys in zip(outs, queries, self.keys, strict=True):
            out, q, k, v = (x.transpose(0, 1)[None] for x in (out, q, keys[:, 0], keys[:, 1]))
            assert_attention(out, q, k, v, align="bottom_right", **features)


def assert_served(server):
    if server.family:
        assert not tunekit.stats()["fallbacks"]


@pytest.mark.parametrize("page", [1, 16, 48])
def test_requests_of_equally_many_queries(server, page):
    cache, (q,) = Cache(server, [21, 0, 100], page), server.tensors((3, 2, 4, 64))
    out, lse = tunekit.attention_paged(q, *cache.arguments, is_causal=True, return_lse=True)
    cache.assert_right(out, q, is_causal=True)
    assert lse.shape == (3, 4, 2) and (lse[1] == -math.inf).all() and lse[[0, 2]].isfinite().all()
    assert_served(server)


def test_a_mixed_batch_with_a_window_over_freed_pages(server):
    cache, (q,) = Cache(server, [150, 40, 9]), server.tensors((38, 4, 64))
    cache.pool[cache.table[0, :4]] = math.nan
    offsets = torch.tensor([0, 30, 31, 38], dtype=torch.int32, device=server.device)
    features = {"is_causal": True, "window_size": (50, 0), "softcap": 9.0}
    out = tunekit.attention_paged(q, *cache.arguments, cu_seqlens_q=offsets, max_seqlen_q=30, **features)
    cache.assert_right(out.split([30, 1, 7]), q.split([30, 1, 7]), **features)
    assert_served(server)


def test_an_8_bit_cache_is_scaled(server):
    cache, (q,) = Cache(server, [70, 33]), server.tensors((2, 1, 4, 64))
    k, v, table, lengths = cache.arguments
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    v_scale = torch.tensor([2.0, 4.0], device=server.device)
    out = tunekit.attention_paged(q, k, v, table, lengths, k_scale=0.25, v_scale=v_scale)
    scales = torch.tensor([[0.25, 0.25], [2.0, 4.0]], device=server.device, dtype=q.dtype)[..., None]
    cache.keys = [keys.to(torch.float8_e4m3fn).half() * scales for keys in cache.keys]
    cache.assert_right(out, q)
    assert_served(server)


@pytest.mark.parametrize("contiguous", [True, False])
def test_the_output_goes_where_it_is_asked_to(server, contiguous):
    cache, (q,) = Cache(server, [21, 40]), server.tensors((2, 3, 4, 64))
    out = q.new_zeros(q.shape) if contiguous else q.new_zeros(2, 4, 3, 64).transpose(1, 2)
    assert tunekit.attention_paged(q, *cache.arguments, out=out) is out
    cache.assert_right(out, q)
    assert_served(server)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_the_output_may_replace_an_input_of_a_repeated_call(kernel_server, name):
    """The rows take two tiles, and so do the columns."""
    inputs = dict(zip("qkv", kernel_server.tensors(*[(130, 1, 320)] * 3), strict=True))
    offsets = torch.tensor([0, 130], dtype=torch.int32, device=kernel_server.device)
    arguments = *inputs.values(), offsets, offsets, 130, 130
    expected = tunekit.attention_varlen(*arguments, out=torch.empty_like(inputs[name]))
    assert torch.equal(tunekit.attention_varlen(*arguments, out=inputs[name].view_as(expected)), expected)
    assert_served(kernel_server)


def test_autograd_knows_that_the_output_has_replaced_what_was_there(server):
    cache, (q, weight) = Cache(server, [21, 40]), server.tensors((2, 1, 4, 64), (2, 1, 4, 64))
    saved = torch.ones_like(q)
    product = weight.requires_grad_() * saved
    tunekit.attention_paged(q, *cache.arguments, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()

    tunekit.attention_paged(q, *cache.arguments, out=2 * weight).sum().backward()
    assert not weight.grad.any()


def test_a_paged_call_compiles_and_is_explained(kernel_server):
    cache, (q,) = Cache(kernel_server, [21, 40]), kernel_server.tensors((2, 3, 4, 64))
    torch.compiler.reset()
    compiled = torch.compile(tunekit.attention_paged, fullgraph=True, dynamic=True, backend="aot_eager")
    cache.assert_right(compiled(q, *cache.arguments, is_causal=True), q, is_causal=True)
    assert_served(kernel_server)
    assert tunekit.explain(q, *cache.arguments).family == "triton"


@pytest.mark.parametrize("place", ["none", "aligned", "unaligned"])
def test_a_repeated_call_gives_what_the_first_gave(kernel_server, place):
    cache, (q,) = Cache(kernel_server, [21, 40]), kernel_server.tensors((2, 3, 4, 64))
    memory = q.new_zeros(q.numel() + 1)
    first_out = None if place == "none" else torch.empty_like(q)
    out = {"none": None, "aligned": memory[:-1].view(q.shape), "unaligned": memory[1:].view(q.shape)}[place]
    packed = {"cu_seqlens_q": cache.lengths.new_tensor([0, 3, 6]), "max_seqlen_q": 3, "return_lse": True}
    _, packed_lse = tunekit.attention_paged(q.flatten(0, 1), *cache.arguments, **packed)
    for each in (first_out, out):
        result, lse = tunekit.attention_paged(q, *cache.arguments, return_lse=True, out=each)
        cache.assert_right(result, q)
        assert (each is None or result is each) and torch.equal(lse.transpose(0, 1).flatten(1), packed_lse)
    with pytest.raises(tunekit.TunekitError, match="whole number"):
        tunekit.attention_paged(q, *cache.arguments, return_lse=True, out=out, shared_prefix=0.0)


def test_a_shared_prefix_changes_no_result(server):
    cache, (q,) = Cache(server, [40, 40]), server.tensors((2, 1, 4, 64))
    cache.table[1, :2], cache.keys[1][:32] = cache.table[0, :2], cache.keys[0][:32]
    torch.compiler.reset()
    compiled = torch.compile(tunekit.attention_paged, fullgraph=True, backend="aot_eager")
    for function, keys in ((tunekit.attention_paged, 32), (compiled, 32), (compiled, 16)):
        cache.assert_right(function(q, *cache.arguments, shared_prefix=keys), q)
    assert_served(server)


@pytest.mark.gpu
def test_a_graph_with_a_shared_prefix_follows_new_lengths():
    problem = Problem.of(requests="48x1/4400", page=16, shared_prefix=4096, heads=32, kv_heads=8, dim=128)
    operands, settings = make_inputs(problem, "cuda", "peaked")
    arguments = operands.q[:, None], operands.k, operands.v, operands.page_table, operands.kv_lengths
    tunekit.attention_paged(*arguments, shared_prefix=4096)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tunekit.attention_paged(*arguments, shared_prefix=4096)
    operands.kv_lengths[:4] = torch.tensor([0, 100, 4096, 4097])
    graph.replay()
    assert_right(out[:, 0], operands, settings)


def test_a_graph_follows_new_lengths_and_tables(gpu_server):
    cache, (q,) = Cache(gpu_server, [4000, 3, 0, 0]), gpu_server.tensors((4, 1, 4, 64))
    k, v, table, lengths = cache.arguments
    captured_table, captured_lengths = table[:1].repeat(4, 1), torch.full_like(lengths, 9)
    tunekit.attention_paged(q, k, v, captured_table, captured_lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tunekit.attention_paged(q, k, v, captured_table, captured_lengths)
    captured_table.copy_(table)
    captured_lengths.copy_(lengths)
    graph.replay()
    cache.assert_right(out, q)
    assert_served(gpu_server)


POOL = torch.zeros(5, 16, 2, 16, dtype=torch.float16)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"k_cache": POOL.byte(), "v_cache": POOL.byte()}, "caches must both be float8_e4m3fn"),
        ({"v_cache": POOL.bfloat16()}, "caches must both be"),
        ({"k_cache": POOL[0], "v_cache": POOL[0]}, r"\(pages, page size, heads, dim\)"),
        ({"v_cache": POOL[:, :8]}, "alike"),
        ({"k_cache": POOL[..., :8]}, "one head dim"),
        ({"q": POOL[:2, :1, :1].expand(-1, -1, 3, -1)}, r"heads \(2\) must divide"),
        ({"q": POOL[0]}, "without cu_seqlens_q"),
        ({"q": POOL[0], "cu_seqlens_q": torch.tensor([0, 1, 16])}, "needs max_seqlen_q"),
        ({"q": POOL[0], "cu_seqlens_q": torch.tensor([0, 16]), "max_seqlen_q": 16}, r"cu_seqlens_q must have shape"),
        ({"page_table": torch.zeros(2, 3)}, "page_table must be int32"),
        ({"page_table": torch.zeros(3, 3).int()}, "2 requests, but page_table has 3"),
        ({"page_table": None}, "page_table must be a tensor"),
        ({"kv_lengths": None}, "kv_lengths must be a tensor"),
        ({"kv_lengths": torch.tensor([1])}, r"kv_lengths must have shape \(2,\)"),
        ({"v_scale": 2.0}, "for a float8_e4m3fn cache"),
        ({"sinks": torch.zeros(3)}, r"sinks must have shape \(2,\)"),
        ({"out": POOL}, "out must be"),
        ({"shared_prefix": 24}, "24 is no multiple of the page size 16"),
        ({"shared_prefix": 64}, "at most 48 keys"),
        ({"shared_prefix": -16}, "shared_prefix must be a whole number"),
        ({"shared_prefix": 16.0}, "shared_prefix must be a whole number"),
        ({"shared_prefix": None}, "shared_prefix must be a whole number"),
    ],
)
def test_a_call_with_no_meaning_names_the_cause(changes, cause):
    given = {"q": POOL[:2, :1], "k_cache": POOL, "v_cache": POOL}
    given |= {"page_table": torch.zeros(2, 3).int(), "kv_lengths": torch.tensor([1, 2])}
    with pytest.raises(tunekit.TunekitError, match=cause):
        tunekit.attention_paged(**given | changes)
