"""flash-attn's three main functions. Causality and windows align bottom right, and K and V may have fewer heads."""

import math
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.flash_attn import arguments
from tunekit.integrations.flash_attn.arguments import Window, on_host, one_of, require_axes, require_indices
from tunekit.integrations.flash_attn.latent import joined, needs_pages
from tunekit.integrations.flash_attn.paged_cache import PagedCache
from tunekit.integrations.flash_attn.short_cut import with_short_cut
from tunekit.runtime.attention import attention, attention_paged, attention_varlen
from tunekit.runtime.eligibility import needs_gradients
from tunekit.runtime.inputs.operands import Operands


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    **more: Any,
) -> Any:
    """Attention on (batch, length, heads, dim). `return_attn_probs` gives (output, log-sum-exp, None)."""
    require_axes(4, q=q, k=k, v=v)
    options = arguments.options_of(q, softmax_scale, causal, window_size, softcap, alibi_slopes, more)
    options["return_lse"] |= return_attn_probs or return_softmax_lse
    if (qv := arguments.qv_of(q, v, more)) is not None:
        q, k, v = joined(qv, q, k, v)
    if qv is not None and needs_pages(q, k, dropout_p):  # each sequence is then one page
        table = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)[:, None]
        lengths = torch.full_like(table[:, 0], k.shape[1])
        return _flash_result(attention_paged(q, k, v, table, lengths, **options), out, return_attn_probs)
    options |= arguments.training_options(dropout_p, deterministic, return_attn_probs)
    return _flash_result(_token_major_attention(q, k, v, **options), out, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    **more: Any,
) -> Any:
    """Attention on sequences packed end to end, as (total, heads, dim), with gradients.

    With `block_table`, k and v are (pages, page size, heads, dim). `seqused_k` gives each sequence's number of keys.
    Neither of the two takes dropout or gradients.
    """
    table = one_of(block_table=block_table, page_table=page_table)
    require_axes(3, q=q)
    require_axes(3 if table is None else 4, k=k, v=v)
    options = arguments.options_of(q, softmax_scale, causal, window_size, softcap, alibi_slopes, more)
    options["return_lse"] |= return_attn_probs or return_softmax_lse
    if (qv := arguments.qv_of(q, v, more)) is not None:
        q, k, v = joined(qv, q, k, v)
    longest_query, longest_key = on_host(max_seqlen_q), on_host(max_seqlen_k)
    if table is None and seqused_k is None and not (qv is not None and needs_pages(q, k, dropout_p)):
        options |= arguments.training_options(dropout_p, deterministic, return_attn_probs)
        result = attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, longest_query, longest_key, **options)
        return _flash_result(result, out, return_attn_probs)

    if dropout_p or needs_gradients(Operands(q, k, v)):
        name = "seqused_k" if table is None else "block_table"
        raise TunekitError(f"{name} does not combine with dropout_p or gradients: use torch.no_grad()")
    if table is None or seqused_k is None:
        require_axes(1, cu_seqlens_k=cu_seqlens_k)
    if table is None:  # each key is then a page. A graph may not know the longest length
        width = k.shape[0] if longest_key is None or torch.compiler.is_compiling() else longest_key
        table = cu_seqlens_k[:-1, None] + torch.arange(width, dtype=torch.int32, device=k.device)
        k, v = k[:, None], v[:, None]
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    options |= arguments.cache_scales(k, more) | {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": longest_query}
    return _flash_result(attention_paged(q, k, v, table, lengths, out=out, **options), None, return_attn_probs)


@with_short_cut
@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    out: Tensor | None = None,
    **more: Any,
) -> Any:
    """Write `k` and `v` into the caches in place, if they are given, and attend over the caches. No gradients.

    k_cache, v_cache   (batch, most tokens, heads, dim), or (pages, page size, heads, dim) with `block_table`
    cache_seqlens      where each request's tokens end before `k` and `v` are written. None: the caches are full
    cache_batch_idx    the row of the caches that each request has
    cache_leftpad      where each request's tokens start. `cache_seqlens` includes this padding
    """
    if rotary_cos is not None or rotary_sin is not None:
        raise TunekitError("rotary_cos and rotary_sin are not supported: rotate q and k before the call")
    table = one_of(block_table=block_table, page_table=page_table)
    require_axes(4 if cu_seqlens_q is None else 3, q=q)
    require_axes(4, k_cache=k_cache, v_cache=v_cache)
    more["num_splits"] = num_splits
    options = arguments.options_of(q, softmax_scale, causal, window_size, softcap, alibi_slopes, more)
    options["return_lse"] |= return_softmax_lse
    qv = arguments.qv_of(q, v_cache, more)

    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    require_indices(batch, q.device, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    if table is not None:
        one_of(block_table=table, cache_batch_idx=cache_batch_idx)
        require_indices(batch, q.device, axes=2, block_table=table)
    elif cache_batch_idx is None and k_cache.shape[0] < batch:
        raise TunekitError(f"q has {batch} requests, but k_cache has {k_cache.shape[0]} rows")
    if k is not None and more.get("cu_seqlens_k_new") is not None:
        raise TunekitError("cu_seqlens_k_new is not supported with k and v: write them into the cache before the call")
    new_tokens = arguments.count_new_tokens(k, v, k_cache, v_cache, batch, cache_seqlens)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    ends = capacity if cache_seqlens is None else cache_seqlens
    if isinstance(ends, Tensor):
        require_indices(batch, q.device, cache_seqlens=ends)
    elif not 0 <= ends <= capacity - new_tokens:
        raise TunekitError(f"cache_seqlens is {ends} and {new_tokens} tokens are new, but the cache holds {capacity}")

    indirect = (table, cache_batch_idx, cache_leftpad, cu_seqlens_q, qv)  # only `attention_paged` takes these
    in_order = all(each is None for each in indirect) and k_cache.element_size() > 1
    if in_order and not isinstance(ends, Tensor):
        keys, values = k_cache[:batch, : ends + new_tokens], v_cache[:batch, : ends + new_tokens]
        if k is not None and v is not None:
            keys[:, ends:], values[:, ends:] = k, v
        return _flash_result(_token_major_attention(q, keys, values, **options), out)

    if not isinstance(ends, Tensor):
        ends = torch.full((batch,), ends, dtype=torch.int32, device=q.device)
    if table is None and (new_tokens or not in_order):  # each row of the caches is then one page
        rows = torch.arange(batch, dtype=torch.int32, device=q.device) if cache_batch_idx is None else cache_batch_idx
        table = rows[:, None]
    if k is not None and v is not None and new_tokens:
        assert table is not None
        PagedCache(k_cache, v_cache, table).append(k, v, ends)
        ends = ends + new_tokens
    if in_order:
        result = _token_major_attention(q, k_cache[:batch], v_cache[:batch], kv_lengths=ends, **options)
        if new_tokens:  # `attention` clamps its lengths, which would hide that a token has found no room
            output = result[0] if options["return_lse"] else result
            output.masked_fill_((ends > capacity).view(-1, 1, 1, 1), math.nan)
        return _flash_result(result, out)

    assert table is not None
    if qv is not None:
        q, k_cache, v_cache = joined(qv, q, k_cache, v_cache)
    cache = PagedCache(k_cache, v_cache, table)
    if cache_leftpad is not None:
        cache, ends = cache.from_token(cache_leftpad), (ends - cache_leftpad).clamp(min=0)
    options |= arguments.cache_scales(k_cache, more)
    options |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": on_host(max_seqlen_q)}
    return attention_paged(q, *cache, ends, out=out, **options)


def _token_major_attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Any) -> Any:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    result = attention(q, k, v, enable_gqa=True, align="bottom_right", return_lse=return_lse, **options)
    output = (result[0] if return_lse else result).transpose(1, 2).contiguous()
    return (output, result[1]) if return_lse else output


def _flash_result(result: Any, out: Tensor | None, return_attn_probs: bool = False) -> Any:
    output, *lse = result if isinstance(result, tuple) else (result,)
    if out is not None:
        if (out.shape, out.dtype) != (output.shape, output.dtype):
            raise TunekitError(f"out must be a {output.dtype} tensor of shape {tuple(output.shape)}")
        output = out.copy_(output)
    if return_attn_probs:
        return output, *lse, None
    return (output, *lse) if lse else output
