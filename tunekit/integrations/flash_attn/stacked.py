"""flash-attn's functions for Q, K and V that are stacked in one tensor. Kernels read each of them in place."""

from typing import Any

from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.flash_attn.arguments import require_axes
from tunekit.integrations.flash_attn.functions import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on (batch, length, 3, heads, dim)."""
    q, k, v = _unstacked("qkv", qkv, axes=5)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with `kv` as (batch, length, 2, heads, dim)."""
    k, v = _unstacked("kv", kv, axes=5)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on (total, 3, heads, dim)."""
    q, k, v = _unstacked("qkv", qkv, axes=4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` with `kv` as (total, 2, heads, dim)."""
    k, v = _unstacked("kv", kv, axes=4)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _unstacked(name: str, stack: Tensor, axes: int) -> tuple[Tensor, ...]:
    """One tensor for each letter of the name."""
    require_axes(axes, **{name: stack})
    if stack.shape[-3] != len(name):
        raise TunekitError(f"{name} must be (..., {len(name)}, heads, dim), not {tuple(stack.shape)}")
    return stack.unbind(-3)
