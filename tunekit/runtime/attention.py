"""The home of `attention`, `attention_varlen`, `attention_paged` and `explain`.

The first three pass on the first fields of `Operands` and `Settings` in plain tuples. Making the named ones would add a
fifth to the host time of a repeated call.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunekit.kernels.tensors import INPUTS
from tunekit.runtime.dispatch import explanation_of, serve
from tunekit.runtime.explanation import Explanation
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings, as_key, whole_number
from tunekit.runtime.packed import rows_of, serve_packed
from tunekit.runtime.routes import known_plain
from tunekit.table.files import TableSource


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    align: str = "top_left",
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
    return_lse: bool = False,
    table: TableSource | None = None,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, by a tuned kernel where the table has one.

    Query i sits at position p = i, or with `align="bottom_right"` at p = i + keys - queries. A row that sees no key
    gives zeros. The arguments up to `enable_gqa` are SDPA's; the others are:

    window_size            (left, right) keeps the keys p - left <= j <= p + right; -1 is unbounded
    softcap                c turns a scaled score s into c * tanh(s / c)
    alibi_slopes           fp32, (heads,) or (batch, heads): then subtracts slope * |p - j|
    q_lengths, kv_lengths  int32, (batch,): the rows in use. The others may hold anything
    q_scale, k_scale       for an int8 or float8_e4m3fn query and key: one factor, or fp32 ones for each head
    sinks                  (heads,): a logit that joins each row's softmax, unscaled and uncapped, and has no value
    deterministic          gradients repeat bit for bit. None follows `torch.use_deterministic_algorithms`
    batch_invariant        a token gets the same bits in any batch, chunk or page, or else the call raises. None follows
                           the environment variable TUNEKIT_BATCH_INVARIANT
    return_lse             returns (output, log-sum-exp of each row's scores in fp32)
    table                  serves this call in place of the table of `use_table`
    """
    if window_size is not None:
        window_size = as_key(window_size)
    settings = (
        dropout_p, is_causal, scale, enable_gqa, window_size, softcap, align, return_lse, None, table,
        deterministic, batch_invariant,
    )  # fmt: skip
    if not attn_mask is alibi_slopes is q_lengths is kv_lengths is q_scale is k_scale is sinks is None:
        tensors = query, key, value, attn_mask, alibi_slopes, q_lengths, kv_lengths, q_scale, k_scale, None, sinks
        return traced_or_served(tensors, settings)
    if is_dynamo_compiling():
        return traced_or_served((query, key, value), settings)
    # `serve`, spelt out for the commonest call: at these sizes each Python function call shows.
    if route := known_plain(query, key, value, settings):
        _, tally, run = route
        tally.calls += 1
        return run(query, key, value)
    return serve((query, key, value), settings)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    window_size: tuple[int, int] | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    align: str = "bottom_right",
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    table: TableSource | None = None,
) -> Any:
    """`attention` on sequences that are packed end to end, as (total, heads, dim).

    `cu_seqlens_*` are the batch + 1 rising int32 offsets at which the sequences start and the last one ends. The host
    never reads them, so no sequence may be longer than `max_seqlen_*`. The log-sum-exp is (heads, total).
    `out` receives the output.
    """
    given = q, k, v, None, alibi_slopes, cu_seqlens_q, cu_seqlens_k, q_scale, k_scale, None, sinks
    window_size, longest = as_key(window_size), as_key((max_seqlen_q, max_seqlen_k))
    settings = (
        dropout_p, is_causal, scale, enable_gqa, window_size, softcap, align, return_lse, longest, table,
        deterministic, batch_invariant,
    )  # fmt: skip
    return traced_or_served(given, settings) if out is None else serve_packed(given, settings, out)


def attention_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    batch_invariant: bool | None = None,
    shared_prefix: int = 0,
    return_lse: bool = False,
    out: Tensor | None = None,
    table: TableSource | None = None,
) -> Any:
    """`attention` over keys and values that lie in pages. Causality and windows align bottom right.

    q                  (batch, length, heads, dim), or (total, heads, dim) with `cu_seqlens_q` and `max_seqlen_q`
    k_cache, v_cache   (pages, page size, K/V heads, dim), of q's dtype or float8_e4m3fn. Where `v_cache` is a view of
                       `k_cache`'s first columns, as in latent attention, each page is read once
    page_table         int32, (batch, most pages): each request's pages, in order. Unused ones may hold anything
    kv_lengths         int32, (batch,): each request's keys, the new tokens among them
    k_scale, v_scale   for a float8_e4m3fn cache: one factor, or fp32 ones for each K/V head
    shared_prefix      the leading keys, in whole pages, that all requests have in common. It changes only the speed
    out                receives the output

    The host reads no tensor. The log-sum-exp is (batch, heads, length), or (heads, total).
    """
    given = (
        q, k_cache, v_cache, None, alibi_slopes, cu_seqlens_q, kv_lengths, None, k_scale, v_scale, sinks, page_table
    )  # fmt: skip
    window_size = None if window_size is None else as_key(window_size)
    longest = None if max_seqlen_q is None else as_key((max_seqlen_q, 0))
    if type(shared_prefix) is not int:  # 2.0 would find the route of 2, and so escape its check
        shared_prefix = whole_number("shared_prefix", shared_prefix)
    settings = (
        0.0, is_causal, scale, True, window_size, softcap, "bottom_right", return_lse, longest, table,
        None, batch_invariant, shared_prefix,
    )  # fmt: skip
    return serve_packed(given, settings, out)


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """What serves `attention` on these arguments, or one of its siblings on theirs, and why.

    Those are `attention_varlen`, `attention_paged` and `flex_attention`. It builds and loads the kernel as the call
    would, since that can change the answer, but does not run it.
    """
    flex = not kwargs.keys().isdisjoint(("score_mod", "block_mask", "kernel_options", "return_aux"))
    if flex or any(callable(argument) or hasattr(argument, "mask_mod") for argument in args[3:5]):
        from tunekit.runtime.flex.entry import explain_flex

        return explain_flex(*args, **kwargs)
    return explanation_of(*split_arguments(args, kwargs))


def split_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Operands, Settings]:
    """Those of a call of SDPA, or of one of the three functions above."""
    packed = len(args) == 7 or "max_seqlen_k" in kwargs
    paged = not packed and ("page_table" in kwargs or (len(args) > 3 and _is_page_table(args[3], args[4:], kwargs)))
    bound = _SIGNATURES[attention_varlen if packed else attention_paged if paged else attention].bind(*args, **kwargs)
    bound.apply_defaults()
    named = Settings._field_defaults | {FIELD_NAMES.get(name, name): value for name, value in bound.arguments.items()}
    if packed:
        named["max_seqlens"] = (named["max_seqlen_q"], named["max_seqlen_k"])
    if paged:
        rows, longest = rows_of(named["q"], named["page_table"], named["q_lengths"], named["max_seqlen_q"])
        named |= {"q": rows, "max_seqlens": longest, "align": "bottom_right", "enable_gqa": True}
    return Operands._make(map(named.get, Operands._fields)), Settings._make(map(named.get, Settings._fields))


def _is_page_table(fourth: object, later: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Or else it is a mask, which is no integer tensor and is followed by no tensor."""
    if later:
        return isinstance(later[0], Tensor) and later[0].ndim > 0
    return "kv_lengths" in kwargs and isinstance(fourth, Tensor) and fourth.dtype in (torch.int32, torch.int64)


_SIGNATURES = {function: inspect.signature(function) for function in (attention, attention_varlen, attention_paged)}
FIELD_NAMES = {declared.argument: name for name, declared in INPUTS.items() if declared.argument}
FIELD_NAMES |= {"cu_seqlens_q": "q_lengths", "cu_seqlens_k": "kv_lengths", "k_cache": "k", "v_cache": "v"}


def traced_or_served(tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    if is_dynamo_compiling():
        from tunekit.runtime.compiled import traced

        return traced(Operands(*tensors), Settings(*settings))
    return serve(tensors, settings)
