"""Every call that no kernel of ours serves, in plain PyTorch.

SDPA does the work where it can, behind guards for the inputs that its back ends get wrong. The rest is the formula,
a block of queries at a time. Both keep gradients and dropout.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tunekit.errors import TunekitError
from tunekit.runtime import cudnn_faults
from tunekit.runtime.eligibility import may_read_on_host, may_train, needs_gradients, why_only_pytorch_can
from tunekit.runtime.flash_chunk import flash_chunk, is_flash_chunk
from tunekit.runtime.inputs.layout import has_aligned_strides, readable, with_strides
from tunekit.runtime.inputs.operands import Operands, strides_like
from tunekit.runtime.inputs.settings import EIGHT_BIT, HALF, Result, Settings, autocast_dtype, window_size
from tunekit.runtime.torch_private import in_forward_ad, in_function_transform, sdpa
from tunekit.runtime.unpacking import as_padded_batch
from tunekit.select.forms import reach

BLOCK_SCORES = 2**26  # scores held at once
_SDPA_TENSORS = ("q", "k", "v", "mask", "q_lengths", "kv_lengths")  # lengths become part of its mask
_HINTS = ("mask_plan",)  # these save kernels work, and change no result
_WIDE_RANGE = (torch.bfloat16, torch.float32)  # fp16 holds no huge number, and no fused back end takes fp64
_GRID_LIMIT = 65535  # PyTorch's fused kernels put batch and heads on grid axes that end here
HUGE = 2.0**16  # an fp32 LSE beyond this is too coarse to give a row's weights back
SCORES_VANISH = 2.0**25  # added to more than this in fp32, an ordinary score is lost to rounding


def fallback(operands: Operands, settings: Settings) -> Result:
    """Attention on normalised operands of any dtype, layout and device, empty ones included."""
    if settings.kernels_only:
        raise TunekitError("no kernel serves this call of flex_attention, though one was expected when it was traced")
    if settings.max_seqlens is not None:
        return as_padded_batch(fallback, operands, settings)
    settings = _simplified(operands, settings)
    if _sdpa_has_the_scores(operands, settings):
        if _sdpa_has_the_keys(operands, settings):
            return _guarded_sdpa(operands.q, operands.k, operands.v, operands.mask, settings)
        if is_flash_chunk(operands, settings):
            return flash_chunk(operands, settings.scale)
    device = operands.q.device.type
    with torch.autocast(device, enabled=False) if autocast_dtype(device) else contextlib.nullcontext():
        out, lse = _in_blocks(operands, settings)
    return out if lse is None else (out, lse)


def bare_sdpa(operands: Operands, settings: Settings) -> Callable[..., Tensor] | None:
    """All that `fallback` does for operands like these at aligned addresses, if that is one call of SDPA."""
    q, k, v, mask = operands[:4]
    if settings.max_seqlens is not None or settings.kernels_only or not settings.scale > 0:
        return None
    settings = _simplified(operands, settings)
    fused = _sdpa_has_the_scores(operands, settings) and _sdpa_has_the_keys(operands, settings)
    if _learns_only_the_mask(operands):
        return None
    if not fused or not all(map(has_aligned_strides, (q, k, v))) or k.shape[1] == 1 != q.shape[1] or _is_expanded(q):
        return None
    if _needs_hidden_keys(operands, settings) or (mask is not None and settings.dropout_p > 0):
        return None
    dropout, causal, scale, grouped = settings.dropout_p, settings.is_causal, settings.scale, q.shape[1] != k.shape[1]
    attend = _training_sdpa if needs_gradients(operands) else sdpa
    if mask is None:
        return lambda q, k, v, *_: attend(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped)
    if mask.dtype in _WIDE_RANGE or not mask.is_contiguous() or mask.shape[3] != k.shape[2] or mask.stride(3) != 1:
        return None
    prepared = partial(_additive, dtype=v.dtype) if mask.dtype == torch.bool else readable
    return lambda q, k, v, mask, *_: attend(q, k, v, prepared(mask), dropout, False, scale=scale, enable_gqa=grouped)


def nested(given: Operands, settings: Settings) -> Tensor:
    extras = (*given[4:], settings.window_size, settings.softcap)
    if any(extra is not None for extra in extras) or settings.return_lse or settings.align != "top_left":
        raise TunekitError("nested tensors take only SDPA's own arguments: use attention_varlen")
    return sdpa(
        *given[:4], settings.dropout_p, settings.is_causal, scale=settings.scale, enable_gqa=settings.enable_gqa
    )


def _simplified(operands: Operands, settings: Settings) -> Settings:
    causal, left, right = settings.is_causal, settings.window_left, settings.window_right
    causal, left, right = reach(causal, left, right, settings.align, operands.q.shape[2], operands.k.shape[2])
    return settings._replace(is_causal=causal, window_size=window_size(left, right))


def _sdpa_has_the_scores(operands: Operands, settings: Settings) -> bool:
    q, k, v, mask = operands[:4]
    if settings.softcap is not None or settings.return_lse or q.dtype in EIGHT_BIT:
        return False
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None and name not in (*_SDPA_TENSORS, *_HINTS):
            return False
    if mask is not None and mask.dtype != torch.bool and mask.dtype != v.dtype:
        return False  # the fused back ends read a mask in the queries' dtype
    if settings.deterministic and may_train(operands, settings.dropout_p):
        return False  # they add gradients in any order, unless a switch is set for the whole process
    if q.numel() == 0 or k.numel() == 0 or v.numel() == 0 or in_forward_ad():
        return False
    return not (q.is_cuda and (q.shape[0] > _GRID_LIMIT or q.shape[1] > _GRID_LIMIT))


def _sdpa_has_the_keys(operands: Operands, settings: Settings) -> bool:
    """Whether `attn_mask` or `is_causal` alone says which keys a query sees."""
    if operands.q_lengths is not None or operands.kv_lengths is not None or settings.window_size is not None:
        return False
    top_left = settings.align == "top_left" or operands.q.shape[2] == operands.k.shape[2]
    return not settings.is_causal or (top_left and operands.mask is None and not _needs_hidden_keys(operands, settings))


def _needs_hidden_keys(operands: Operands, settings: Settings) -> bool:
    is_causal = settings.is_causal and operands.mask is None
    return may_train(operands, settings.dropout_p) and cudnn_faults.overflows_in_padding(
        operands.q, operands.v, is_causal
    )


def _learns_only_the_mask(operands: Operands) -> bool:
    return needs_gradients(operands) and not needs_gradients(Operands(*operands[:3]))


def _guarded_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    scale, is_biased = settings.scale, mask is not None and mask.dtype != torch.bool
    if mask is not None and _learns_only_the_mask(Operands(q, k, v, mask)):
        q = q + mask[:0].sum()  # back ends keep what a backward pass needs only if Q, K or V asks for one
    if scale <= 0:  # back ends scale after hiding keys, which turns -inf into NaN or +inf
        q, scale = (q * 0, 1.0) if scale == 0 else (-q, -scale)
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, v.dtype)
    elif mask is not None and mask.dtype in _WIDE_RANGE:
        q, k, v, mask = _without_huge_rows(q, k, v, mask, settings.dropout_p)
    if _is_expanded(q):
        q = q.clone(memory_format=torch.contiguous_format)
    if mask is not None:
        mask = mask.expand(-1, -1, -1, k.shape[2])
    if _needs_hidden_keys(Operands(q, k, v, mask), settings):
        k, v, mask = cudnn_faults.with_hidden_keys(k, v, mask)
    q, k, v = readable(q), readable(k), readable(v)
    # More back ends take a stride of 0 than take groups.
    if k.shape[1] == 1 and q.shape[1] != 1 and not _is_flash_decode(q, v, mask):
        k, v = k.expand(-1, q.shape[1], -1, -1), v.expand(-1, q.shape[1], -1, -1)
    if mask is not None:
        mask = readable(mask)
        if is_biased and settings.dropout_p > 0 and cudnn_faults.dropout_depends_on_gradients(q, v):
            return cudnn_faults.by_efficient_backend(q, k, v, mask, settings.dropout_p, scale)
    causal = settings.is_causal and mask is None
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 (a symbolic comparison is no bool)
    return _training_sdpa(q, k, v, mask, settings.dropout_p, causal, scale=scale, enable_gqa=grouped)


def _is_flash_decode(q: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """FlashAttention then reads K and V once for a whole group, but only if it is given the group as one."""
    return q.is_cuda and mask is None and q.dtype in HALF and q.shape[2] == 1 and q.shape[3] == v.shape[3] <= 256


def _training_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    return cudnn_faults.guard_gradient(sdpa(*args, **kwargs))


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """SDPA would convert it too, but for cuDNN to a finite value, with which a row that sees no key is not zero."""
    return torch.where(mask, 0.0, mask.new_full((), -math.inf, dtype=dtype))


def _is_expanded(q: Tensor) -> bool:
    """Back ends lay their output out like Q. A stride of 0 can make that a layout which they then write wrongly."""
    return any(stride == 0 for stride in q.stride())


def _without_huge_rows(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout_p: float) -> tuple[Tensor, ...]:
    """Operands that give what the formula gives in fp32, with no row of the mask whose largest value is huge.

    Fused back ends overflow on such a row, or lose its sum in the LSE and return wrong gradients. So the row is
    shifted to a top of 0, and where its scores would have been lost to rounding, they are taken away.
    """
    shift = where_huge(mask.detach().amax(-1, keepdim=True))
    if not may_train(Operands(q, k, v, mask), dropout_p):
        return q * (shift.abs() <= SCORES_VANISH), k, v, mask - shift
    if not may_be_nonzero(shift):
        return q, k, v, mask

    # More columns cancel the vanishing scores and leave their gradients. Few back ends take groups at that width.
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    wide_q = torch.cat([q, -q.detach() * (shift.abs() > SCORES_VANISH)], -1)
    wide_q = with_strides(wide_q, strides_like(q, wide_q.shape[-1]))  # the output is laid out like it
    return wide_q, torch.cat([k, k.detach()], -1), v, mask - shift


def where_huge(values: Tensor) -> Tensor:
    """Those that are huge but finite, and 0 for the others."""
    return functional.hardshrink(values.nan_to_num(0, 0, 0), HUGE)


def may_be_nonzero(tensor: Tensor) -> bool:
    """It waits for the GPU."""
    if not may_read_on_host(tensor.device) or why_only_pytorch_can(Operands(tensor, tensor, tensor)):
        return True
    return bool(tensor.any())


def _in_blocks(operands: Operands, settings: Settings) -> tuple[Tensor, Tensor | None]:
    q, k, v, q_lengths, kv_lengths = operands.q, operands.k, operands.v, operands.q_lengths, operands.kv_lengths
    (batch, heads, queries, _), keys, dtype = q.shape, k.shape[2], v.dtype
    fused = _sdpa_has_the_scores(operands, settings)
    if not fused and dtype in HALF:
        q, k, v = q.float(), k.float(), v.float()
    v = _scaled(v, operands.v_scale)
    if q_lengths is not None:
        q_lengths = q_lengths.clamp(0, queries).reshape(batch, 1, 1, 1)
        q = _without_padding(q, q_lengths)
    if kv_lengths is not None:
        kv_lengths = kv_lengths.clamp(0, keys).reshape(batch, 1, 1, 1)
        k, v = _without_padding(k, kv_lengths), _without_padding(v, kv_lengths)
    prepared = operands._replace(q=q, k=k, v=v, q_lengths=q_lengths, kv_lengths=kv_lengths)
    block = partial(_block, prepared, settings, fused)

    # A loop would fix a compiled graph to one length.
    rows = None if torch.compiler.is_compiling() else max(1, BLOCK_SCORES // max(1, batch * heads * keys))
    if rows is None or rows >= queries:
        out, lse = block(0, queries)
        return out.to(dtype), lse
    if needs_gradients(operands) and not in_function_transform():
        block = partial(checkpoint, block, use_reentrant=False)  # or the backward pass would keep every block
    outs, lses = zip(*(block(first, min(first + rows, queries)) for first in range(0, queries, rows)), strict=True)
    return torch.cat(outs, 2).to(dtype), torch.cat(lses, 2) if settings.return_lse else None


def _scaled(tensor: Tensor, by_head: Tensor | None) -> Tensor:
    return tensor if by_head is None else tensor * by_head.reshape(-1, 1, 1)


def _without_padding(tensor: Tensor, lengths: Tensor) -> Tensor:
    """Padding may hold NaN, which a weight of 0 does not remove."""
    return tensor.masked_fill(torch.arange(tensor.shape[2], device=tensor.device)[:, None] >= lengths, 0)


def _block(operands: Operands, settings: Settings, fused: bool, first: int, last: int) -> tuple[Tensor, Tensor | None]:
    """Queries `first` to `last` against every key."""
    q, k, v, mask, slopes = operands[:5]
    visible, ahead = _visible(operands, settings, first, last)
    q = q[:, :, first:last]
    if mask is not None:
        mask = mask if mask.shape[2] == 1 else mask[:, :, first:last]
        if mask.dtype == torch.bool:
            visible, mask = visible & mask, None
    if fused:
        mask = visible if mask is None else torch.where(visible, mask, -math.inf)
        if q.shape[2] == 1 and cudnn_faults.may_serve(q, v):  # its kernel for one query does not repeat bit for bit
            out = _guarded_sdpa(q.repeat(1, 1, 2, 1), k, v, mask, settings)[:, :, :1].contiguous()
        else:
            out = _guarded_sdpa(q, k, v, mask, settings)
        if operands.q_lengths is not None and out.requires_grad:  # the upstream gradient has padding too
            out = _without_padding(out, operands.q_lengths - first)
        return out, None

    (batch, heads, rows, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    by_group = (batch, kv_heads, heads // max(kv_heads, 1) * rows)
    scores = _scaled(q.reshape(*by_group, dim) @ k.mT, operands.k_scale)  # 8-bit products are exact until scaled
    scores = _scaled(scores.reshape(batch, heads, rows, keys), operands.q_scale) * settings.scale
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    if slopes is not None:
        scores = scores - slopes[..., None, None] * ahead.abs()
    if mask is not None:
        scores = scores + mask
    scores = scores.masked_fill(~visible, -math.inf)
    if operands.sinks is not None:
        scores = torch.cat([scores, _sink_scores(operands, first, last).to(scores.dtype)], -1)
    sees_no_key = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(sees_no_key, 0)
    weights = functional.dropout(scores.softmax(-1)[..., :keys], settings.dropout_p)
    out = (weights.reshape(*by_group, keys) @ v).reshape(batch, heads, rows, v_dim).masked_fill(sees_no_key, 0)
    if not settings.return_lse:
        return out, None
    lse = scores.detach().logsumexp(-1, keepdim=True)
    lse = lse + (scores - lse).logsumexp(-1, keepdim=True)  # a huge LSE is too coarse to differentiate through
    return out, lse.masked_fill(sees_no_key, -math.inf)[..., 0].float()


def _sink_scores(operands: Operands, first: int, last: int) -> Tensor:
    """One more column of scores. A row of padding has no sink."""
    assert operands.sinks is not None
    sinks = operands.sinks.reshape(-1, 1, 1).expand(operands.q.shape[0], -1, last - first, 1)
    if operands.q_lengths is None:
        return sinks
    return sinks.masked_fill(torch.arange(first, last, device=sinks.device)[:, None] >= operands.q_lengths, -math.inf)


def _visible(operands: Operands, settings: Settings, first: int, last: int) -> tuple[Tensor, Tensor]:
    """For each query at position p and key j: whether lengths, causality and the window let it be seen, and j - p."""
    q, k = operands.q, operands.k
    queries = q.shape[2] if operands.q_lengths is None else operands.q_lengths
    keys = k.shape[2] if operands.kv_lengths is None else operands.kv_lengths
    i = torch.arange(first, last, device=q.device, dtype=torch.int32)[None, None, :, None]
    j = torch.arange(k.shape[2], device=q.device, dtype=torch.int32)
    ahead = j - (i + (keys - queries) if settings.align == "bottom_right" else i)
    visible = (i < queries) & (j < keys)
    if settings.is_causal:
        visible = visible & (ahead <= 0)
    if settings.window_right is not None:
        visible = visible & (ahead <= settings.window_right)
    if settings.window_left is not None:
        visible = visible & (ahead >= -settings.window_left)
    return visible, ahead
