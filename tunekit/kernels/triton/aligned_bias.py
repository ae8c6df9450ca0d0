"""When `triton_backward` reads an aligned copy of a bias. backward/aligned_bias.py.j2 has the kernel that makes it."""

import math

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import ALIGNMENT, Call, ceil_div, mask_strides_of
from tunekit.kernels.launch import Launch, Pointer, Workspace
from tunekit.kernels.triton import common
from tunekit.problem import Spec

FIELDS: common.OwnFields = {
    "aligned_bias": ("the copy of a bias whose rows are not aligned", "mask"),
    "bias_columns": ("of a row of that copy", ""),
}
COPY_ELEMENTS = 1024  # for each program
_MOST_PLANE_ELEMENTS = 2**30  # the kernel counts them in 32 bits


def launch(
    spec: Spec,
    binary: Binary,
    call: Call,
    programs: dict[str, int],
    own: common.OwnFields,
    values: dict[str, int | Pointer],
    workspace: Workspace,
) -> Launch:
    """`common.launch`, after the kernel that copies the bias where that pays."""
    step = ALIGNMENT // spec.mask_bytes
    if not _is_copied(call, step):
        values = {**values, "aligned_bias": Pointer(None), "bias_columns": 0}
        return common.launch(spec, binary, call, programs, own, values, workspace)

    batches, heads, rows, keys = shape = call.mask_shape
    columns = keys + -keys % step
    copy = workspace.reserve(batches * heads * rows * columns * spec.mask_bytes)
    values = {**values, "aligned_bias": copy, "bias_columns": columns}
    copying = {"align_bias": batches * heads * ceil_div(rows * columns, COPY_ELEMENTS)}
    steps = common.launch(spec, binary, call, copying, own, values, Workspace(workspace.bytes)).steps
    first = next(each for each in steps if each.kernel == "align_bias")

    call = call._replace(mask_strides=mask_strides_of(shape, step))
    others = common.launch(spec, binary, call, programs, own, values, workspace)
    redirected = [
        each._replace(arguments=[copy if argument == Pointer("mask") else argument for argument in each.arguments])
        for each in others.steps
    ]
    return others._replace(steps=[first, *redirected])


def _is_copied(call: Call, step: int) -> bool:
    """Not where its elements repeat, as in a view with overlapping rows: a copy of that could be far larger."""
    *outer_strides, key_stride = call.mask_strides
    is_aligned = key_stride == 1 and math.gcd(*outer_strides) % step == 0
    *_, rows, keys = shape = call.mask_shape
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, call.mask_strides, strict=True))
    is_countable = rows * (keys + step) <= _MOST_PLANE_ELEMENTS
    return not is_aligned and keys > 1 and math.prod(shape) <= extent and is_countable
