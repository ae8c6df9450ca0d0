"""Internal: carries out a family's `Launch` through the CUDA driver, at the least cost for a repeated call."""

import threading
from typing import Any

import torch
from cuda.bindings import driver as cuda
from torch import Tensor

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Step
from tunekit.runtime.launch.arguments import Arguments
from tunekit.runtime.launch.driver import checked, context_of, index_of, load_kernel
from tunekit.runtime.launch.plan import Plan

# Allocators hand out the same addresses again and again, so a model's layers soon find their arguments ready.
_MAX_BOUND = 256

_loaded: dict[tuple[str, int], tuple[Binary, dict[str, Any]]] = {}
_loading = threading.Lock()

# What torch's own generated code calls: each is a microsecond or more cheaper than its public form.
_internals: Any = torch._C
_current_device = getattr(_internals, "_cuda_getDevice", None) or torch.cuda.current_device
_current_stream = getattr(_internals, "_cuda_getCurrentRawStream", None) or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)
_empty_here = getattr(_internals._dynamo.guards, "_empty_strided_cuda", None) or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
)
_launch_kernel = cuda.cuLaunchKernelEx


def _load(variant: Variant, index: int, binary: Binary | None) -> tuple[Binary, dict[str, Any]]:
    key = variant.source_hash, index
    if key not in _loaded:
        binary = binary or build(variant)
        with _loading:
            if key not in _loaded:
                _loaded[key] = binary, {name: load_kernel(cubin, name, index) for name, cubin in binary.cubins.items()}
    return _loaded[key]


class DevicePlan(Plan):
    def __init__(self, variant: Variant, call: Call, device: torch.device, binary: Binary | None) -> None:
        self._index = index_of(device)
        super().__init__(variant, call, torch.device("cuda", self._index))
        binary, self._functions = _load(variant, self._index, binary)
        launch = variant.family.launch(variant, binary, call)
        check_layout(binary, launch)
        self._steps, self._workspace_bytes = launch
        self._arguments = Arguments(launch.steps)
        self._configs: dict[int, list[Any]] = {}
        self._bound: dict[tuple[int, ...], list[tuple[Any, Any, int, object]]] = {}

    def __call__(self, *operands: Any) -> Tensor | tuple[Tensor, Tensor]:
        if len(operands) != 3 or self.call.lse or _current_device() != self._index:
            return super().__call__(*operands)
        q, k, v = operands
        out: Tensor = _empty_here(self.out_shape, self.out_strides, self.out_dtype)
        workspace = _empty_here((self._workspace_bytes,), (1,), torch.uint8) if self._workspace_bytes else None
        scratch, stream = 0 if workspace is None else workspace.data_ptr(), _current_stream(self._index)
        self._run((stream, out.data_ptr(), 0, scratch, q.data_ptr(), k.data_ptr(), v.data_ptr()))
        return out

    def into(self, out: Tensor, lse: Tensor | None, *operands: Tensor | None) -> None:
        workspace = None
        if self._workspace_bytes:
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self.device)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (out, lse, workspace, *operands)]
        key = (_current_stream(self._index), *addresses)
        if _current_device() == self._index:
            self._run(key)
        else:
            with context_of(self._index):
                self._run(key)

    def _run(self, key: tuple[int, ...]) -> None:
        """`key` is the stream, then the addresses in the order of `call.TENSORS`."""
        for config, function, parameters, _ in self._bound.get(key) or self._bind(key):
            if _launch_kernel(config, function, parameters, 0)[0]:
                # A thread that has made no CUDA call yet has no context. Any other failure comes again here.
                with context_of(self._index):
                    checked(_launch_kernel(config, function, parameters, 0), f"launching {self.variant}")

    def _bind(self, key: tuple[int, ...]) -> list[tuple[Any, Any, int, object]]:
        if len(self._bound) >= _MAX_BOUND:
            self._bound, self._configs = {}, {}
        stream, addresses = key[0], key[1:]
        configs = self._configs.get(stream)
        if configs is None:
            configs = self._configs[stream] = [_config(step, stream) for step in self._steps]
        memory, parameters = self._arguments.bind(addresses, self._index)
        bound = self._bound[key] = [
            (config, self._functions[step.kernel], address, memory)
            for step, config, address in zip(self._steps, configs, parameters, strict=True)
        ]
        return bound


def _config(step: Step, stream: int) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = step.threads, 1, 1
    config.sharedMemBytes, config.hStream = step.shared_bytes, cuda.CUstream(stream)
    if step.early:
        config.attrs, config.numAttrs = [_EARLY], 1
    return config


_EARLY = cuda.CUlaunchAttribute()
_EARLY.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_EARLY.value.programmaticStreamSerializationAllowed = 1
