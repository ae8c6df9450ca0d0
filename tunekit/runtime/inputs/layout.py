"""Internal: the copies that bring tensors into a layout that fused kernels read, ours and PyTorch's alike."""

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.torch_private import is_zero_tensor
from tunekit.select.choice import padded_dim


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is no more than its memory: not a subclass, nested, sparse, or lazily negated or zero."""
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    plain = plain and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_neg() or is_zero_tensor(tensor))


def has_aligned_strides(tensor: Tensor) -> bool:
    strides, step = tensor.stride(), ALIGNMENT // tensor.itemsize
    if strides[-1] != 1:
        return False
    for axis in range(len(strides) - 1):  # noqa: SIM110 (twice as fast as a generator)
        if strides[axis] % step != 0 and tensor.shape[axis] != 1:
            return False
    return True


def for_kernel(operands: Operands) -> Operands:
    """Q, K and V with aligned strides. Columns of zeros fill up the head dims: they add nothing to a score."""
    return Operands(_aligned(operands.q), _aligned(operands.k), _aligned(operands.v), *operands[3:])


def _aligned(tensor: Tensor) -> Tensor:
    dim = tensor.shape[-1]
    padded = padded_dim(dim, tensor.itemsize)
    if padded == dim:
        return tensor if has_aligned_strides(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    wider = tensor.new_zeros((*tensor.shape[:-1], padded))
    wider[..., :dim] = tensor
    return wider
