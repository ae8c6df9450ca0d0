"""The step that turns a mask into its plan."""

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Step, Struct
from tunekit.kernels.mask_plan import PlanLayout

PLAN_WARPS = 8


def plan_step(variant: Variant, call: Call, params: Struct) -> Step:
    """The kernel of common/plan_mask.cuh.j2, which takes its family's `Params`."""
    plan = PlanLayout.of(variant.spec, call)
    warps = plan.batches * plan.heads * plan.spans * plan.row_cells
    grid = (ceil_div(warps, PLAN_WARPS), 1, 1)
    return Step("plan_mask", grid, 32 * PLAN_WARPS, 0, [params], early=variant.target.capability >= 90)
