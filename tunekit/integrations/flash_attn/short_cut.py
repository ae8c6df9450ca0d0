"""A plain decode from pages skips the checks of `flash_attn_with_kvcache`, which would triple its host time."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec

import torch
from torch.compiler import is_dynamo_compiling

from tunekit.errors import TunekitError
from tunekit.integrations.flash_attn.arguments import options_of
from tunekit.runtime.dispatch import Fields
from tunekit.runtime.inputs.settings import Settings, as_key
from tunekit.runtime.packed import serve_packed

_P = ParamSpec("_P")
_HALF = torch.empty(0, dtype=torch.float16, device="cpu")  # stands for queries that are not in 8 bits


def with_short_cut(function: Callable[_P, Any]) -> Callable[_P, Any]:
    @wraps(function)
    def serve(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if len(args) == 3 and not is_dynamo_compiling():
            try:
                if (result := _plain_decode(*args, **kwargs)) is not None:
                    return result
            except (TunekitError, TypeError, AttributeError):
                pass  # the checks name the cause in flash-attn's words
        return function(*args, **kwargs)

    return serve


def _plain_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    cache_seqlens: Any = None,
    block_table: Any = None,
    page_table: Any = None,
    softmax_scale: Any = None,
    causal: Any = False,
    window_size: Any = None,
    softcap: Any = 0.0,
    num_splits: Any = 0,
    return_softmax_lse: Any = False,
    cu_seqlens_q: Any = None,
    max_seqlen_q: Any = None,
    out: Any = None,
    **others: Any,
) -> Any:
    """None for a call that asks for more than `attention_paged` does."""
    for value in others.values():
        if value is not None:
            return None
    if (block_table is None) == (page_table is None) or type(cache_seqlens) is int:
        return None
    table = page_table if block_table is None else block_table
    if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad or (out is not None and out.requires_grad):
        return None
    if not table.dtype is cache_seqlens.dtype is torch.int32:
        return None
    window = None if window_size is None else as_key(window_size)
    options = _options(softmax_scale, causal, window, softcap, num_splits, return_softmax_lse, max_seqlen_q)
    given = q, k_cache, v_cache, None, None, cu_seqlens_q, cache_seqlens, None, None, None, None, table
    return options and serve_packed(given, options, out)


@lru_cache(maxsize=1024, typed=True)
def _options(
    scale: Any, causal: Any, window: Any, softcap: Any, num_splits: Any, return_lse: Any, max_seqlen_q: Any
) -> Fields | None:
    """None where a tensor stands for a number."""
    if any(map(torch.is_tensor, (scale, causal, window, softcap, num_splits, return_lse, max_seqlen_q))):
        return None
    options = options_of(_HALF, scale, causal, window, softcap, None, {"num_splits": num_splits})
    settings = Settings(**{name: options[name] for name in Settings._fields if name in options})
    longest = None if max_seqlen_q is None else as_key((max_seqlen_q, 0))
    paged = settings._replace(enable_gqa=True, align="bottom_right", return_lse=return_lse, max_seqlens=longest)
    return paged[: Settings._fields.index("shared_prefix") + 1]  # as many as `attention_paged` passes on
