"""Internal: Triton variants on the CPU, in Triton's interpreter, from the same `Launch` that a GPU is given.

TRITON_INTERPRET would turn a whole process over to the interpreter. Here its patches hold only while a plan runs,
under a lock, so one process can both interpret and compile. They also mend its bf16 and its loop bounds.
"""

import contextlib
import dataclasses
import itertools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.build.cache import compiler_version
from tunekit.kernels.build.render import render
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Argument, Pointer, Scalar, Step
from tunekit.kernels.triton.launch import SCRATCH_POINTERS
from tunekit.kernels.triton.module import LANGUAGE_LOCK, Kernel, assemble, leaves, load_kernels
from tunekit.runtime.launch.plan import Plan

_CODES = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "fp32": "f"}
_BUILDER = interpreter.interpreter_builder
_Builder = type(_BUILDER)
_triton_cast, _triton_dot, _triton_binary = _Builder.cast_impl, _Builder.create_dot, _Builder.binary_op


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
        with _interpreting():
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
            data = np.array([argument.value], dtype=argument.code)
        else:
            assert isinstance(argument, Pointer)
            address = addresses.get(argument.tensor or "")
            data = np.array([address + argument.offset if address else 0], dtype=np.uint64)
        return tl.tensor(interpreter.TensorHandle(data, kind), kind)

    values = map(value, _types(kernel), step.arguments)
    arguments = [assemble(kind, values) for kind in kernel.parameters.values()]
    _BUILDER.set_grid_dim(*step.grid)
    for program in itertools.product(*map(range, step.grid)):
        _BUILDER.set_grid_idx(*program)
        kernel.function(*arguments)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    with LANGUAGE_LOCK, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        # Triton patches the modules that it finds among a function's globals. Its own library uses `core`.
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            patches.set_attr(JITFunction, "__call__", lambda jit, *args, **named: _rewritten(jit.fn)(*args, **named))
            patches.set_attr(JITFunction, "__get__", lambda jit, x, _: jit if x is None else types.MethodType(jit, x))
            patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
            patches.set_attr(_Builder, "cast_impl", _cast)
            patches.set_attr(_Builder, "create_dot", _dot)
            patches.set_attr(_Builder, "binary_op", _binary)
            patches.set_attr(_Builder, "get_bf16", lambda builder, x: _cast(builder, builder.get_fp32(x), tl.bfloat16))
            patches.set_attr(_BUILDER, "options", dataclasses.replace(_BUILDER.options, sanitize_overflow=False))
            yield
        finally:
            patches.restore()


@lru_cache(maxsize=1024)
def _rewritten(function: types.FunctionType) -> Callable[..., Any]:
    """As the interpreter runs it. The rewriter adds to a function's globals, so it is given a copy of them."""
    copy = types.FunctionType(function.__code__, dict(function.__globals__), closure=function.__closure__)
    rewritten: Callable[..., Any] = interpreter.FunctionRewriter(copy).rewrite_ast()
    return rewritten


def _widened(handle: Any) -> Any:
    """The interpreter holds bf16 as uint16, and would compute with those integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(builder: Any, source: Any, kind: Any) -> Any:
    """Rounds to the nearest bf16 as a GPU does, where the interpreter cuts the low bits off."""
    if kind.scalar != tl.bfloat16:
        return _triton_cast(builder, _widened(source), kind)
    rounded = torch.from_numpy(_widened(source).data.astype(np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _triton_dot(builder, _widened(a), _widened(b), *rest)


def _binary(builder: Any, a: Any, b: Any, operation: Any) -> Any:
    result = _triton_binary(builder, _widened(a), _widened(b), operation)
    return (
        _cast(builder, result, tl.bfloat16) if a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result
    )
