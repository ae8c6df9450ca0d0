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

    def step(kernel: str, blocks: int, threads: int = 32 * _PLAN_WARPS) -> Step:
        return Step(kernel, (blocks, 1, 1), threads, 0, [params], early=variant.target.capability >= 90)

    if not variant.spec.block_mask:
        plan = PlanLayout.of(variant.spec, call)
        return [step("plan_mask", ceil_div(plan.batches * plan.heads * plan.spans * plan.row_cells, _PLAN_WARPS))]
    steps = [step("map_blocks", ceil_div(BlockMap.of(variant.spec, call).all_rows, _PLAN_WARPS))]
    stored = StoredBits.of(variant.spec, call)
    if stored.stored_spans:
        steps.append(step("store_bits", stored.square_rows, STORE_THREADS))
    return steps
