"""The leaves: the operators of SDPA's fused back ends, at which compiled graphs and dispatch modes end.

Each class says how one back end's two operators take their arguments and give their results. The shapes, strides and
dtypes are those of its meta functions, which compiled graphs count on.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TensorStrides = tuple[int, ...]

_MARK = 28  # a storage offset that PyTorch's own results never have, and that keeps them aligned to 16 bytes


class ForwardCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # additive
    dropout_p: float
    is_causal: bool
    scale: float | None
    trains: bool | None  # None: the operator is not told whether a backward pass follows, and always gives the LSE
    wants_weights: bool = False


class BackwardCall(NamedTuple):
    forward: ForwardCall
    d_out: Tensor
    out: Tensor
    lse: Tensor  # in the leaf's form
    seed: Tensor | None
    is_marked: bool  # whether `Leaf.results` gave the saved tensors
    mask_needs_gradient: bool = False


class Leaf(ABC):
    operator: str  # the backward one's name ends in "_backward"
    key = "CUDA"
    seed_shape: tuple[int, ...] = ()
    differentiates_masks = False

    @abstractmethod
    def forward_call(self, *args: Any, **kwargs: Any) -> ForwardCall: ...

    @abstractmethod
    def backward_call(self, *args: Any, **kwargs: Any) -> BackwardCall: ...

    @abstractmethod
    def results(self, call: ForwardCall, out: Tensor, lse: Tensor | None, seed: Tensor) -> tuple[Any, ...]:
        """The forward operator's, for an LSE of (batch, heads, rows). They carry a mark for the backward operator."""

    def aligns_top_left(self, call: ForwardCall) -> bool:
        """Whether `is_causal` means what it does to SDPA."""
        return True

    def out_strides(self, q: Tensor, v_dim: int) -> TensorStrides:
        if v_dim == q.shape[-1]:
            return torch.empty_like(q).stride()
        outermost_first = sorted(range(q.ndim), key=q.stride, reverse=True)
        return strides_in_order((*q.shape[:-1], v_dim), outermost_first)

    def gradient_strides(self, tensor: Tensor) -> TensorStrides:
        return torch.empty_like(tensor).stride()

    def plain_lse(self, lse: Tensor, rows: int) -> Tensor:
        """As `results` was given it."""
        return lse


class Flash(Leaf):
    operator = "_scaled_dot_product_flash_attention"
    seed_shape = (2,)

    def forward_call(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
        wants_weights: bool = False, *, scale: float | None = None,
    ) -> ForwardCall:  # fmt: skip
        return ForwardCall(q, k, v, None, dropout_p, is_causal, scale, None, wants_weights)

    def backward_call(self, *args: Any, scale: float | None = None) -> BackwardCall:
        d_out, q, k, v, out, lse, _, _, _, _, dropout_p, is_causal, seed, unused = args
        forward = ForwardCall(q, k, v, None, dropout_p, is_causal, scale, True)
        return BackwardCall(forward, d_out, out, lse, seed, _is_marked(seed, unused))

    def results(self, call: ForwardCall, out: Tensor, lse: Tensor | None, seed: Tensor) -> tuple[Any, ...]:
        seed = seed.view(torch.uint64)
        return out, lse, None, None, call.q.shape[2], call.k.shape[2], seed, _mark(seed), out.new_empty(0)

    def aligns_top_left(self, call: ForwardCall) -> bool:
        return call.q.shape[2] == call.k.shape[2]


class Cudnn(Leaf):
    operator = "_scaled_dot_product_cudnn_attention"

    def forward_call(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, trains: bool, dropout_p: float = 0.0,
        is_causal: bool = False, wants_weights: bool = False, *, scale: float | None = None,
    ) -> ForwardCall:  # fmt: skip
        return ForwardCall(q, k, v, mask, dropout_p, is_causal, scale, trains, wants_weights)

    def backward_call(self, *args: Any, scale: float | None = None) -> BackwardCall:
        d_out, q, k, v, out, lse, seed, offset, mask, _, _, _, _, dropout_p, is_causal = args
        forward = ForwardCall(q, k, v, mask, dropout_p, is_causal, scale, True)
        return BackwardCall(forward, d_out, out, lse, seed, _is_marked(seed, offset))

    def results(self, call: ForwardCall, out: Tensor, lse: Tensor | None, seed: Tensor) -> tuple[Any, ...]:
        lse = None if lse is None else lse.unsqueeze(3)
        return out, lse, None, None, call.q.shape[2], call.k.shape[2], seed, _mark(seed), None

    def plain_lse(self, lse: Tensor, rows: int) -> Tensor:
        return lse.reshape(lse.shape[:3])


class Efficient(Leaf):
    operator = "_scaled_dot_product_efficient_attention"
    differentiates_masks = True

    def forward_call(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, trains: bool, dropout_p: float = 0.0,
        is_causal: bool = False, *, scale: float | None = None,
    ) -> ForwardCall:  # fmt: skip
        return ForwardCall(q, k, v, mask, dropout_p, is_causal, scale, trains)

    def backward_call(self, *args: Any, scale: float | None = None) -> BackwardCall:
        d_out, q, k, v, mask, out, lse, seed, offset, dropout_p, needs_gradient, *is_causal = args
        forward = ForwardCall(q, k, v, mask, dropout_p, any(is_causal), scale, True)
        mask_needs_gradient = mask is not None and needs_gradient[3]
        return BackwardCall(forward, d_out, out, lse, seed, _is_marked(seed, offset), mask_needs_gradient)

    def results(self, call: ForwardCall, out: Tensor, lse: Tensor | None, seed: Tensor) -> tuple[Any, ...]:
        if lse is None:
            lse = out.new_empty((*out.shape[:2], 0), dtype=torch.float32)
        elif missing := -lse.shape[2] % 32:
            lse = pad(lse, (0, missing), value=math.inf)
        return out, lse, seed, _mark(seed)

    def out_strides(self, q: Tensor, v_dim: int) -> TensorStrides:
        return _token_major((*q.shape[:-1], v_dim))

    def gradient_strides(self, tensor: Tensor) -> TensorStrides:
        return _token_major(tensor.shape)

    def plain_lse(self, lse: Tensor, rows: int) -> Tensor:
        return lse[:, :, :rows]


class CpuFlash(Leaf):
    """It has no dropout, so the mark is on its LSE."""

    operator = "_scaled_dot_product_flash_attention_for_cpu"
    key = "CPU"

    def forward_call(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
        *, attn_mask: Tensor | None = None, scale: float | None = None,
    ) -> ForwardCall:  # fmt: skip
        return ForwardCall(q, k, v, attn_mask, dropout_p, is_causal, scale, None)

    def backward_call(self, *args: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> BackwardCall:
        d_out, q, k, v, out, lse, dropout_p, is_causal = args
        forward = ForwardCall(q, k, v, attn_mask, dropout_p, is_causal, scale, True)
        return BackwardCall(forward, d_out, out, lse, None, lse.storage_offset() == _MARK)

    def results(self, call: ForwardCall, out: Tensor, lse: Tensor | None, seed: Tensor) -> tuple[Any, ...]:
        assert lse is not None
        marked = lse.new_empty(_MARK + lse.numel()).as_strided(lse.shape, strides_in_order(lse.shape, (0, 2, 1)), _MARK)
        return out, marked.copy_(lse)

    def gradient_strides(self, tensor: Tensor) -> TensorStrides:
        return _token_major(tensor.shape)


FLASH, CUDNN, EFFICIENT = Flash(), Cudnn(), Efficient()
LEAVES = (FLASH, CUDNN, EFFICIENT, CpuFlash())


def strides_in_order(shape: tuple[int, ...], outermost_first: Any) -> TensorStrides:
    strides, step = [0] * len(shape), 1
    for axis in reversed(outermost_first):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def mask_gradient_strides(mask: Tensor) -> TensorStrides:
    """The efficient back end pads its rows to multiples of 16 elements."""
    *rows, keys = mask.shape
    return strides_in_order((*rows, keys + -keys % 16), range(mask.ndim))


def _token_major(shape: tuple[int, ...]) -> TensorStrides:
    *batches, heads, rows, columns = range(len(shape))
    return strides_in_order(shape, (*batches, rows, heads, columns))


def _mark(seed: Tensor) -> Tensor:
    """What stands for the offset of PyTorch's generator, and tells the host whose seed this is with no read of it.

    Graphs check its shape and dtype. It lies on another device than the seed, which outlasts the hooks that offload
    saved tensors. A CUDA graph's results must all be on the GPU, so there it has only its storage offset.
    """
    captured = seed.is_cuda and torch.cuda.is_current_stream_capturing()
    return seed.new_empty(_MARK + 1, device=seed.device if captured else "cpu")[_MARK]


def _is_marked(seed: Tensor | None, offset: Tensor | None) -> bool:
    if seed is None or offset is None:
        return False
    return (seed.is_cuda and offset.is_cpu) or bool(offset.storage_offset() == _MARK)
