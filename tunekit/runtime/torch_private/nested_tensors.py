"""The strided nested tensors of (batch, length, width) that the fast path of `nn.TransformerEncoder` makes."""

from typing import Any

import torch
from torch import Tensor

SELF_ATTENTION = "_native_multi_head_attention"  # the operator that takes them


def is_packed(nested: Any, width: int) -> bool:
    """Whether its `values()` are its tokens end to end, each of this width."""
    sizes = nested._nested_tensor_size().tolist()
    return nested.is_contiguous() and all(columns == width for _, columns in sizes)


def lengths_of(nested: Any) -> list[int]:
    """They lie on the host."""
    return [length for length, _ in nested._nested_tensor_size().tolist()]


def nested_like(nested: Any, tokens: Tensor) -> Tensor:
    layout = nested._nested_tensor_size(), nested._nested_tensor_strides(), nested._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(tokens.view(-1), *layout)
