"""Internal: PyTorch's ways to compute a problem, each in its best fair form.

Whatever a model would build once, such as a mask, is built here, before the timing starts.
"""

import contextlib
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands

Peer = Callable[..., Tensor]  # takes the fields of `Operands`
SDPA: Peer = torch._C._nn.scaled_dot_product_attention  # `patch_sdpa` may put tunekit in torch.nn.functional


class CannotRunError(Exception):
    """The peer has no way to express the problem."""


def sdpa_flags(problem: Problem) -> dict[str, Any] | None:
    """The flags with which SDPA expresses the problem, if it can with no mask built for it."""
    p = problem
    if not p.spec.features <= {"causal", "mask"}:
        return None
    causal = _hides_later_keys(p)
    if causal and (p.mask or (p.align == "bottom_right" and p.seq != p.kv_seq)):
        return None
    return {flag: True for flag, on in (("is_causal", causal), ("enable_gqa", p.heads != p.kv_heads)) if on}


def baseline(problem: Problem) -> Peer | None:
    """Default SDPA, where its own arguments express the problem."""
    flags = sdpa_flags(problem)
    return None if flags is None else lambda q, k, v, mask, *_: SDPA(q, k, v, mask, **flags)


def _sdpa(backend: SDPBackend | None, problem: Problem, operands: Operands) -> Peer:
    p = problem
    _refuse(p, "softcap", "qk_dtype", *["ragged"] * (p.ragged == "packed"))
    bias = None if baseline(p) else _bias(p, operands)
    causal = bias is None and _hides_later_keys(p)
    # The memory-efficient kernel takes no grouped heads, but it takes K and V that are broadcast over a group.
    broadcast = backend == SDPBackend.EFFICIENT_ATTENTION and p.heads != p.kv_heads
    sdpa: Peer = partial(SDPA, is_causal=causal)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Tensor | None) -> Tensor:
        mask = mask if bias is None else bias
        with sdpa_kernel(backend) if backend is not None else contextlib.nullcontext():
            if not broadcast:
                return sdpa(q, k, v, mask, enable_gqa=p.heads != p.kv_heads)
            q = q.unflatten(1, (p.kv_heads, -1)).flatten(0, 1)
            k, v = (x.flatten(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
            if mask is not None:
                mask = mask.expand(p.batch, p.heads, -1, -1).reshape(*q.shape[:3], -1)
            return torch.unflatten(sdpa(q, k, v, mask), 0, (p.batch, -1))  # joining the heads' axes would be a copy

    return run


def _unfused(problem: Problem, operands: Operands) -> Peer:
    """Matmul, softmax, matmul, with the scores in memory. A group's heads share their K and V with no copy."""
    p = problem
    _refuse(p, "qk_dtype", *["ragged"] * (p.ragged == "packed"))
    bias = _bias(p, operands)

    def run(q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> Tensor:
        q = (q * (p.dim**-0.5 / (p.softcap or 1))).reshape(p.batch, p.kv_heads, -1, p.dim)
        scores = (q @ k.mT).view(p.batch, p.heads, p.seq, p.kv_seq)
        if p.softcap:
            scores.tanh_().mul_(p.softcap)
        if bias is not None:
            scores += bias
        weights: Tensor = scores.softmax(-1).view(p.batch, p.kv_heads, -1, p.kv_seq)
        return (weights @ v).view(p.batch, p.heads, p.seq, p.v_dim)

    return run


def _flex(problem: Problem, operands: Operands) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    p, slopes, mask = problem, operands.alibi_slopes, operands.mask
    _refuse(p, "qk_dtype", *["ragged"] * (p.ragged == "packed"))
    visible, position = _visibility(p, operands)

    def score_mod(score: Tensor, entry: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if p.softcap:
            score = torch.tanh(score * (1 / p.softcap)) * p.softcap
        if slopes is not None:
            behind = position(entry, row) - key
            score = score - slopes[head] * (behind if p.causal else behind.abs())
        return score + mask[entry, 0, row, key] if mask is not None and p.mask == "additive" else score

    arguments: dict[str, Any] = {"enable_gqa": p.heads != p.kv_heads}
    if p.softcap or p.alibi or p.mask == "additive":
        arguments["score_mod"] = score_mod
    if visible:
        entries = p.batch if p.ragged or p.mask == "bool" else None
        arguments["block_mask"] = create_block_mask(visible, entries, None, p.seq, p.kv_seq, operands.q.device)
    torch.compiler.reset()  # or else, after eight shapes, flex_attention would silently run uncompiled
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return lambda q, k, v, *_: compiled(q, k, v, **arguments)  # type: ignore[return-value, unused-ignore]


def _varlen(problem: Problem, operands: Operands) -> Peer:
    from torch.nn.attention.varlen import varlen_attn

    p = problem
    _refuse(p, "qk_dtype", "alibi", "softcap")
    if p.ragged != "packed":
        raise CannotRunError("it takes only packed batches")
    if (p.causal or p.spec.window) and p.align != "bottom_right" and p.seq != p.kv_seq:
        raise CannotRunError("it aligns only to the bottom right")
    sides = (p.window_left, 0 if p.causal else p.window_right)
    arguments: dict[str, Any] = {"window_size": tuple(-1 if side is None else side for side in sides)}
    if p.heads != p.kv_heads and "enable_gqa" in inspect.signature(varlen_attn).parameters:
        arguments["enable_gqa"] = True
    bounds: tuple[Any, ...] = (operands.q_lengths, operands.kv_lengths, *map(max, zip(*p.lengths(), strict=True)))
    return lambda q, k, v, *_: varlen_attn(q, k, v, *bounds, **arguments)  # type: ignore[return-value]


PEERS: dict[str, Callable[[Problem, Operands], Peer]] = {
    "sdpa": partial(_sdpa, None),
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "unfused": _unfused,
    "flex": _flex,
    "varlen": _varlen,
}


def usual_peer(problem: Problem) -> str:
    """The one that a PyTorch user would reach for."""
    if problem.ragged == "packed":
        return "varlen"
    return "sdpa" if baseline(problem) or problem.qk_dtype else "flex"


def _refuse(problem: Problem, *features: str) -> None:
    for name in features:
        if value := getattr(problem, name):
            raise CannotRunError(f"it has no --{name.replace('_', '-')}" + ("" if value is True else f" {value}"))


def _hides_later_keys(problem: Problem) -> bool:
    """A causal mask hides nothing from one query at the bottom right."""
    return problem.causal and not (problem.seq == 1 and problem.align == "bottom_right")


def _visibility(problem: Problem, operands: Operands) -> tuple[Callable[..., Tensor] | None, Callable[..., Tensor]]:
    """Whether a query sees a key, or None if all see all; and a query's position. Both are functions of indices."""
    p, mask, q_lengths, kv_lengths = problem, operands.mask, operands.q_lengths, operands.kv_lengths
    shift = p.kv_seq - p.seq if p.align == "bottom_right" else 0
    right = 0 if _hides_later_keys(p) else p.window_right

    def position(entry: Tensor, row: Tensor) -> Tensor:
        if q_lengths is not None and kv_lengths is not None and p.align == "bottom_right":
            return row + kv_lengths[entry] - q_lengths[entry]
        return row + shift if shift else row

    rules: list[Callable[[Tensor, Tensor, Tensor], Tensor]] = []
    if right is not None:
        rules.append(lambda entry, row, key: key <= position(entry, row) + right)
    if (left := p.window_left) is not None:
        rules.append(lambda entry, row, key: key >= position(entry, row) - left)
    if q_lengths is not None and kv_lengths is not None:
        rules.append(lambda entry, row, key: (key < kv_lengths[entry]) & (row < q_lengths[entry]))
    if mask is not None and p.mask == "bool":
        rules.append(lambda entry, row, key: mask[entry, 0, row, key])

    def visible(entry: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        seen = rules[0](entry, row, key)
        for rule in rules[1:]:
            seen = seen & rule(entry, row, key)
        return seen

    return visible if rules else None, position


def _bias(problem: Problem, operands: Operands) -> Tensor | None:
    """All that hides keys or adds to scores, as one additive mask with no axis that it does not need."""
    p, device, dtype = problem, operands.v.device, operands.v.dtype
    sizes = (p.batch, p.heads, p.seq, p.kv_seq)
    entry, head, row, key = (
        torch.arange(size, device=device).view([-1 if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(sizes)
    )
    visible, position = _visibility(p, operands)
    terms = [operands.mask] if operands.mask is not None and p.mask == "additive" else []
    if operands.alibi_slopes is not None:
        terms.append((-operands.alibi_slopes[head] * (position(entry, row) - key).abs()).to(dtype))
    if visible:
        terms.append(torch.where(visible(entry, head, row, key), 0.0, -math.inf).to(dtype))
    return sum(terms[1:], terms[0]) if terms else None
