"""A V that is a view of K's first columns is found wherever it comes from, and no other V is taken for one."""

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tunekit.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.shapes import read_shapes

DIM, V_DIM = 48, 32


def latent_call(server):
    """q, the cache, its page table and the lengths."""
    q, cache = server.tensors((2, 1, 4, DIM), (4, 16, 1, DIM))
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=server.device) for x in ([[2, 0], [1, 3]], [30, 17]))
    return q, cache, table, lengths


def assert_paged(out, q, k, v, table, lengths):
    operands = Operands(q.flatten(0, 1), k, v, kv_lengths=lengths, page_table=table)
    settings = Settings(scale=DIM**-0.5, align="bottom_right", max_seqlens=(1, table.shape[1] * k.shape[1]))
    assert_right(out.flatten(0, 1), operands, settings)


def latent_flags(tmp_path, call):
    """Whether each problem that the call poses is latent."""
    with tunekit.record(tmp_path / "shapes.csv"):
        call()
    return [shape.problem.latent for shape in read_shapes(tmp_path / "shapes.csv")]


@pytest.mark.parametrize("view_first", [True, False])
def test_a_view_and_its_lookalike_do_not_share_a_route(kernel_server, view_first):
    q, cache, *pages = latent_call(kernel_server)
    values = [cache[..., :V_DIM], cache.flip(0)[..., :V_DIM], cache[..., DIM - V_DIM :]]
    for v in values if view_first else values[::-1]:
        assert_paged(tunekit.attention_paged(q, cache, v, *pages), q, cache, v, *pages)
    kernel_server.assert_served()


def test_a_view_is_found_whatever_the_stride_of_its_one_head(kernel_server, tmp_path):
    q, cache, *pages = latent_call(kernel_server)
    v = cache[:, :, 0, :V_DIM].unsqueeze(2)
    assert latent_flags(tmp_path, lambda: tunekit.attention_paged(q, cache, v, *pages)) == [True]
    assert latent_flags(tmp_path, lambda: tunekit.attention_paged(q, cache, v.clone(), *pages)) == [False]


def test_a_view_in_fp32_is_recorded_as_one(server, tmp_path):
    q, cache, *pages = latent_call(server)
    q, cache = q.float(), cache.float()
    with pytest.warns(UserWarning, match="recorded as fp16"):
        assert latent_flags(tmp_path, lambda: tunekit.attention_paged(q, cache, cache[..., :V_DIM], *pages)) == [True]


def test_a_compiled_graph_finds_the_view(kernel_server, tmp_path):
    q, cache, *pages = latent_call(kernel_server)

    @torch.compile(fullgraph=True, backend="inductor" if q.is_cuda else "aot_eager")
    def decode(q, cache):
        return tunekit.attention_paged(q, cache, cache[..., :V_DIM], *pages)

    assert_paged(decode(q, cache), q, cache, cache[..., :V_DIM], *pages)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert latent_flags(tmp_path, lambda: decode(q, cache)) == [True]


@pytest.mark.parametrize("caches", ["views", "copies"])
def test_qv_adds_its_products_with_the_values(kernel_server, tmp_path, caches):
    whole_q, cache, table, lengths = latent_call(kernel_server)
    qv, q = whole_q.split([V_DIM, DIM - V_DIM], dim=-1)
    v, k = (x.clone() if caches == "copies" else x for x in cache.split([V_DIM, DIM - V_DIM], dim=-1))
    offsets = torch.arange(3, dtype=torch.int32, device=q.device)
    as_vllm_has_it = {"q_v": qv[:, 0], "max_seqlen_q": 1, "block_table": table, "seqused_k": lengths}
    outs = []

    def call():
        outs.append(flash_attn_with_kvcache(q, k, v, qv=qv, page_table=table, cache_seqlens=lengths))
        outs.append(flash_attn_varlen_func(q[:, 0], k, v, offsets, **as_vllm_has_it)[:, None])

    assert latent_flags(tmp_path, call) == [True]
    for out in outs:
        assert_paged(out, whole_q, cache, v, table, lengths)


def test_qv_stays_latent_where_inductor_fuses_concatenations_as_on_a_gpu(kernel_server, tmp_path):
    whole_q, cache, table, lengths = latent_call(kernel_server)

    @torch.compile(fullgraph=True, options={"force_pointwise_cat": True})
    def decode(whole_q, cache):
        (qv, q), (v, k) = ((x[..., :V_DIM], x[..., V_DIM:]) for x in (whole_q, cache))
        return flash_attn_with_kvcache(q, k, v, qv=qv, page_table=table, cache_seqlens=lengths)

    assert_paged(decode(whole_q, cache), whole_q, cache, cache[..., :V_DIM], table, lengths)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert latent_flags(tmp_path, lambda: decode(whole_q, cache)) == [True]


def test_qv_with_no_pages_sees_the_token_that_is_appended(server):
    whole_q, cache, *_ = latent_call(server)
    (new,), cache, columns = server.tensors((2, 1, 1, DIM), seed=1), cache[:2], [V_DIM, DIM - V_DIM]
    (qv, q), (v, k), (new_v, new_k) = (x.split(columns, dim=-1) for x in (whole_q, cache, new))
    outs = [flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=15, qv=qv), flash_attn_func(q, k, v, qv=qv)]
    assert torch.equal(cache[:, 15:], new)
    table = torch.arange(2, dtype=torch.int32, device=q.device)[:, None]
    for out in outs:
        assert_paged(out, whole_q, cache, v, table, torch.full_like(table[:, 0], 16))


def test_qv_at_deepseeks_widths_gets_a_kernel_with_no_pages(kernel_server):
    whole_q, cache = kernel_server.tensors((2, 3, 2, 576), (2, 16, 1, 576))
    (qv, q), (v, k) = (x.split([512, 64], dim=-1) for x in (whole_q, cache))
    starts = torch.arange(3, dtype=torch.int32, device=q.device)
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    tunekit.stats(reset=True)
    dense = flash_attn_func(q, k, v, qv=qv, causal=True).flatten(0, 1)
    ragged = flash_attn_varlen_func(*packed, 3 * starts, 16 * starts, 3, 16, qv=qv.flatten(0, 1), causal=True)
    assert not tunekit.stats()["fallbacks"]

    operands = Operands(whole_q.flatten(0, 1), cache, v, kv_lengths=16 * starts.diff(), page_table=starts[:2, None])
    settings = Settings(is_causal=True, scale=576**-0.5, align="bottom_right", max_seqlens=(3, 16))
    for out in (dense, ragged):
        assert_right(out, operands, settings)
