"""A small flash-attn, with the operators of its release 2.8. Tests copy it into a package of that name.

It computes by PyTorch's FlashAttention-2, for which `on_the_cpu` gives a formula. That has no softcap or ALiBi, so it
ignores both.
"""

import torch

_OPTIONS = "float dropout_p, float softmax_scale, bool causal, SymInt window_size_left, SymInt window_size_right"
_OPTIONS += ", float softcap, Tensor? alibi_slopes"
_OFFSETS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
_FORWARD = "(Tensor q, Tensor k, Tensor v, {}{}, bool return_softmax=False) -> (Tensor, Tensor, Tensor, Tensor)"
_BACKWARD = (
    "(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor(a!)? dq, Tensor(b!)? dk, "
    "Tensor(c!)? dv, {}{}, bool deterministic, Tensor? rng_state=None) -> Tensor"
)


def _for_aten(q, k, arguments):
    *offsets, dropout_p, scale, causal, left, right, _, _ = arguments
    positional = *(offsets or (None, None, q.shape[1], k.shape[1])), dropout_p, causal
    return positional, {"scale": scale, "window_size_left": left, "window_size_right": right}


def _define(name, offsets):
    count = 11 if offsets else 7
    forward_name, backward_name = f"flash_attn::{name}_forward", f"flash_attn::{name}_backward"

    @torch.library.custom_op(
        forward_name, mutates_args=(), device_types=("cpu", "cuda"), schema=_FORWARD.format(offsets, _OPTIONS)
    )
    def forward(q, k, v, *arguments):
        positional, named = _for_aten(q, k, arguments[:count])
        out, lse, rng_state, _, _ = torch.ops.aten._flash_attention_forward(q, k, v, *positional, False, **named)
        return out, lse, q.new_empty(0), rng_state.view(torch.int64)

    @forward.register_fake
    def _(q, *_):
        lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
        return torch.empty_like(q), lse, q.new_empty(0), q.new_empty(2, dtype=torch.int64)

    def scratch(dout, q, k, v, out, lse, dq, dk, dv, first, *_):
        if offsets:
            return lse.new_empty(q.shape[1], q.shape[0] + 128 * (first.shape[0] - 1))
        return lse.new_empty(q.shape[0], q.shape[2], (q.shape[1] + 127) // 128 * 128)

    schema = _BACKWARD.format(offsets, _OPTIONS)

    @torch.library.custom_op(
        backward_name, mutates_args=("dq", "dk", "dv"), device_types=("cpu", "cuda"), schema=schema
    )
    def backward(dout, q, k, v, out, lse, dq, dk, dv, *arguments):
        positional, named = _for_aten(q, k, arguments[:count])
        rng_state, unused = arguments[-1].view(torch.uint64), q.new_empty(0)
        found = torch.ops.aten._flash_attention_backward(
            dout, q, k, v, out, lse, *positional, rng_state, unused, **named
        )
        for gradient, values in zip((dq, dk, dv), found, strict=True):
            gradient.copy_(values)
        return scratch(dout, q, k, v, out, lse, dq, dk, dv, *arguments)

    backward.register_fake(scratch)
    return forward, backward


_DENSE, _PACKED = _define("_flash_attn", ""), _define("_flash_attn_varlen", _OFFSETS)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, arguments):
        out, lse, _, rng_state = (_PACKED if q.ndim == 3 else _DENSE)[0](q, k, v, *arguments)
        ctx.save_for_backward(q, k, v, out, lse, rng_state)
        ctx.arguments = arguments
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, dout, _):
        q, k, v, out, lse, rng_state = ctx.saved_tensors
        gradients = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        (_PACKED if q.ndim == 3 else _DENSE)[1](dout, q, k, v, out, lse, *gradients, *ctx.arguments, False, rng_state)
        return *gradients, None


def flash_attn_func(q, k, v, *offsets, dropout_p=0.0, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None):
    """Gives the output and the LSE."""
    options = dropout_p, q.shape[-1] ** -0.5, causal, *window_size, softcap, slopes
    return _Attention.apply(q, k, v, (*offsets, *options))


flash_attn_varlen_func = flash_attn_func
