"""Checking flash-attn's arguments, and turning them into tunekit's."""

from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError

Window = tuple[int | None, int | None] | Tensor | None

_SINKS = ("sinks", "s_aux", "learnable_sink")
_DESCALES = ("q_descale", "k_descale", "v_descale")  # as in FlashAttention-3, they apply only to 8-bit tensors
_QV = ("qv", "q_v")
_HINTS = ("pack_gqa", "sm_margin", "scheduler_metadata", "fa_version", "ver", "min_seqlen_k")
# These qualify what is refused (rotation, context parallelism, packed new keys) or absent (gradients over a cache).
_IDLE = ("rotary_interleaved", "rotary_seqlens", "cp_tot_seqused_k", "deterministic", "cu_seqlens_k_new")
_KNOWN = (*_SINKS, *_DESCALES, *_HINTS, *_IDLE, *_QV, "num_splits", "return_lse", "max_seqlen_k")
_ORDER = (
    "the positional arguments must be in FlashAttention-2's order (..., dropout_p or block_table, softmax_scale, "
    "causal, window_size, softcap). FlashAttention-3 and others have another order: pass these arguments by name"
)


def options_of(
    q: Tensor, scale: Any, causal: Any, window: Window, softcap: Any, slopes: Tensor | None, more: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that all of tunekit's functions take."""
    if isinstance(scale, bool) or isinstance(causal, float | tuple) or isinstance(softcap, Tensor):
        raise TunekitError(_ORDER)
    for name, value in more.items():
        neutral = 1 if name == "cp_world_size" else 0
        unused = value is None or (isinstance(value, int | float) and value == neutral)
        if not unused and name not in _KNOWN:
            raise TunekitError(f"tunekit.flash_attn does not support the argument {name}")
    if q.element_size() == 1:
        raise TunekitError("8-bit q and q_descale are not supported here: tunekit.attention takes 8-bit Q and K")
    sides = (-1, -1) if window is None else tuple(-1 if side is None or side < 0 else on_host(side) for side in window)
    return {
        "return_lse": bool(more.get("return_lse")),
        "scale": scale,
        "is_causal": causal,
        "window_size": None if sides == (-1, -1) else sides,
        "softcap": softcap if softcap and softcap > 0 else None,
        "alibi_slopes": slopes,
        "sinks": one_of(**{name: more.get(name) for name in _SINKS}),
        "batch_invariant": more.get("num_splits") == 1 or None,  # which is how servers ask for it
    }


def qv_of(q: Tensor, v: Tensor, more: dict[str, Any]) -> Tensor | None:
    """FlashAttention-3's queries of V: their products with the values are added to the scores."""
    qv = one_of(qv=more.get("qv"), q_v=more.get("q_v"))
    if qv is None:
        return None
    shape = (*q.shape[:-1], v.shape[-1])
    if not isinstance(qv, Tensor) or (qv.shape, qv.dtype, qv.device) != (shape, q.dtype, q.device):
        raise TunekitError(f"qv must be a {q.dtype} tensor of shape {shape} on {q.device}")
    if v.element_size() == 1:
        raise TunekitError("qv does not combine with an 8-bit cache: tunekit.attention_paged takes a latent one")
    return qv


def training_options(dropout_p: float | None, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    if dropout_p is None:
        raise TunekitError(_ORDER)
    if dropout_p and return_attn_probs:
        raise TunekitError("return_attn_probs is not supported with dropout: the dropped weights are never stored")
    return {"dropout_p": dropout_p, "deterministic": deterministic or None}


def cache_scales(k_cache: Tensor, more: dict[str, Any]) -> dict[str, Any]:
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


def count_new_tokens(k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, batch: int, cache_seqlens: object) -> int:
    if k is None and v is None:
        return 0
    require_axes(4, k=k, v=v)
    if cache_seqlens is None:
        raise TunekitError("k and v need cache_seqlens, which says where to write them")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (batch, k.shape[1], *cache.shape[2:])
        if (new.shape, new.dtype, new.device) != (shape, cache.dtype, cache.device):
            raise TunekitError(f"{name} must be a {cache.dtype} tensor of shape {shape} on {cache.device}")
    return int(k.shape[1])


def one_of(**named: Tensor | None) -> Tensor | None:
    given = [name for name, value in named.items() if value is not None]
    if len(given) > 1:
        raise TunekitError(f"give only one of {' and '.join(given)}")
    return named[given[0]] if given else None


def require_axes(axes: int, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.ndim != axes:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TunekitError(f"{name} must be a tensor with {axes} axes, not {found}")


def require_indices(batch: int, device: torch.device, axes: int = 1, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_axes(axes, **{name: tensor})
            if (tensor.dtype, tensor.shape[0], tensor.device) != (torch.int32, batch, device):
                raise TunekitError(f"{name} must be int32 on {device}, with one row for each of the {batch} requests")


def on_host(length: Any) -> Any:
    """flash-attn takes `lengths.max()` as it is, and synchronises to read it."""
    return length.item() if isinstance(length, Tensor) else length
