"""Internal: the home of `attention`, `attention_varlen` and `explain`."""

import inspect
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunekit.runtime.dispatch import Explanation, TableSource, explanation_of, serve
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.routes import ROUTES
from tunekit.runtime.torch_private import in_forward_ad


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
    return_lse             returns (output, log-sum-exp of each row's scores in fp32)
    table                  serves this call in place of the table of `use_table`
    """
    # A repeated call on three tensors, spelt out: at these sizes each Python function call shows.
    three = attn_mask is alibi_slopes is q_lengths is kv_lengths is q_scale is k_scale is None
    if three and not is_dynamo_compiling() and not in_forward_ad():
        try:
            routes = ROUTES.get((
                query.numel(), key.numel(), dropout_p, is_causal, scale, enable_gqa,
                window_size, softcap, align, return_lse, None, table, None,
            ), ())  # fmt: skip
        except (AttributeError, TypeError):  # `serve` names the fault, or finds the plain form
            routes = ()
        for matches, tally, run in routes:
            if matches(query, key, value) and not (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15:
                tally.calls += 1
                return run(query, key, value)

    given = Operands(query, key, value, attn_mask, alibi_slopes, q_lengths, kv_lengths, q_scale, k_scale)  # type: ignore[arg-type]
    settings = Settings(dropout_p, is_causal, scale, enable_gqa, window_size, softcap, align, return_lse, None, table)
    return _traced_or_served(given, settings)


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
    return_lse: bool = False,
    table: TableSource | None = None,
) -> Any:
    """`attention` on sequences that are packed end to end, as (total, heads, dim).

    `cu_seqlens_*` are the batch + 1 rising int32 offsets at which the sequences start and the last one ends. The host
    never reads them, so no sequence may be longer than `max_seqlen_*`. The log-sum-exp is (heads, total).
    """
    given = Operands(q, k, v, None, alibi_slopes, cu_seqlens_q, cu_seqlens_k, q_scale, k_scale)  # type: ignore[arg-type]
    longest = (max_seqlen_q, max_seqlen_k)
    settings = Settings(
        dropout_p, is_causal, scale, enable_gqa, window_size, softcap, align, return_lse, longest, table
    )
    return _traced_or_served(given, settings)


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """What serves `attention` on these arguments, or `attention_varlen` on its own, and why.

    It builds and loads the kernel as the call would, since that can change the answer, but does not run it.
    """
    return explanation_of(*split_arguments(args, kwargs))


def split_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Operands, Settings]:
    """Those of a call of `attention`, of SDPA or of `attention_varlen`."""
    packed = len(args) == 7 or "max_seqlen_k" in kwargs
    bound = _SIGNATURES[packed].bind(*args, **kwargs)
    bound.apply_defaults()
    named = {_FIELDS.get(name, name): value for name, value in bound.arguments.items()}
    named["max_seqlens"] = (named["max_seqlen_q"], named["max_seqlen_k"]) if packed else None
    return Operands._make(map(named.get, Operands._fields)), Settings._make(map(named.get, Settings._fields))


_SIGNATURES = (inspect.signature(attention), inspect.signature(attention_varlen))
_FIELDS = {"query": "q", "key": "k", "value": "v", "attn_mask": "mask"}
_FIELDS |= {"cu_seqlens_q": "q_lengths", "cu_seqlens_k": "kv_lengths"}


def _traced_or_served(given: Operands, settings: Settings) -> Any:
    if is_dynamo_compiling():
        from tunekit.runtime.compiled import traced

        return traced(given, settings)
    return serve(given, settings)
