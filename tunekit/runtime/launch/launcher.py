"""Carries out a family's `Launch` through the CUDA driver, at the least cost for a repeated call."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.bounded import Bounded
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.runtime.launch.arguments import ArgumentBytes
from tunekit.runtime.launch.driver import as_pointer, index_of, load_kernel
from tunekit.runtime.launch.plan import Layout, Plan
from tunekit.runtime.launch.raw_calls import LaunchArguments, call_again, driver_function, launch_config
from tunekit.runtime.torch_private import current_device, current_stream, empty_on_current_gpu

MAX_BOUND = 4096  # launches, over all plans, whose arguments are kept: about 10 MB

# For each step: what the driver's launch takes, and the memory that its parameter list points into.
_Bound = list[tuple[LaunchArguments, object]]
# By plan, stream and addresses. Allocators hand out the same addresses again and again, so a model's layers soon find
# their arguments ready. Binding them anew would triple the host time of a repeated call.
_bound: Bounded[tuple[Any, ...], _Bound] = Bounded(MAX_BOUND)
_loaded: dict[tuple[str, int], "_Loaded"] = {}  # for good: a CUDA graph may refer to a kernel
_loading = threading.Lock()


class _Loaded(NamedTuple):
    binary: Binary
    functions: dict[str, Any]
    checked: set[tuple[str | int, ...]]  # the `ArgumentBytes.layout`s that it is known to take


def make_plan(variant: Variant, call: Call, device: torch.device, binary: Binary | None = None) -> Plan:
    """Without `binary`, one already loaded is used, or else it is built. The CPU means Triton's interpreter."""
    if device.type != "cpu":
        return DevicePlan(variant, call, device, binary)

    from tunekit.runtime.launch.interpreter import InterpreterPlan  # serving a bundle imports no Triton

    return InterpreterPlan(variant, call, device)


def load(variant: Variant, index: int, binary: Binary | None) -> _Loaded:
    key = variant.source_hash, index
    if key not in _loaded:
        binary = binary or build(variant)
        with _loading:
            if key not in _loaded:
                functions = {name: load_kernel(cubin, name, index) for name, cubin in binary.cubins.items()}
                pointers = {name: as_pointer(int(function)) for name, function in functions.items()}
                _loaded[key] = _Loaded(binary, pointers, set())
    return _loaded[key]


class DevicePlan(Plan):
    def __init__(self, variant: Variant, call: Call, device: torch.device, binary: Binary | None) -> None:
        self._index = index_of(device)
        super().__init__(variant, call, device)
        binary, self._functions, checked = load(variant, self._index, binary)
        launch = variant.family.launch(variant, binary, call)
        self._steps, self.workspace_bytes = launch
        self._arguments = ArgumentBytes(launch.steps, self.tensor_names)
        if self._arguments.layout not in checked:
            check_layout(binary, launch)
            checked.add(self._arguments.layout)
        self._allocations = [result.allocation for result in self.results]
        self._gives_only_an_output = len(self.results) == 1 and not self.workspace_bytes
        self._workspace = ((self.workspace_bytes,), (1,), torch.uint8) if self.workspace_bytes else None
        self._launch_kernel = driver_function("cuLaunchKernelEx", may_wait=True)

    def viewed_as(self, results: tuple[Layout, ...]) -> Plan:
        other: Any = super().viewed_as(results)
        other._allocations = [result.allocation for result in results]
        return other  # type: ignore[no-any-return]

    def __call__(self, q: Any, k: Any, v: Any, *others: Any) -> Any:
        if current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(q, k, v, *others)
        # `_launch`, spelt out for calls with one result: at these sizes each Python function call shows.
        out = empty_on_current_gpu(*self._allocations[0])
        key: tuple[Any, ...]
        if self._gives_only_an_output and not others:
            key = (self, current_stream(self._index), out.data_ptr(), 0, q.data_ptr(), k.data_ptr(), v.data_ptr())
        elif len(self.results) == 1:
            tensors = out, self._workspace and empty_on_current_gpu(*self._workspace), q, k, v, *others
            key = (self, current_stream(self._index), *[0 if x is None else x.data_ptr() for x in tensors])
        else:
            results = [out] + [empty_on_current_gpu(*allocation) for allocation in self._allocations[1:]]
            self._launch(results, (q, k, v, *others), None)
            return *results[:-1], self.results[-1].without_padding(results[-1])  # only a mask's gradient has any
        for arguments, _ in _bound.get(key) or self._bind(key):
            if self._launch_kernel(*arguments):
                call_again(self._launch_kernel, arguments, self._index, f"launching {self.variant}")
        return out

    def into(
        self, results: Sequence[Tensor], operands: Sequence[Tensor | None], workspace: Tensor | None = None
    ) -> None:
        if current_device() == self._index:
            return self._launch(results, operands, workspace)
        with torch.cuda.device(self._index):
            return self._launch(results, operands, workspace)

    def _launch(self, results: Sequence[Tensor], operands: Sequence[Tensor | None], workspace: Tensor | None) -> None:
        if workspace is None and self._workspace:
            workspace = empty_on_current_gpu(*self._workspace)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*results, workspace, *operands)]
        key = (self, current_stream(self._index), *addresses)
        for arguments, _ in _bound.get(key) or self._bind(key):
            if self._launch_kernel(*arguments):
                call_again(self._launch_kernel, arguments, self._index, f"launching {self.variant}")

    def _bind(self, key: tuple[Any, ...]) -> _Bound:
        """`key` is this plan, the stream, then the addresses in the order of `tensor_names`."""
        stream, addresses = key[1], key[2:]
        memory, parameter_lists = self._arguments.bind(addresses, self._index)
        bound = [
            ((launch_config(step, stream), self._functions[step.kernel], parameters, None), memory)
            for step, parameters in zip(self._steps, parameter_lists, strict=True)
        ]
        return _bound.keep(key, bound)
