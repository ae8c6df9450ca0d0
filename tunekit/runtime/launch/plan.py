"""A variant made ready for one call shape. The tuner times the very plans that production runs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT, Call, Strides
from tunekit.kernels.family import Variant
from tunekit.kernels.functions.learned import learned_elements
from tunekit.kernels.tensors import GRADIENTS, INPUTS
from tunekit.problem import Spec
from tunekit.runtime.inputs.operands import DTYPES

_AFTER_THE_RESULTS = ("workspace", *INPUTS)


class Layout(NamedTuple):
    """One result of a plan."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    padding: int = 0  # elements after each row, the last one too, that a kernel may write

    @property
    def allocation(self) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        shape = (*self.shape[:-1], self.shape[-1] + self.padding) if self.padding else self.shape
        return shape, self.strides, self.dtype

    def without_padding(self, tensor: Tensor) -> Tensor:
        return tensor[..., : self.shape[-1]] if self.padding else tensor

    def empty(self, device: torch.device | str) -> Tensor:
        shape, strides, dtype = self.allocation
        return self.without_padding(torch.empty_strided(shape, strides, dtype=dtype, device=device))


class Plan(ABC):
    """Runs on any operands with the call's sizes and strides, on the current stream of its device, in any thread."""

    workspace_bytes: int

    def __init__(self, variant: Variant, call: Call, device: torch.device) -> None:
        self.variant, self.call, self.device = variant, call, device
        self.results = result_layouts(variant.spec, call)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """Of the results, the workspace and the operands, in that order."""
        return tuple([result.name for result in self.results]) + _AFTER_THE_RESULTS

    @property
    def repeats_exactly(self) -> bool:
        """Whether equal inputs give equal bits. An ordinary backward pass adds in any order."""
        return not self.variant.spec.backward or self.variant.spec.deterministic

    def viewed_as(self, results: tuple[Layout, ...]) -> "Plan":
        """A plan that gives the same memory other shapes."""
        other = copy.copy(self)
        other.results = results
        return other

    @abstractmethod
    def into(
        self, results: Sequence[Tensor], operands: Sequence[Tensor | None], workspace: Tensor | None = None
    ) -> None:
        """Write into tensors that are laid out as `self.results`.

        `operands` are the fields of `Operands`; absent last ones may be left out. With no workspace, one is allocated.
        """

    def __call__(self, q: Any, k: Any, v: Any, *others: Any) -> Any:
        """The one result, or a tuple of several, for the fields of `Operands`."""
        results = [result.empty(self.device) for result in self.results]
        self.into(results, (q, k, v, *others))
        return results[0] if len(results) == 1 else tuple(results)


def result_layouts(spec: Spec, call: Call) -> tuple[Layout, ...]:
    packed, dtype = spec.ragged == "packed", DTYPES[spec.dtype]

    def rows(name: str, like: str, strides: Strides) -> Layout:
        heads, count = (call.kv_heads, call.kv_rows) if like in ("k", "v") else (call.heads, call.q_rows)
        dim = spec.dim if like in ("q", "k") else spec.v_dim
        if packed:
            return Layout(name, (count, heads, dim), (strides[2], strides[1], 1), dtype)
        return Layout(name, (call.batch, heads, count, dim), (*strides, 1), dtype)

    if spec.backward:
        gradients = [rows(name, of, getattr(call, f"{name}_strides")) for of, name in GRADIENTS.items()]
        if learned := learned_elements(spec.score_mod, call.numbers):
            gradients.append(Layout("d_learned", (learned,), (1,), torch.float32))
        return (*gradients, _mask_gradient(spec, call)) if spec.mask_gradient else tuple(gradients)
    out = rows("out", "out", call.out_strides)
    if not call.lse:
        return (out,)
    shape, strides = (call.batch, call.heads, call.q_rows), (call.heads * call.q_rows, call.q_rows, 1)
    return out, Layout("lse", shape[packed:], strides[packed:], torch.float32)


def _mask_gradient(spec: Spec, call: Call) -> Layout:
    dtype = torch.float32 if spec.mask == "additive_fp32" else DTYPES[spec.dtype]
    _, heads, rows, keys = shape = call.d_mask_shape
    padding = -keys % (ALIGNMENT // dtype.itemsize)
    row = keys + padding
    return Layout("d_mask", shape, (heads * rows * row, rows * row, row, 1), dtype, padding)
