"""Serving the operator at which the fast path of `nn.TransformerEncoder` and `nn.MultiheadAttention` ends.

It is a whole layer of self-attention, with both projections, and has no backward pass. PyTorch's kernel holds all
the scores when there is a mask. A padded batch may come as a nested tensor, whose tokens lie end to end.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tunekit.integrations.patch.cards import OTHER_CARD, is_known_to_gain
from tunekit.integrations.patch.composite import left_to_sdpa
from tunekit.runtime.dispatch import route_of
from tunekit.runtime.explanation import Tally
from tunekit.runtime.inputs.invariance import is_invariant
from tunekit.runtime.inputs.layout import without_expansion
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.torch_private import nested_tensors
from tunekit.runtime.torch_private.sdpa_operator import UNPATCHED, Override, only_math_is_allowed, unpatched

INTERFACE = "torch.nn's fast path"
_KEY_PADDING, _EVERY_SCORE = 1, 2  # the values of `mask_type` that torch.nn gives


class Layer(NamedTuple):
    """The operator's arguments."""

    query: Tensor
    key: Tensor
    value: Tensor
    width: int
    heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    mask: Tensor | None = None  # of any dtype, it hides the scores where it is not zero
    need_weights: bool = True
    average_weights: bool = True
    mask_type: int | None = None


class _PatchedKernel:
    def __init__(self, key: str) -> None:
        self.override = Override(nested_tensors.SELF_ATTENTION, key, self._attend)

    def _attend(self, *args: Any) -> Any:
        if UNPATCHED.get():
            return self.override.original(*args)
        layer = Layer(*args)
        if cause := _why_kept(layer):
            tally, out = left_to_sdpa(f"{INTERFACE} keeps the calls with {cause}"), None
        else:
            tally, out = _by_kernel(layer)
        result = unpatched(self.override.original, *args) if out is None else (out, None)
        tally.through(INTERFACE).calls += 1
        return result


OVERRIDES = [_PatchedKernel(key).override for key in ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA")]


def _why_kept(layer: Layer) -> str | None:
    if layer.need_weights:
        return "need_weights=True"
    if not _is_usual(layer):
        return "arguments that are unusual or invalid"
    if only_math_is_allowed():
        return "SDPA's fused back ends turned off"
    if layer.query.is_nested and not (is_known_to_gain(layer.query.device) or is_invariant()):
        return OTHER_CARD  # there the original is FlashAttention-2
    return None


def _is_usual(layer: Layer) -> bool:
    x, width, mask = layer.query, layer.width, layer.mask
    if not (x is layer.key is layer.value) or x.ndim != 3 or x.numel() == 0 or layer.heads < 1 or width % layer.heads:
        return False
    weights = (layer.qkv_weight, layer.qkv_bias, layer.out_weight, layer.out_bias)
    shapes = ((3 * width, width), (3 * width,), (width, width), (width,))
    if [(w.shape, w.dtype, w.device) for w in weights] != [(shape, x.dtype, x.device) for shape in shapes]:
        return False
    if x.is_nested:
        return mask is None and nested_tensors.is_packed(x, width)
    batch, length, columns = x.shape
    mask_shapes = {_KEY_PADDING: (batch, length), _EVERY_SCORE: (batch, layer.heads, length, length)}
    mask_fits = mask is None or (mask.shape == mask_shapes.get(layer.mask_type or 0) and mask.device == x.device)
    return mask_fits and columns == width


def _by_kernel(layer: Layer) -> tuple[Tally, Tensor | None]:
    """The output is None where no kernel serves the call. That is known before anything is projected."""
    x, heads = layer.query, layer.heads
    tokens = (x.values() if x.is_nested else x).reshape(-1, layer.width)
    projected = tokens.new_empty(len(tokens), 3 * layer.width)
    if x.is_nested:
        lengths = nested_tensors.lengths_of(x)
        offsets = _offsets(lengths, x.device)
        q, k, v = projected.view(len(tokens), 3, heads, -1).unbind(1)
        given = Operands(q, k, v, q_lengths=offsets, kv_lengths=offsets)
        settings = Settings(align="bottom_right", max_seqlens=(max(lengths),) * 2)
    else:
        q, k, v = projected.view(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
        given, settings = Operands(q, k, v, _visible(layer)), Settings()

    (_, tally, run), operands = route_of(given, settings)
    if not tally.by_kernel:
        return tally, None
    torch.addmm(layer.qkv_bias, tokens, layer.qkv_weight.T, out=projected)
    attended = run(*operands)
    attended = attended if x.is_nested else attended.transpose(1, 2)
    out = linear(attended.reshape(tokens.shape), layer.out_weight, layer.out_bias)
    return tally, nested_tensors.nested_like(x, out) if x.is_nested else out.view(x.shape)


def _visible(layer: Layer) -> Tensor | None:
    if layer.mask is None:
        return None
    mask = layer.mask[:, None, None] if layer.mask_type == _KEY_PADDING else layer.mask
    return without_expansion(mask).logical_not()


def _offsets(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
