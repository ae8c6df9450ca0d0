"""Ways round the faults of cuDNN's attention, which SDPA prefers from Hopper on.

None turns that back end off, since the switch is shared by every thread.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunekit.runtime.inputs.layout import is_ordinary, readable, with_strides
from tunekit.runtime.inputs.settings import HALF
from tunekit.runtime.torch_private.sdpa_operator import efficient_sdpa

_KEY_TILE = 128
_ALIGNED = 8  # elements of 16 bits


def may_serve(q: Tensor, v: Tensor) -> bool:
    if not q.is_cuda or q.dtype not in HALF or q.shape[-1] % _ALIGNED or v.shape[-1] % _ALIGNED:
        return False
    return torch.cuda.is_available() and torch.cuda.get_device_properties(q.device).major >= 9


def overflows_in_padding(q: Tensor, v: Tensor, is_causal: bool) -> bool:
    """Its backward pass scores the empty half of a last tile of keys as 0. With an LSE below -88, dQ is then NaN."""
    queries, keys = q.shape[2], v.shape[2]
    if not may_serve(q, v) or (is_causal and queries <= keys):
        return False
    return bool(keys % _KEY_TILE == _KEY_TILE // 2)


def with_hidden_keys(k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """A few more keys, which the additive mask hides. At any other length cuDNN hides a tile's padding itself."""
    if mask is None:
        mask = v.new_zeros(1, 1, 1, v.shape[2])
    more_rows = (0, 0, 0, _ALIGNED)
    return pad(k, more_rows), pad(v, more_rows), pad(mask, (0, _ALIGNED), value=-math.inf)


def dropout_depends_on_gradients(q: Tensor, v: Tensor) -> bool:
    """SDPA gives cuDNN a bias only if it needs no gradient, and each back end draws its own dropout.

    A learned bias needs none in the first run of a checkpoint, so the second would drop other weights.
    """
    if not may_serve(q, v):
        return False
    return torch.compiler.is_dynamo_compiling() or torch.backends.cuda.cudnn_sdp_enabled()


def by_efficient_backend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout_p: float, scale: float) -> Tensor:
    """It takes no groups, and a mask of full shape with aligned rows."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    keys = k.shape[2]
    mask = pad(mask, (0, -keys % _ALIGNED)).contiguous()[..., :keys]
    return guard_gradient(efficient_sdpa(q, k, v, mask.expand(*q.shape[:3], keys), dropout_p, scale))


def guard_gradient(out: Tensor) -> Tensor:
    """Has the gradient of SDPA's output reach it aligned, and laid out as that output.

    torch keeps cuDNN's backward plan for the first layout that it meets, and reads every later gradient by it.
    """
    if out.requires_grad:
        out.register_hook(partial(_laid_out, out.stride()))
    return out


def _laid_out(strides: tuple[int, ...], d_out: Tensor | None) -> Tensor | None:
    if d_out is None:
        return None
    aligned = readable(d_out) if is_ordinary(d_out) else d_out.clone()  # a traced one has no address to look at
    return with_strides(aligned, strides)
