"""Triton's calling convention, which is private to it. Imports nothing of Triton, so bundles can use it."""

import math
from collections.abc import Sequence

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.launch import Launch, Pointer, Scalar, Step, Workspace

SCRATCH_POINTERS = 2  # follow a kernel's own parameters: one for descriptors made on the device, one for the profiler
_INTERPRETED = {"threads": 1, "shared_bytes": 0, "scratch_bytes": 0}

TritonCall = tuple[str, Sequence[int], Sequence[Scalar | Pointer]]


def triton_launch(binary: Binary, calls: Sequence[TritonCall], workspace_bytes: int = 0) -> Launch:
    """The launch of these (kernel, grid, arguments) in order. Triton's scratch memory follows the kernels' own."""
    steps, workspace = [], Workspace(workspace_bytes)
    for kernel, grid, arguments in calls:
        needs = binary.details[kernel] if binary.cubins else _INTERPRETED
        scratch = workspace.reserve(math.prod(grid) * needs["scratch_bytes"])
        x, y, z = (*grid, 1, 1)[:3]
        passed = [*arguments, scratch, Pointer(None)]
        steps.append(Step(kernel, (x, y, z), needs["threads"], needs["shared_bytes"], passed))
    return Launch(steps, workspace.bytes)
