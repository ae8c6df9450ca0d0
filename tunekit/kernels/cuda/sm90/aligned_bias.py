"""A bias that the copy engine cannot take is first copied into rows that it can: see align_bias.cuh."""

import math

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import ALIGNMENT, Call, ceil_div, mask_strides_of
from tunekit.kernels.cuda.sm90.common import ROW
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Argument, Launch, Pointer, Step, Struct, TensorMap, Workspace
from tunekit.problem import Spec

_THREADS = 256
_MOST_BYTES = 2**28  # of a copy. The threads load a larger bias themselves, which takes no memory
SMALL_HEAD_BYTES = 2**14  # the forward pass finds so small a bias in L1, sooner than the copy engine can bring it
_FEW_READERS = 2  # heads of the batch that read one part of a bias
_LONG_ROW = 4 * ROW  # bytes. From here on, rows start at whole lines of L2


def suits_copy_engine(spec: Spec, call: Call) -> bool:
    *outer, key = call.mask_strides
    aligned = all(stride * spec.mask_bytes % ALIGNMENT == 0 for stride in outer)
    repeats_a_row = outer[2] == 0 and call.seq > 1  # the copy engine would fetch it from L2 once for each query
    return key == 1 and aligned and not repeats_a_row


def needs_copy(spec: Spec, call: Call, warps_can_copy: bool = False) -> bool:
    """Whether the kernel would load this bias more slowly than the copy takes. Warps copy rows for themselves."""
    by_batch, by_head, by_row, by_key = call.mask_strides
    if not by_row or not by_key or suits_copy_engine(spec, call):
        return False
    readers = (1 if by_batch else call.batch) * (1 if by_head else call.heads)
    if warps_can_copy and by_key == 1 and readers <= _FEW_READERS:
        return False
    return spec.backward or call.seq * call.kv_seq * spec.mask_bytes > SMALL_HEAD_BYTES


def launch_with_copy(variant: Variant, binary: Binary, call: Call) -> Launch | None:
    """The step that copies the bias, then the family's launch on that copy. None where the copy is too large."""
    spec = variant.spec
    batches, heads, _, _ = call.mask_shape
    row_bytes = call.kv_seq * spec.mask_bytes
    row_bytes += -row_bytes % (ROW if row_bytes >= _LONG_ROW else ALIGNMENT)
    sizes = (batches, heads, call.seq)
    copy_bytes = math.prod(sizes) * row_bytes
    if copy_bytes > _MOST_BYTES:
        return None

    strides = mask_strides_of((*sizes, row_bytes // spec.mask_bytes))
    launch = variant.family.launch(variant, binary, call._replace(mask_strides=strides))
    workspace = Workspace(launch.workspace_bytes)
    copy = workspace.reserve(copy_bytes)
    numbers = (*call.mask_strides, *sizes, call.kv_seq, row_bytes // ALIGNMENT)
    grid = (ceil_div(copy_bytes // ALIGNMENT, _THREADS), 1, 1)
    steps = [Step("align_bias", grid, _THREADS, 0, [Struct((Pointer("mask"), copy), "qqqqiiiii", numbers)], True)]
    for step in launch.steps:
        steps.append(step._replace(arguments=[_reading(copy, argument) for argument in step.arguments]))
    return Launch(steps, workspace.bytes)


def _reading(copy: Pointer, argument: Argument) -> Argument:
    if isinstance(argument, TensorMap) and argument.tensor == "mask":
        return argument._replace(tensor="workspace", offset=copy.offset)
    if isinstance(argument, Struct):
        return argument.redirected("mask", copy)
    return argument
