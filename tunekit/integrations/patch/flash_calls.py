"""The calls of FlashAttention-2's operators, as `varlen_attn` and flash-attn make them, in tunekit's terms."""

from typing import Any

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.eligibility import why_only_pytorch_can
from tunekit.runtime.inputs.layout import at_aligned_addresses, for_kernel, has_aligned_strides
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings

MAX_DIM = 256  # FlashAttention-2's

# The field of `Operands` for each of the two libraries' names.
_TENSORS = {"q": "q", "k": "k", "v": "v", "query": "q", "key": "k", "value": "v"}
_TENSORS |= {"cu_seqlens_q": "q_lengths", "cu_seqlens_k": "kv_lengths", "cu_seq_q": "q_lengths"}
_TENSORS |= {"cu_seq_k": "kv_lengths", "out": "saved_out", "softmax_lse": "saved_lse", "lse": "saved_lse"}
_TENSORS |= {"dout": "d_out", "grad_out": "d_out"}
_UNDERSTOOD = {*_TENSORS, "dq", "dk", "dv", "rng_state", "enable_gqa", "softcap", "deterministic"}
_UNDERSTOOD |= {"max_q", "max_k", "is_causal", "scale", "window_size"}
_UNDERSTOOD |= {"max_seqlen_q", "max_seqlen_k", "causal", "softmax_scale", "window_size_left", "window_size_right"}
UNUSUAL = "arguments that are unusual or invalid"


def route_key(named: dict[str, Any]) -> tuple[list[Tensor], tuple[Any, ...]]:
    """For the routes, the tensors from Q on, and all else on which `translated` depends."""
    tensors: list[Tensor] = []
    others: list[Any] = []
    for value in named.values():
        if isinstance(value, Tensor):
            tensors.append(value)
            others.append(Ellipsis)
        else:
            others.append(tuple(value) if type(value) is list else value)
    if "out" in named:  # a backward operator, whose first argument is the output's gradient
        tensors.append(tensors.pop(0))
        others += [x.data_ptr() % ALIGNMENT for x in (tensors[-1], named["out"])]  # a copy has other strides
    return tensors, (*others, _shares_offsets(named), torch.are_deterministic_algorithms_enabled())


def operands_of(named: dict[str, Any]) -> Operands:
    """Those of a call that can be translated."""
    operands = Operands(**{field: head_major(named[name]) for name, field in _TENSORS.items() if name in named})
    return operands if operands.d_out is None else for_kernel(at_aligned_addresses(operands))


def head_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2) if tensor.ndim == 4 else tensor


def translated(named: dict[str, Any]) -> tuple[Operands, Settings] | str:
    """The call as kernels take it, or else what keeps it with the original.

    Dropout and ALiBi stay there, so either side's backward pass can follow the other's forward pass: the dropped
    weights would differ, and so would the LSE, which FlashAttention-2 shifts under a causal ALiBi.
    """
    for name, value in named.items():
        if name not in _UNDERSTOOD and (isinstance(value, Tensor) or value):
            return name
    operands = Operands(**{_TENSORS[name]: value for name, value in named.items() if name in _TENSORS})
    longest = named.get("max_q", named.get("max_seqlen_q")), named.get("max_k", named.get("max_seqlen_k"))
    is_packed = longest[0] is not None
    scale = named.get("scale", named.get("softmax_scale"))
    window = named.get("window_size") or (named.get("window_size_left", -1), named.get("window_size_right", -1))
    gradients = [named[name] for name in ("dq", "dk", "dv") if name in named]
    if len(window) != 2 or not (scale is None or scale > 0) or not _are_usual(operands, is_packed, gradients):
        return UNUSUAL

    operands = operands_of(named)
    left, right = max(window[0], -1), max(window[1], -1)
    if named.get("is_causal") or named.get("causal"):
        right = 0
    if right != 0 and (left, right) != (-1, -1) and may_have_rows_without_keys(named):
        return "a two-sided window over fewer keys than queries"  # FlashAttention-2 bounds it by the number of keys
    is_backward = operands.d_out is not None
    settings = Settings(
        is_causal=right == 0,
        scale=scale,
        enable_gqa=True,
        window_size=None if left < 0 and right <= 0 else (left, right),
        softcap=max(named.get("softcap", 0.0), 0.0) or None,
        align="bottom_right",
        return_lse=True,
        max_seqlens=longest if is_packed else None,  # type: ignore[arg-type]
        deterministic=is_backward and (named.get("deterministic") or torch.are_deterministic_algorithms_enabled()),
    )
    return operands, settings


def may_have_rows_without_keys(named: dict[str, Any]) -> bool:
    if "q" in named and named["q"].ndim == 4:
        return bool(named["q"].shape[1] > named["k"].shape[1])
    return not _shares_offsets(named)


def _shares_offsets(named: dict[str, Any]) -> bool:
    if "cu_seq_q" in named:
        return named["cu_seq_q"] is named["cu_seq_k"]
    return named.get("cu_seqlens_q") is named.get("cu_seqlens_k")


def _are_usual(operands: Operands, is_packed: bool, gradients: list[Tensor | None]) -> bool:
    """Whether the original surely takes these tensors. It neither broadcasts, pads nor casts."""
    q, k, v = operands[:3]
    if why_only_pytorch_can(operands) or any(x is not None and x.device != q.device for x in operands):
        return False
    if not q.ndim == k.ndim == v.ndim == (3 if is_packed else 4) or q.shape[:-3] != k.shape[:-3] or k.shape[-2] == 0:
        return False
    if not q.shape[-1] == k.shape[-1] <= MAX_DIM or q.shape[-1] % 8 or q.shape[-2] % k.shape[-2]:
        return False
    if not all(has_aligned_strides(x) and x.data_ptr() % ALIGNMENT == 0 for x in (q, k, v)):
        return False
    for offsets in (operands.q_lengths, operands.kv_lengths) if is_packed else ():
        if offsets is None or offsets.dtype != torch.int32 or offsets.stride() != (1,):
            return False

    alike: list[tuple[Tensor | None, Tensor]] = [(q, q), (k, k), (v, k), *zip(gradients, (q, k, v), strict=False)]
    if operands.d_out is not None:
        lse, lse_shape = operands.saved_lse, (*q.shape[:-3], q.shape[-2], q.shape[-3])
        if lse is None or (lse.shape, lse.dtype) != (lse_shape, torch.float32) or not lse.is_contiguous():
            return False
        if (operands.d_out.shape, operands.d_out.dtype) != (q.shape, q.dtype):
            return False
        alike.append((operands.saved_out, q))
    return all(
        x is not None and (x.shape, x.dtype, x.device, x.stride(-1)) == (like.shape, q.dtype, q.device, 1)
        for x, like in alike
    )
