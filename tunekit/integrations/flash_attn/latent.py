"""A call with `qv` as latent attention: Q is `qv` and then `q`, and K is `v` and then `k`."""

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.call import MAX_DIM
from tunekit.runtime.eligibility import needs_gradients
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import HALF
from tunekit.runtime.policy import KERNEL_DEVICES


def joined(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K, and V as a view of K. K and V are copied unless they are the two ends of one cache's rows."""
    if (k.shape[:-1], k.dtype, k.device) != (v.shape[:-1], v.dtype, v.device):
        raise TunekitError(f"with qv, k and v may differ only in their head dims: {tuple(k.shape)}, {tuple(v.shape)}")
    if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):  # autograd must see that the whole holds K
        cache = _side_by_side(v, k)
    elif torch.compiler.is_compiling():  # a graph cannot tell where its inputs will lie
        cache = _side_by_side_op(v, k)
    elif _follows_in_memory(k, v):
        cache = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    else:
        cache = _side_by_side(v, k)
    return torch.cat([qv, q], dim=-1), cache, cache[..., : v.shape[-1]]


def needs_pages(q: Tensor, cache: Tensor, dropout_p: float) -> bool:
    """Whether only the paged kernels take heads as wide as these joined ones. They have no dropout and no gradients."""
    trains = bool(dropout_p) or needs_gradients(Operands(q, cache, cache))
    suits_kernels = q.dtype in HALF and q.device.type in KERNEL_DEVICES and cache.numel() > 0
    return q.shape[-1] > MAX_DIM and suits_kernels and not trains


def _side_by_side(v: Tensor, k: Tensor) -> Tensor:
    return torch.cat([v, k], dim=-1)


# Inductor would fuse a plain `cat` into each of its readers, and V would then be a second copy and no view.
_side_by_side_op = torch.library.custom_op("tunekit::side_by_side", _side_by_side, mutates_args=())
_side_by_side_op.register_fake(_side_by_side)


def _follows_in_memory(k: Tensor, v: Tensor) -> bool:
    axes = zip(v.shape, k.stride(), v.stride(), strict=True)
    is_alike = v.stride(-1) == 1 and all(size == 1 or of_k == of_v for size, of_k, of_v in axes)
    shares_storage = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    return is_alike and shares_storage and k.data_ptr() == v.data_ptr() + v.shape[-1] * v.itemsize
