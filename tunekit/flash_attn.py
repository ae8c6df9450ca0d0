"""flash-attn's three main functions on tunekit's kernels: `from tunekit.flash_attn import flash_attn_func`.

The positional arguments are FlashAttention-2's. Causality and windows align bottom right, and K and V may have fewer
heads than Q. These keywords of FlashAttention-3, vLLM and SGLang are taken too:

    everywhere    out, return_softmax_lse, and sinks (also as s_aux or learnable_sink)
    with pages    page_table for block_table, and k_descale and v_descale for a float8_e4m3fn cache
    ignored       num_splits, pack_gqa, sm_margin, scheduler_metadata and fa_version, which are only hints

Any other argument that is in use raises a `TunekitError` with its name. A row that sees no key has a log-sum-exp of
-inf, where FlashAttention-2 gives +inf.
"""

from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.kv_cache import PagedCache
from tunekit.runtime.attention import attention, attention_paged, attention_varlen

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_HINTS = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "fa_version", "ver", "min_seqlen_k")
# These qualify what is refused (rotation, context parallelism, packed new keys) or absent (gradients over a cache).
_IDLE = ("rotary_interleaved", "rotary_seqlens", "cp_tot_seqused_k", "deterministic", "cu_seqlens_k_new")
_TAKEN = ("return_lse", "max_seqlen_k")
_SINKS = ("sinks", "s_aux", "learnable_sink")
_DESCALES = ("q_descale", "k_descale", "v_descale")  # as in FlashAttention-3, they apply only to 8-bit tensors
_Window = tuple[int | None, int | None] | Tensor | None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    **more: Any,
) -> Any:
    """Attention on (batch, length, heads, dim), with gradients.

    `return_attn_probs` gives (output, log-sum-exp, None): the weights themselves are never stored.
    """
    _require_axes(4, q=q, k=k, v=v)
    _check_order(dropout_p, softmax_scale, causal, softcap, "v, dropout_p, softmax_scale, causal")
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes, more)
    options |= _training(dropout_p, deterministic, return_attn_probs)
    options["return_lse"] |= return_attn_probs or return_softmax_lse
    result = _attend_by_rows(q, k, v, **options)
    return _returned(result, out, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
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
    table = _one_of(block_table=block_table, page_table=page_table)
    _check_order(dropout_p, softmax_scale, causal, softcap, "max_seqlen_k, dropout_p, softmax_scale, causal")
    _require_axes(3, q=q)
    _require_axes(3 if table is None else 4, k=k, v=v)
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes, more)
    options["return_lse"] |= return_attn_probs or return_softmax_lse
    if max_seqlen_q is None:
        raise TunekitError("max_seqlen_q is required")
    max_seqlen_q, max_seqlen_k = _on_host(max_seqlen_q), _on_host(max_seqlen_k)
    if table is None:
        if cu_seqlens_k is None or max_seqlen_k is None:
            raise TunekitError("without block_table, cu_seqlens_k and max_seqlen_k are required")
        if seqused_k is None:
            options |= _training(dropout_p, deterministic, return_attn_probs)
            result = attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options)
            return _returned(result, out, return_attn_probs)
        _require_axes(1, cu_seqlens_k=cu_seqlens_k)
        width = k.shape[0] if torch.compiler.is_compiling() else max_seqlen_k  # a graph may not know the latter
        rows = cu_seqlens_k[:-1, None] + torch.arange(width, dtype=torch.int32, device=k.device)
        cache = PagedCache(k[:, None], v[:, None], rows)
    else:
        cache = PagedCache(k, v, table)

    if dropout_p or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
        name = "seqused_k" if table is None else "block_table"
        raise TunekitError(f"{name} does not combine with dropout_p or gradients: use torch.no_grad()")
    if seqused_k is None:
        if cu_seqlens_k is None:
            raise TunekitError("block_table needs seqused_k or cu_seqlens_k")
        seqused_k = cu_seqlens_k.diff()
    options |= _cache_scales(k, more) | {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
    return _returned(attention_paged(q, *cache, seqused_k, out=out, **options), None, return_attn_probs)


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
    window_size: _Window = (-1, -1),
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
    table = _one_of(block_table=block_table, page_table=page_table)
    _check_order(0.0, softmax_scale, causal, softcap, "cache_leftpad, block_table, softmax_scale, causal")
    _require_axes(4 if cu_seqlens_q is None else 3, q=q)
    _require_axes(4, k_cache=k_cache, v_cache=v_cache)
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes, more)
    options["return_lse"] |= return_softmax_lse

    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    _require_indices(batch, q.device, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    if table is not None:
        _one_of(block_table=table, cache_batch_idx=cache_batch_idx)
        _require_indices(batch, q.device, axes=2, block_table=table)
    elif cache_batch_idx is None and k_cache.shape[0] < batch:
        raise TunekitError(f"q has {batch} requests, but k_cache has {k_cache.shape[0]} rows")
    if k is not None and more.get("cu_seqlens_k_new") is not None:
        raise TunekitError("cu_seqlens_k_new is not supported with k and v: write them into the cache before the call")
    new_tokens = _new_tokens(k, v, k_cache, v_cache, batch, cache_seqlens)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    ends = capacity if cache_seqlens is None else cache_seqlens
    if isinstance(ends, Tensor):
        _require_indices(batch, q.device, cache_seqlens=ends)
    elif not 0 <= ends <= capacity - new_tokens:
        raise TunekitError(f"cache_seqlens is {ends} and {new_tokens} tokens are new, but the cache holds {capacity}")

    indirect = (table, cache_batch_idx, cache_leftpad, cu_seqlens_q)
    in_order = all(each is None for each in indirect) and k_cache.element_size() > 1
    if in_order and not isinstance(ends, Tensor):
        keys, values = k_cache[:batch, : ends + new_tokens], v_cache[:batch, : ends + new_tokens]
        if k is not None and v is not None:
            keys[:, ends:], values[:, ends:] = k, v
        return _returned(_attend_by_rows(q, keys, values, **options), out)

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
        return _returned(_attend_by_rows(q, k_cache[:batch], v_cache[:batch], kv_lengths=ends, **options), out)

    assert table is not None
    cache = PagedCache(k_cache, v_cache, table)
    if cache_leftpad is not None:
        cache, ends = cache.from_token(cache_leftpad), (ends - cache_leftpad).clamp(min=0)
    options |= _cache_scales(k_cache, more) | {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": _on_host(max_seqlen_q)}
    return attention_paged(q, *cache, ends, out=out, **options)


def _attend_by_rows(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Any) -> Any:
    """`attention` on (batch, length, heads, dim)."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    result = attention(q, k, v, enable_gqa=True, align="bottom_right", return_lse=return_lse, **options)
    output = (result[0] if return_lse else result).transpose(1, 2).contiguous()
    return (output, result[1]) if return_lse else output


def _returned(result: Any, out: Tensor | None, return_attn_probs: bool = False) -> Any:
    output, *lse = result if isinstance(result, tuple) else (result,)
    if out is not None:
        if (out.shape, out.dtype) != (output.shape, output.dtype):
            raise TunekitError(f"out must be a {output.dtype} tensor of shape {tuple(output.shape)}")
        output = out.copy_(output)
    if return_attn_probs:
        return output, *lse, None
    return (output, *lse) if lse else output


def _check_order(dropout_p: object, scale: object, causal: object, softcap: object, order: str) -> None:
    """Other releases order their arguments otherwise, and a flag in the place of the scale would pass for 0 or 1."""
    if dropout_p is None or isinstance(scale, bool) or isinstance(causal, float | tuple) or isinstance(softcap, Tensor):
        raise TunekitError(
            f"the positional arguments must be in FlashAttention-2's order (..., {order}, window_size, softcap). "
            "FlashAttention-3 and others have another order: pass these arguments by name"
        )


def _options(
    q: Tensor,
    scale: float | None,
    causal: bool,
    window: _Window,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    more: dict[str, Any],
) -> dict[str, Any]:
    """The arguments that all of tunekit's functions take."""
    for name, value in more.items():
        neutral = 1 if name == "cp_world_size" else 0
        unused = value is None or (isinstance(value, int | float) and value == neutral)
        if not unused and name not in (*_HINTS, *_IDLE, *_TAKEN, *_SINKS, *_DESCALES):
            raise TunekitError(f"tunekit.flash_attn does not support the argument {name}")
    if q.element_size() == 1:
        raise TunekitError("8-bit q and q_descale are not supported here: tunekit.attention takes 8-bit Q and K")
    sides = (-1, -1) if window is None else tuple(-1 if side is None or side < 0 else _on_host(side) for side in window)
    return {
        "return_lse": bool(more.get("return_lse")),
        "scale": scale,
        "is_causal": causal,
        "window_size": None if sides == (-1, -1) else sides,
        "softcap": softcap if softcap and softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "sinks": _one_of(**{name: more.get(name) for name in _SINKS}),
    }


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    if dropout_p and return_attn_probs:
        raise TunekitError("return_attn_probs is not supported with dropout: the dropped weights are never stored")
    return {"dropout_p": dropout_p, "deterministic": deterministic or None}


def _cache_scales(k_cache: Tensor, more: dict[str, Any]) -> dict[str, Any]:
    """flash-attn's are (batch, heads), and tunekit's serve the whole batch."""
    scales = {}
    for name in ("k", "v") if k_cache.element_size() == 1 else ():
        scale = more.get(f"{name}_descale")
        if isinstance(scale, Tensor) and scale.ndim == 2:
            if scale.shape[0] > 1 and scale.stride(0):
                raise TunekitError(f"{name}_descale must serve all requests: pass one row, or an expanded one")
            scale = scale[0]
        scales[f"{name}_scale"] = scale
    return scales


def _new_tokens(k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, batch: int, cache_seqlens: object) -> int:
    """How many each request appends."""
    if k is None and v is None:
        return 0
    _require_axes(4, k=k, v=v)
    if cache_seqlens is None:
        raise TunekitError("k and v need cache_seqlens, which says where to write them")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (batch, k.shape[1], *cache.shape[2:])
        if (new.shape, new.dtype, new.device) != (shape, cache.dtype, cache.device):
            raise TunekitError(f"{name} must be a {cache.dtype} tensor of shape {shape} on {cache.device}")
    return int(k.shape[1])


def _one_of(**named: Tensor | None) -> Tensor | None:
    given = [name for name, value in named.items() if value is not None]
    if len(given) > 1:
        raise TunekitError(f"give only one of {' and '.join(given)}")
    return named[given[0]] if given else None


def _require_axes(axes: int, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.ndim != axes:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TunekitError(f"{name} must be a tensor with {axes} axes, not {found}")


def _require_indices(batch: int, device: torch.device, axes: int = 1, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            _require_axes(axes, **{name: tensor})
            if (tensor.dtype, tensor.shape[0], tensor.device) != (torch.int32, batch, device):
                raise TunekitError(f"{name} must be int32 on {device}, with one row for each of the {batch} requests")


def _on_host(length: Any) -> Any:
    """flash-attn takes `lengths.max()` as it is, and synchronises to read it."""
    return length.item() if isinstance(length, Tensor) else length
