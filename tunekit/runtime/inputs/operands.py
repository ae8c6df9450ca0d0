"""Internal: the tensors and options of one call in the form that kernels take, and their description as numbers."""

from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.kernels.call import Call, Strides, window_side
from tunekit.problem import Problem, Spec

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "e4m3": torch.float8_e4m3fn}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Operands(NamedTuple):
    """Checked, non-empty tensors on one device, in the order of `call.INPUTS`, which gives their types.

    Q, K and V are (batch, heads, rows, dim), or (rows, heads, dim) when packed, with contiguous columns and
    `call.ALIGNMENT`. The mask has four axes, each full or of size 1. The small tensors are contiguous.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    q_lengths: Tensor | None = None
    kv_lengths: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None


class Options(NamedTuple):
    scale: float
    causal: bool = False
    align: str = "top_left"
    window_left: int | None = None
    window_right: int | None = None
    softcap: float | None = None
    return_lse: bool = False
    max_seqlens: tuple[int, int] | None = None  # of queries and keys; given only for a packed batch


class Description(NamedTuple):
    problem: Problem  # what to look up
    spec: Spec  # what to build: the problem's, told apart by the mask's dtype
    call: Call


def describe(operands: Operands, options: Options) -> Description:
    q, k, v, mask, slopes, q_lengths, kv_lengths, q_scale, k_scale = operands
    ragged: str | None
    if options.max_seqlens:
        assert q_lengths is not None
        (q_rows, heads, dim), (kv_rows, kv_heads, v_dim) = q.shape, v.shape
        batch, (seq, kv_seq), ragged = q_lengths.shape[0] - 1, options.max_seqlens, "packed"
    else:
        (batch, heads, q_rows, dim), (_, kv_heads, kv_rows, v_dim) = q.shape, v.shape
        seq, kv_seq, ragged = q_rows, kv_rows, None if q_lengths is None and kv_lengths is None else "padded"
    q_strides = _strides(q)
    rows_outside = bool(options.max_seqlens) or 0 < q_strides[1] < q_strides[2]
    problem = Problem(
        *(batch, heads, kv_heads, seq, kv_seq, dim, v_dim),
        dtype=DTYPE_NAMES[v.dtype],
        causal=options.causal,
        align=options.align,
        window_left=options.window_left,
        window_right=None if options.causal else options.window_right,
        alibi=slopes is not None,
        softcap=options.softcap,
        ragged=ragged,
        mask=None if mask is None else "bool" if mask.dtype == torch.bool else "additive",
        qk_dtype=None if q.dtype == v.dtype else DTYPE_NAMES[q.dtype],
        layout="blhd" if rows_outside else "bhld",
    )
    # The output is dense, with heads and rows in the order of Q's, as SDPA returns it.
    out_batch = 0 if options.max_seqlens else heads * q_rows * v_dim
    call = Call(
        *(batch, heads, kv_heads, seq, kv_seq, q_rows, kv_rows, q_strides, _strides(k), _strides(v)),
        out_strides=(out_batch, v_dim, heads * v_dim) if rows_outside else (out_batch, q_rows * v_dim, v_dim),
        scale=options.scale,
        bottom_right=options.align == "bottom_right",
        window_left=window_side(options.window_left),
        window_right=0 if options.causal else window_side(options.window_right),
        softcap=options.softcap or 0.0,
        slope_stride=heads if slopes is not None and slopes.numel() > heads else 0,
        q_scale_stride=int(q_scale is not None and q_scale.numel() > 1),
        k_scale_stride=int(k_scale is not None and k_scale.numel() > 1),
        lse=options.return_lse,
    )
    if mask is None:
        return Description(problem, problem.spec, call)
    by_batch, by_head, by_row, by_key = _broadcast_strides(mask)
    spec = problem.spec._replace(mask="additive_fp32") if mask.dtype == torch.float32 else problem.spec
    return Description(problem, spec, call._replace(mask_strides=(by_batch, by_head, by_row, by_key)))


def _broadcast_strides(tensor: Tensor) -> list[int]:
    """PyTorch leaves the stride of an axis of size 1 arbitrary; here it is 0."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _strides(tensor: Tensor) -> Strides:
    shape, strides = tensor.shape, tensor.stride()
    first, head = strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1)
    return (0, head, first) if len(shape) == 3 else (first, head, strides[2] * (shape[2] > 1))
