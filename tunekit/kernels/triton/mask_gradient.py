"""How `triton_backward` divides the work on a mask's gradient. backward/d_mask.py.j2 has the kernels."""

import math

from tunekit.kernels.call import ALIGNMENT, Call, ceil_div
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Pointer, Workspace
from tunekit.kernels.triton.common import OwnFields, power_of_two
from tunekit.problem import Spec

FIELDS: OwnFields = {
    "mask_parts": ("the mask's gradient from each split, where there are several", "float32"),
    "mask_elements": ("of one such part", ""),
    "mask_columns": ("of a row of the gradient, with its padding", ""),
    "mask_steps": ("blocks of scores that add to each of its tiles", ""),
    "mask_splits": ("programs that share them", ""),
}
_PART_ELEMENTS = 256  # for each program that adds the parts
_STAGE_ELEMENTS = 2**14  # of Q and dO, and as many of K and V: a stage of them fits in any card's shared memory
_PROGRAMS_PER_SM = 4  # tiles are split up to this many, so the parts take a few megabytes at any batch size


def constants(spec: Spec) -> dict[str, int]:
    columns = power_of_two(power_of_two(spec.dim) + power_of_two(spec.v_dim))
    return {"mask_tile": min(64, _STAGE_ELEMENTS // columns), "part_elements": _PART_ELEMENTS}


def divided(variant: Variant, call: Call, workspace: Workspace) -> tuple[dict[str, int], dict[str, int | Pointer]]:
    """The number of programs of each kernel, and the values of `FIELDS`."""
    tile = variant.constants["mask_tile"]
    blocks = (call.batch, call.heads, ceil_div(call.seq, tile), ceil_div(call.kv_seq, tile))
    tiles = math.prod(count for count, stride in zip(blocks, call.d_mask_strides, strict=True) if stride)
    steps = math.prod(blocks) // tiles
    splits = max(1, min(steps, _PROGRAMS_PER_SM * variant.target.sms // tiles))

    *rows, keys = call.d_mask_shape
    columns = keys + -keys % (ALIGNMENT // variant.spec.mask_bytes)
    elements = math.prod(rows) * columns if splits > 1 else 0
    programs = {"mask_gradients": tiles * splits}
    if splits > 1:
        programs["sum_mask_parts"] = ceil_div(elements, _PART_ELEMENTS)
    return programs, {
        "mask_parts": workspace.reserve(4 * splits * elements),
        "mask_elements": elements,
        "mask_columns": columns,
        "mask_steps": steps,
        "mask_splits": splits,
    }
