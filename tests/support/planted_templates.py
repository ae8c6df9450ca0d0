"""A built-in family with one fault planted in a copy of its real templates."""

import re
import shutil

from tunekit.kernels.registry import built_in
from tunekit.paths import TEMPLATES

# Each fault rewrites every match of a pattern, in whichever file it is. A test fails when a pattern finds nothing.
CUDA_FAULTS = {
    "ignores_scale": (r"\bp\.scale\b", "rsqrtf(float(DIM))"),
    "ignores_bottom_right": (r"\bp\.bottom_right\b", "false"),
    "maps_groups_wrongly": (r"(\S+) / p\.packs_per_kv_head\b", r"\1 % (p.packs / p.packs_per_kv_head)"),
    "no_empty_row_guard": (r"\bsum == 0(\.f)?\b", "false"),
    "no_huge_score_branch": (r"> (4096\.f|HUGE\w*)", "> INF"),
    "does_not_wait": (r"griddepcontrol\.wait;", ""),
}
BACKWARD_FAULTS = {  # of triton_backward
    "ignores_the_lse_gradient": (r"\bpresent\(call\.d_lse\)", "False"),
    "ignores_d_out_strides": (r"\bcall\.d_out_strides\b", "call.out_strides"),
    "scales_gradients_by_default": (r"(state\[0\]\)|dq) \* call\.scale\b", r"\1 * DIM**-0.5"),
}
MASK_GRADIENT_FAULTS = {  # of triton_backward. Each leaves dQ, dK and dV right
    "skips_the_last_block": (r"split, call\.mask_steps,", "split, tl.maximum(call.mask_steps - 1, 1),"),
    "skips_a_split": (r"range\(call\.mask_splits\)", "range(1, call.mask_splits)"),
    "scales_it": (r"d_scores, 0\.0\)", "d_scores * call.scale, 0.0)"),
}
LEARNED_FAULTS = {  # likewise
    "ignores_the_slope": (r"gradients \* slope", "gradients"),
    "learns_from_some_keys": (r"gradients != 0\.0", "(gradients != 0.0) & (key % 16 != 0)"),
}
HOPPER_BACKWARD_FAULTS = {
    **{name: CUDA_FAULTS[name] for name in ("ignores_scale", "ignores_bottom_right", "does_not_wait")},
    "drops_the_lse_gradient": (r"\(delta - d_lse\[round\]\)", "delta"),
    "loses_the_earlier_shares": (r"STAGED \? \*earlier : __ldcg\(earlier\)", "float4{}"),
    "leaves_unseen_rows_unwritten": (r"min\(rows\.count, BLOCK_M\)", "0"),
    "sees_keys_beyond_the_end": (r"key\(r\) < sequence\.keys \?", "true ?"),
}
INVARIANCE_FAULTS = {  # of triton. Each is far smaller than a rounding of the output
    "depends_on_the_batch": (r"call\.scale \* UNIT\b", "call.scale * (UNIT + 1e-6 * call.batch)"),
    "depends_on_the_chunk": (r"call\.scale \* UNIT\b", "call.scale * (UNIT + 1e-6 * (call.seq == 1).to(tl.float32))"),
    "depends_on_a_knob": (r"call\.scale \* UNIT\b", "call.scale * (UNIT + (0.0 if SEPARATE_LOOPS else 1e-6))"),
}
_FAULTS = CUDA_FAULTS | BACKWARD_FAULTS | MASK_GRADIENT_FAULTS | LEARNED_FAULTS
_FAULTS |= HOPPER_BACKWARD_FAULTS | INVARIANCE_FAULTS
_MODULE = """
from pathlib import Path

from tunekit.kernels.registry import built_in
from tunekit.paths import TEMPLATES

REAL = built_in("{family}")


class Planted(type(REAL)):
    api_version = 1
    name = "{fault}"
    template = REAL.template.relative_to(TEMPLATES)
    template_folders = tuple(Path(__file__).parent / each.relative_to(TEMPLATES) for each in REAL.template_folders)


FAMILY = Planted()
"""


def plant_in(folder, family, fault):
    """Write the family into a new folder within `folder`, and return its path."""
    folder = folder / f"{family}-{fault}"
    pattern, replacement = _FAULTS[fault]
    language = built_in(family).language
    planted = 0
    for file in shutil.copytree(TEMPLATES / language, folder / language).rglob("*.*"):
        source, count = re.subn(pattern, replacement, file.read_text())
        file.write_text(source)
        planted += count
    assert planted, f"the templates no longer hold {pattern}: update the pattern of {fault}"
    (folder / "family.py").write_text(_MODULE.format(family=family, fault=fault))
    return str(folder)
