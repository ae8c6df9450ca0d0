"""tunekit.flash_attn against flash-attn's documented conventions, worked out in float64 one request at a time."""

import inspect
import math

import pytest
import torch

import tunekit
from tunekit import flash_attn
from tunekit.flash_attn import bert_padding, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

HEADS, KV_HEADS, DIM = 2, 1, 16


def formula(
    q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=None, s_aux=None
):
    """One request's (length, heads, dim) output, and its (heads, length) log-sum-exp."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * (softmax_scale or DIM**-0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    ahead = keys - (queries[:, None] + len(keys) - len(queries))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead > (0 if causal else right)) | (ahead < -left), -math.inf)
    lse = scores.logsumexp(-1)
    if s_aux is not None:
        lse = torch.logaddexp(lse, s_aux[:, None].double())
    return ((scores - lse[..., None]).exp().nan_to_num() @ v).transpose(0, 1), lse


def close(ours, expected):
    torch.testing.assert_close(ours.double(), expected.double(), atol=6e-3, rtol=6e-3)


def ints(server, *values):
    return torch.tensor(values, dtype=torch.int32, device=server.device)


def test_the_positional_arguments_are_flash_attention_2s():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)

    common = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    assert positional(flash_attn_func) == f"q k v {common}"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert positional(flash_attn_varlen_func) == f"q k v {lengths} {common} block_table"
    assert positional(flash_attn_with_kvcache) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2)])
def test_causality_aligns_bottom_right(server, queries, keys):
    q, k, v = server.tensors((1, queries, HEADS, DIM), *[(1, keys, KV_HEADS, DIM)] * 2)
    out = flash_attn_func(q, k, v, causal=True)
    close(out[0], formula(q[0], k[0], v[0], causal=True)[0])
    assert out.is_contiguous()


def test_every_option_with_the_log_sum_exp(server):
    q, k, v = server.tensors((1, 7, HEADS, DIM), *[(1, 20, KV_HEADS, DIM)] * 2)
    slopes, sinks = server.tensors(HEADS, HEADS, dtype=torch.float32)
    options = {
        "softmax_scale": 0.4,
        "window_size": (6, 2),
        "softcap": 2.0,
        "alibi_slopes": slopes.abs(),
        "s_aux": sinks,
    }
    into = torch.empty_like(q)
    out, lse, weights = flash_attn_func(q, k, v, return_attn_probs=True, out=into, num_splits=2, qv=None, **options)
    expected, expected_lse = formula(q[0], k[0], v[0], **options)
    close(into[0], expected)
    close(lse[0], expected_lse)
    assert out is into and weights is None


@pytest.mark.parametrize("packed", [False, True])
def test_gradients(server, packed):
    *inputs, d_out = server.tensors((12, HEADS, DIM), *[(12, KV_HEADS, DIM)] * 2, (12, HEADS, DIM))
    inputs = [x.requires_grad_() for x in inputs]
    if packed:
        out = flash_attn_varlen_func(*inputs, ints(server, 0, 6, 12), ints(server, 0, 6, 12), 6, 6, causal=True)
    else:
        out = flash_attn_func(*(x.unflatten(0, (2, 6)) for x in inputs), 0.0, None, True).flatten(0, 1)
    expected = torch.cat([formula(*(x[rows] for x in inputs), causal=True)[0] for rows in (slice(6), slice(6, 12))])
    close(out, expected)
    for ours, right in zip(*(torch.autograd.grad(y, inputs, d_out.to(y.dtype)) for y in (out, expected)), strict=True):
        close(ours, right)


@pytest.mark.parametrize("form", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_stacked_tensors_with_gradients(server, form):
    qkv, d_out = server.tensors((2, 6, 3, HEADS, DIM), (2, 6, HEADS, DIM))
    qkv.requires_grad_()
    stack, offsets = qkv.flatten(0, 1) if "varlen" in form else qkv, ints(server, 0, 6, 12)
    tensors = (stack,) if "qkv" in form else (stack[..., 0, :, :], stack[..., 1:, :, :])
    lengths = {"varlen_qkvpacked": (offsets, 6), "varlen_kvpacked": (offsets, offsets, 6, 6)}.get(form, ())
    out = getattr(flash_attn, f"flash_attn_{form}_func")(*tensors, *lengths, 0.0, 0.4, causal=True).view_as(d_out)
    expected = torch.stack([formula(*each.unbind(1), causal=True, softmax_scale=0.4)[0] for each in qkv])
    close(out, expected)
    close(*(torch.autograd.grad(y, qkv, d_out.to(y.dtype))[0] for y in (out, expected)))
    server.assert_served()


def test_a_stack_of_the_wrong_height_is_refused():
    with pytest.raises(tunekit.TunekitError, match=r"qkv must be \(..., 3, heads, dim\), not \(1, 4, 2, 1, 8\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.ones(1, 4, 2, 1, 8))


def test_padding_is_taken_out_and_put_back():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]]), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert torch.equal(tokens, torch.cat([x[0, 1:3], x[1]]))
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6, 7], [0, 2, 6], 4, [2, 3])
    assert offsets.dtype == used.dtype == torch.int32

    padded = bert_padding.pad_input(*bert_padding.unpad_input(x, mask)[:2], 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float())


@pytest.mark.parametrize("form", ["cu_seqlens_k", "seqused_k", "seqused_k without pages"])
def test_packed_queries_over_pages(server, form):
    q, k, v = server.tensors((4, HEADS, DIM), *[(4, 8, KV_HEADS, DIM)] * 2)
    table = ints(server, [2, 0], [1, 3])
    keys, values = (x[table].flatten(1, 2) for x in (k, v))
    options = {"cu_seqlens_q": ints(server, 0, 3, 4), "max_seqlen_q": 3, "max_seqlen_k": 16, "causal": True}
    if form == "cu_seqlens_k":
        out = flash_attn_varlen_func(q, k, v, cu_seqlens_k=ints(server, 0, 11, 16), block_table=table, **options)
    elif form == "seqused_k":
        out = flash_attn_varlen_func(q, k, v, seqused_k=ints(server, 11, 5), page_table=table, **options)
    else:
        options |= {"cu_seqlens_k": ints(server, 0, 16, 32), "seqused_k": ints(server, 11, 5)}
        out = flash_attn_varlen_func(q, keys.flatten(0, 1), values.flatten(0, 1), **options)
    close(out[:3], formula(q[:3], keys[0, :11], values[0, :11], causal=True)[0])
    close(out[3:], formula(q[3:], keys[1, :5], values[1, :5], causal=True)[0])


CACHES = {
    "an int": {"cache_seqlens": 9},
    "lengths": {},
    "batch indices": {"cache_batch_idx": (3, 0)},
    "left padding": {"cache_leftpad": (4, 1)},
    "both, heads first": {"cache_batch_idx": (3, 0), "cache_leftpad": (4, 1)},
    "pages": {"block_table": ([2, 0], [3, 1]), "cache_seqlens": (15, 3)},
    "pages and left padding": {"block_table": ([2, 0], [3, 1]), "cache_seqlens": (15, 3), "cache_leftpad": (4, 1)},
}


@pytest.mark.parametrize("form", CACHES)
def test_appending_in_place_and_attending(server, form):
    q, k, v = server.tensors((2, 2, HEADS, DIM), *[(2, 2, 2, DIM)] * 2)
    caches = server.tensors(*[(4, 16, 2, DIM)] * 2, seed=1)
    if "heads first" in form:
        caches = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in caches]
    given = {"cache_seqlens": (9, 3)} | CACHES[form]
    options = {name: ints(server, *value) if isinstance(value, tuple) else value for name, value in given.items()}
    expected_caches = [x.clone() for x in caches]
    out, lse = flash_attn_with_kvcache(q, *caches, k, v, causal=True, return_softmax_lse=True, **options)

    for request in range(2):
        end = given["cache_seqlens"] if form == "an int" else given["cache_seqlens"][request]
        pages = given["block_table"][request] if "pages" in form else [given.get("cache_batch_idx", (0, 1))[request]]
        seen = []
        for cache, new in zip(expected_caches, (k, v), strict=True):
            tokens = cache[pages].flatten(0, 1)
            tokens[end : end + 2] = new[request]
            cache[pages] = tokens.unflatten(0, (-1, 16))
            seen.append(tokens[given.get("cache_leftpad", (0, 0))[request] : end + 2])
        expected, expected_lse = formula(q[request], *seen, causal=True)
        close(out[request], expected)
        close(lse[request], expected_lse)
    assert all(map(torch.equal, caches, expected_caches))


@pytest.mark.parametrize(("pages", "written"), [((-1, 2, 99), [2]), ((-1, -1, 4), [])])
def test_a_token_with_no_page_is_written_nowhere(server, pages, written):
    q, k, v = server.tensors((3, 1, HEADS, DIM), *[(3, 1, KV_HEADS, DIM)] * 2)
    k_cache, v_cache = torch.zeros(2, 4, 8, KV_HEADS, DIM, dtype=q.dtype, device=q.device)
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0, block_table=ints(server, *pages)[:, None])
    assert k_cache.flatten(1).any(1).nonzero().flatten().tolist() == written
    assert not written or (torch.equal(v_cache[2, 0], v[1, 0]) and torch.equal(out[1, 0, :1], v[1, 0]))


@pytest.mark.parametrize("rows", [None, (0, 1)])
def test_a_request_whose_new_token_finds_the_cache_full_gets_nan(server, rows):
    q, *caches, k, v = server.tensors((2, 1, HEADS, DIM), *[(2, 8, KV_HEADS, DIM)] * 2, *[(2, 1, KV_HEADS, DIM)] * 2)
    places = {"cache_seqlens": ints(server, 8, 7), "cache_batch_idx": rows and ints(server, *rows)}
    out = flash_attn_with_kvcache(q, *caches, k, v, **places)
    assert out[0].isnan().all()
    close(out[1], formula(q[1], caches[0][1], caches[1][1])[0])


def test_an_8_bit_cache_with_descales(server):
    q, *caches, k, v = server.tensors((2, 1, HEADS, DIM), *[(2, 8, KV_HEADS, DIM)] * 2, *[(2, 1, KV_HEADS, DIM)] * 2)
    k_cache, v_cache, k, v = (x.to(torch.float8_e4m3fn) for x in (*caches, k, v))
    k_descale, v_descale = (torch.tensor(factor, device=q.device).expand(2, KV_HEADS) for factor in (0.3, 2.0))
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=7, k_descale=k_descale, v_descale=v_descale)
    assert torch.equal(k_cache[:, 7:].float(), k.float())
    close(out[1], formula(q[1], 0.3 * k_cache[1].double(), 2 * v_cache[1].double())[0])


Q, CACHE, INDEX = torch.ones(1, 1, 1, 8), torch.zeros(1, 4, 1, 8), torch.zeros(1, dtype=torch.int32)
OFFSETS = torch.tensor([0, 1], dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rotary_cos": Q, "rotary_sin": Q}, "rotary_cos"),
        ({"attention_chunk": 4}, "argument attention_chunk"),
        ({"qv": Q[..., :4]}, "qv must be a torch.float32 tensor of shape"),
        ({"cp_world_size": 2}, "argument cp_world_size"),
        ({"cu_seqlens_k_new": OFFSETS}, "cu_seqlens_k_new is not supported with k and v"),
        ({"sinks": Q, "s_aux": Q}, "only one of sinks and s_aux"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": 4}, "the cache holds 4"),
        ({"cache_seqlens": INDEX.long()}, "cache_seqlens must be int32"),
        ({"v": None}, "v must be a tensor"),
        ({"k": Q.half()}, "k must be a torch.float32 tensor"),
        ({"block_table": INDEX[None], "cache_batch_idx": INDEX}, "only one of block_table and cache_batch_idx"),
    ],
)
def test_what_is_unsupported_is_named_before_anything_is_written(options, cause):
    with pytest.raises(tunekit.TunekitError, match=cause):
        flash_attn_with_kvcache(Q, CACHE, CACHE, **{"k": Q, "v": Q, "cache_seqlens": 0} | options)
    assert not CACHE.any()


def test_training_options_that_cannot_be_honoured_are_named():
    with pytest.raises(tunekit.TunekitError, match="return_attn_probs"):
        flash_attn_func(Q, Q, Q, 0.1, return_attn_probs=True)
    offsets = torch.tensor([0, 1], dtype=torch.int32)
    with pytest.raises(tunekit.TunekitError, match="seqused_q"):
        flash_attn_varlen_func(Q[0], Q[0], Q[0], offsets, offsets, 1, 1, seqused_q=INDEX)
    with pytest.raises(tunekit.TunekitError, match="block_table does not combine with dropout_p"):
        flash_attn_varlen_func(Q[0], CACHE, CACHE, offsets, offsets, 1, 1, 0.1, block_table=INDEX[None])


@pytest.mark.parametrize(
    "call",
    [
        lambda: flash_attn_func(Q, Q, Q, 0.25, True),
        lambda: flash_attn_func(Q, Q, Q, 0.25, False),
        lambda: flash_attn_func(Q, Q, Q, None, causal=True),
        lambda: flash_attn_func(Q, Q, Q, 0.0, None, True, (-1, -1), torch.ones(1)),  # slopes, before there was softcap
        lambda: flash_attn_varlen_func(Q[0], Q[0], Q[0], OFFSETS, OFFSETS, 1, 1, 0.25, True),
        lambda: flash_attn_varlen_func(Q[0], Q[0], Q[0], OFFSETS, OFFSETS, 1, 1, None, None, 0.25, True),
        lambda: flash_attn_with_kvcache(Q, CACHE, CACHE, *[None] * 8, True),
    ],
)
def test_the_order_of_another_release_is_refused(call):
    with pytest.raises(tunekit.TunekitError, match="must be in FlashAttention-2's order"):
        call()


@pytest.mark.parametrize(
    "idle",
    [
        {"cu_seqlens_k_new": OFFSETS},
        {"cp_world_size": 1, "cp_rank": 0, "cp_tot_seqused_k": INDEX},
        {"ver": 3},
        {"rotary_seqlens": INDEX, "rotary_interleaved": True},
        {"dropout_p": 0.0, "deterministic": True, "return_lse": False},
    ],
    ids=" ".join,
)
def test_arguments_that_change_nothing_are_taken(idle):
    q, k, v = torch.randn(3, 1, 4, 1, 8)
    for function in (flash_attn_func, flash_attn_with_kvcache):
        assert torch.equal(function(q, k, v, **idle), function(q, k, v))


def test_return_lse_and_a_window_in_a_tensor(server):
    q, k, v = server.tensors((1, 7, HEADS, DIM), *[(1, 7, KV_HEADS, DIM)] * 2)
    offsets, expected = ints(server, 0, 7), formula(q[0], k[0], v[0], window_size=(2, -1))
    for window in (ints(server, 2, -1), tuple(ints(server, 2, -1))):
        options = {"window_size": window, "return_lse": True}
        packed = flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 7, 7, **options)
        dense = [
            [x[0] for x in function(q, k, v, **options)] for function in (flash_attn_func, flash_attn_with_kvcache)
        ]
        for out, lse in (packed, *dense):
            close(out, expected[0])
            close(lse, expected[1])


@pytest.mark.parametrize("form", ["packed", "seqused_k", "cache"])
def test_the_longest_length_may_be_a_tensor_in_one_graph(server, form):
    q, k, v = server.tensors((8, HEADS, DIM), *[(8, KV_HEADS, DIM)] * 2)

    def attend(q, offsets):
        longest, lengths = offsets.diff().max(), offsets.diff()
        if form == "cache":
            caches = (x.expand(2, -1, -1, -1) for x in (k, v))
            return flash_attn_with_kvcache(
                q, *caches, cache_seqlens=lengths, cu_seqlens_q=offsets, max_seqlen_q=longest
            )
        used = lengths if form == "seqused_k" else None
        return flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=True, seqused_k=used)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for offsets in (ints(server, 0, 3, 8), ints(server, 0, 7, 8)):
        close(compiled(q, offsets), attend(q, offsets))


def test_a_repeated_decode_from_pages_is_right_and_still_refuses_bad_lengths(server):
    q, k_cache, v_cache = server.tensors((2, 1, HEADS, DIM), *[(2, 8, KV_HEADS, DIM)] * 2)
    table = ints(server, 1, 0)[:, None]
    for keys in (3, 8):
        out = flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=ints(server, keys, 5), block_table=table)
        close(out[0], formula(q[0], k_cache[1, :keys], v_cache[1, :keys])[0])
    with pytest.raises(tunekit.TunekitError, match="cache_seqlens must be int32"):
        flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=ints(server, 3), block_table=table)


def test_a_decode_step_compiles_into_one_graph(server):
    q, k, v, *caches = server.tensors((2, 1, HEADS, DIM), *[(2, 1, KV_HEADS, DIM)] * 2, *[(2, 8, KV_HEADS, DIM)] * 2)
    copies, lengths = [x.clone() for x in caches], ints(server, 3, 5)
    step = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    close(step(q, *copies, k, v, cache_seqlens=lengths), flash_attn_with_kvcache(q, *caches, k, v, None, None, lengths))
    assert all(map(torch.equal, copies, caches))


@pytest.mark.gpu
def test_a_captured_decode_step_follows_its_lengths_and_pages():
    q, k, v = torch.randn(3, 2, 1, 2, 64, device="cuda", dtype=torch.float16)
    caches = torch.randn(2, 4, 16, 2, 64, device="cuda", dtype=torch.float16)
    lengths, table = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([3, 5], [[0, 1], [2, 3]]))

    def step(caches):
        return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)

    step(caches)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(caches)
    lengths += 15
    table.copy_(table.flip(0))
    copies = caches.clone()
    graph.replay()
    close(out, step(copies))
    assert torch.equal(caches, copies)
