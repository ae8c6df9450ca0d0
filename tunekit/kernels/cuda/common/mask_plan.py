"""The steps that turn a mask into its plan, or a `BlockMask` into its map and bits."""

from typing import Any

from tunekit.kernels.block_mask import BlockMap
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.common.block_mask import STORE_THREADS, StoredBits
from tunekit.kernels.family import Variant
from tunekit.kernels.functions.source import mask_constants
from tunekit.kernels.launch import Step, Struct
from tunekit.kernels.mask_plan import PlanLayout
from tunekit.problem import Spec

_PLAN_WARPS = 8


def plan_constants(spec: Spec) -> dict[str, Any]:
    """The variables of common/plan_mask.cuh.j2 and common/block_mask.cuh.j2."""
    return {
        "plan_warps": _PLAN_WARPS,
        "store_threads": STORE_THREADS,
        "backward": spec.backward,
        "block_mask": spec.block_mask,
        "mask_mod": mask_constants(spec.mask_mod, spec.score_mod, "cuda"),
    }


def plan_bytes(spec: Spec, call: Call) -> int:
    return StoredBits.of(spec, call).plan_bytes if spec.block_mask else PlanLayout.of(spec, call).bytes


def plan_steps(variant: Variant, call: Call, params: Struct) -> list[Step]:
    """Their kernels take the family's `Params`."""

    def step(kernel: str, grid: tuple[int, int, int], threads: int) -> Step:
        return Step(kernel, grid, threads, 0, [params], early=variant.target.capability >= 90)

    def by_warps(kernel: str, warps: int) -> Step:
        return step(kernel, (ceil_div(warps, _PLAN_WARPS), 1, 1), 32 * _PLAN_WARPS)

    if not variant.spec.block_mask:
        plan = PlanLayout.of(variant.spec, call)
        return [by_warps("plan_mask", plan.batches * plan.heads * plan.spans * plan.row_cells)]
    steps = [by_warps("map_blocks", BlockMap.of(variant.spec, call).all_rows)]
    stored = StoredBits.of(variant.spec, call)
    if stored.stored_spans:
        steps.append(step("store_bits", stored.store_grid, STORE_THREADS))
    return steps
