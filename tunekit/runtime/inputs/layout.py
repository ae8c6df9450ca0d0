"""The copies that bring tensors into a layout that fused kernels read, ours and PyTorch's alike."""

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.torch_private import has_no_memory
from tunekit.select.forms import padded_dim

_MATRICES = ("q", "k", "v", "saved_out", "d_out")  # the operands that kernels load in pieces of 16 bytes
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is no more than its memory: not a subclass, nested, sparse, or lazily negated or zero."""
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    plain = plain and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_neg() or has_no_memory(tensor))


def has_aligned_strides(tensor: Tensor) -> bool:
    strides, step = tensor.stride(), ALIGNMENT // tensor.element_size()
    if strides[-1] != 1:
        return False
    for axis in range(len(strides) - 1):  # noqa: SIM110 (twice as fast as a generator)
        if strides[axis] % step != 0 and tensor.shape[axis] != 1:
            return False
    return True


def is_readable_in_place(tensor: Tensor) -> bool:
    return tensor.shape[-1] * tensor.element_size() % ALIGNMENT == 0 and has_aligned_strides(tensor)


def at_aligned_addresses(operands: Operands) -> Operands:
    for name in _MATRICES:
        tensor = getattr(operands, name)
        if tensor is not None and tensor.data_ptr() % ALIGNMENT:
            operands = operands._replace(**{name: tensor.clone()})
    return operands


def for_kernel(operands: Operands) -> Operands:
    """With aligned strides. Columns of zeros fill up the head dims: they add nothing to a score."""
    for name in _MATRICES:
        tensor = getattr(operands, name)
        if tensor is not None and not is_readable_in_place(tensor):
            operands = operands._replace(**{name: _aligned(tensor)})
    if operands.d_lse is not None:
        operands = operands._replace(d_lse=operands.d_lse.contiguous())
    return operands


def as_wide_as(result: Tensor, operand: Tensor) -> Tensor:
    """Without the columns that `for_kernel` has added."""
    return result if result.shape[-1] == operand.shape[-1] else result[..., : operand.shape[-1]].clone()


def _aligned(tensor: Tensor) -> Tensor:
    dim = tensor.shape[-1]
    padded = padded_dim(dim, tensor.itemsize)
    if padded == dim:
        return tensor.clone(memory_format=torch.contiguous_format)
    wider = tensor.new_zeros((*tensor.shape[:-1], padded))
    wider[..., :dim] = tensor
    return wider


def without_expansion(tensor: Tensor) -> Tensor:
    """A view in which the expanded axes have a size of 1."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A copy only where they differ on an axis that is longer than 1."""
    if tensor.stride() == strides:
        return tensor
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in pairs):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def unexpanded(tensor: Tensor) -> Tensor:
    """FlashAttention-2 lays its results out like its inputs. A stride of 0 may leave their columns apart."""
    return tensor.contiguous() if 0 in tensor.stride() else tensor


def readable(tensor: Tensor) -> Tensor:
    """Fused back ends assume aligned rows, and fault or read the wrong elements without them."""
    starts_aligned = tensor.storage_offset() * tensor.element_size() % ALIGNMENT == 0
    if starts_aligned and (has_aligned_strides(tensor) or (tensor.is_contiguous() and tensor.stride(-1) == 1)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
