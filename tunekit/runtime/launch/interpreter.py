"""Triton variants on the CPU, in Triton's interpreter, from the same `Launch` that a GPU is given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.build.render import render
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Argument, Pointer, Scalar, Step
from tunekit.kernels.triton.launch import SCRATCH_POINTERS
from tunekit.kernels.triton.module import Kernel, assemble, leaves, load_kernels
from tunekit.kernels.triton.private import interpret, interpreted_scalar
from tunekit.runtime.launch.plan import Plan

_CODES = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "fp32": "f"}


class InterpreterPlan(Plan):
    def __init__(self, variant: Variant, call: Call, device: torch.device) -> None:
        super().__init__(variant, call, device)
        if variant.family.language != "triton":
            raise TunekitError(f"{variant.family.name} needs a GPU: only Triton kernels run in the interpreter")
        self._kernels = load_kernels(variant.family.template, render(variant))
        self._launch = variant.family.launch(variant, Binary({}, compiler_version("triton")), call)
        self.workspace_bytes = self._launch.workspace_bytes
        for step in self._launch.steps:
            _check_arguments(self._kernels, step)

    def into(
        self, results: Sequence[Tensor], operands: Sequence[Tensor | None], workspace: Tensor | None = None
    ) -> None:
        if workspace is None:  # all ones is NaN, which shows up a kernel that counts on what the workspace holds
            workspace = torch.full((self.workspace_bytes,), 0xFF, dtype=torch.uint8, device=self.device)
        tensors = zip(self.tensor_names, (*results, workspace, *operands), strict=False)
        addresses = {name: tensor.data_ptr() for name, tensor in tensors if tensor is not None}
        for step in self._launch.steps:
            _run(self._kernels[step.kernel], step, addresses)


def _types(kernel: Kernel) -> list[Any]:
    return [leaf for kind in kernel.parameters.values() for leaf in leaves(kind)]


def _check_arguments(kernels: dict[str, Kernel], step: Step) -> None:
    """What `check_layout` is to a cubin."""
    if step.kernel not in kernels:
        raise BuildError(f"the launch names the kernel {step.kernel}, which KERNELS does not list")
    taken = "".join("P" if kind.is_ptr() else _CODES.get(str(kind), "?") for kind in _types(kernels[step.kernel]))
    passed = "".join(argument.code if isinstance(argument, Scalar) else "P" for argument in step.arguments)
    if passed != taken + "P" * SCRATCH_POINTERS:
        raise BuildError(f"{step.kernel} takes the types {taken}, but its launch passes {passed[:-SCRATCH_POINTERS]}")


def _run(kernel: Kernel, step: Step, addresses: dict[str, int]) -> None:
    def value(kind: Any, argument: Argument) -> Any:
        if isinstance(argument, Scalar):
            return interpreted_scalar(argument.value, argument.code, kind)
        assert isinstance(argument, Pointer)
        address = addresses.get(argument.tensor or "")
        return interpreted_scalar(address + argument.offset if address else 0, "Q", kind)

    values = map(value, _types(kernel), step.arguments)
    interpret(kernel.function, step.grid, [assemble(kind, values) for kind in kernel.parameters.values()])
