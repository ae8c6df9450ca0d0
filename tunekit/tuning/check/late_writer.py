"""A kernel that lets the next one start at once, and only then writes that one's inputs.

From Hopper on, a kernel may be launched before its predecessor has ended, and must then wait for it by itself.
One that does not is right after most kernels, since they give no early start. After this one it is wrong.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver as cuda
from torch import Tensor

from tunekit.kernels.build.nvrtc import cubin_and_log
from tunekit.kernels.target import target_at
from tunekit.runtime.launch.driver import checked, index_of, load_kernel
from tunekit.tuning.check.isolated import span_of

_BLOCKS, _THREADS = 8, 512
_SOURCE = """
struct Copy { unsigned char* to; const unsigned char* from; long long bytes; };  // with no source: poison

extern "C" __global__ void write_late(const Copy* copies, int count) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  // About 2 ms, in which the host launches the next kernel.
  for (const long long start = clock64(); clock64() - start < 4000000;) {}
  for (const Copy* copy = copies; copy < copies + count; ++copy)
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < copy->bytes; i += gridDim.x * blockDim.x)
      copy->to[i] = copy->from ? copy->from[i] : 0xFF;
}
"""


@contextlib.contextmanager
def written_late(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[None]:
    """Zero the inputs, and launch the kernel that restores them and poisons the outputs. Launch the next here."""
    spans = [_bytes_of(tensor) for tensor in inputs]
    saved = [span.clone() for span in spans]
    copies = [(span.data_ptr(), source.data_ptr(), len(span)) for span, source in zip(spans, saved, strict=True)]
    copies += [(span.data_ptr(), 0, len(span)) for span in map(_bytes_of, outputs)]
    device = inputs[0].device
    table = torch.tensor(copies, dtype=torch.int64, device=device)
    for span in spans:
        span.zero_()
    arguments = (table.data_ptr(), len(copies)), (ctypes.c_void_p, ctypes.c_int)
    kernel, stream = _kernel(index_of(device)), torch.cuda.current_stream(device).cuda_stream
    checked(cuda.cuLaunchKernel(kernel, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0), "launching a kernel")
    yield


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,)).view(torch.uint8)


@cache
def _kernel(index: int) -> Any:
    cubin, _ = cubin_and_log(_SOURCE, "write_late", [f"-arch={target_at(index).arch}"])
    return load_kernel(cubin, "write_late", index)
