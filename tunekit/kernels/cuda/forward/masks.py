"""The steps that come before a CUDA kernel with a mask: its plan, and each tile's list of blocks."""

from collections.abc import Iterator

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.common.mask_plan import plan_bytes, plan_steps
from tunekit.kernels.cuda.common.params import params
from tunekit.kernels.cuda.forward.work import Work
from tunekit.kernels.family import Config, Knob, Variant
from tunekit.kernels.launch import Pointer, Step, Struct, Workspace
from tunekit.kernels.mask_plan import CELL, PlanLayout
from tunekit.problem import Problem, Spec

PLAN_BIAS = Knob(
    "plan_bias",
    ("shared", "always", "never"),
    "when an additive mask is searched for hidden blocks; `shared` means where heads or queries share it",
    absent="shared",
)

_LISTED_BYTES = 8  # sizeof(ListedBlock)
_MOST_LIST_WARPS = 32
# What a list's thread block plans itself in less time than a launch takes, in spans of one row. One of 16 costs 4.
_MOST_SPANS_WITH_LIST, _CELL_COST = 128, 4


def bands(spec: Spec, block_m: int) -> dict[str, int]:
    """The rows of a tile that share a listed block's flags, and a power of two that is enough of them."""
    rows = 64 if spec.block_mask else CELL * ceil_div(block_m, 256)
    return {"band_rows": rows, "bands": 1 << (ceil_div(block_m, rows) - 1).bit_length()}


def is_listed(variant: Variant, call: Call) -> bool:
    """Whether tiles follow lists of blocks. To search a bias of each head and query would take as long as to use it."""
    if not variant.spec.additive:
        return True
    _, by_head, by_row, _ = call.mask_strides
    choice = variant.config["plan_bias"]
    return choice == "always" or (choice == "shared" and not (by_head and by_row))


def redundancies(problem: Problem, config: Config) -> Iterator[str]:
    if config["bias_stages"] and not problem.spec.additive:
        yield "there is no additive mask to stage"
    if config["plan_bias"] == "shared":
        return
    is_shared = not {"h", "q"} <= set(problem.mask_axes or "")
    if not problem.spec.additive:
        yield "there is no additive mask to plan"
    elif is_shared == (config["plan_bias"] == "always"):
        yield "for this mask, that equals plan_bias=shared"
    elif bool(problem.mask_hidden) == is_shared:
        yield "a plan pays only where the mask hides something"


def listing(
    variant: Variant, call: Call, work: Work, workspace: Workspace, bias_has_map: bool
) -> tuple[Struct, list[Step]]:
    """The `Params` of a forward kernel with a mask, and the steps before it: see forward/block_list.cuh."""
    spec, plain = variant.spec, params(variant, call, work)

    def with_lists(given: Struct, lists: Pointer, plan_with_lists: bool) -> Struct:
        return Struct((*given.pointers, lists), given.codes + "ii", (*given.values, plan_with_lists, bias_has_map))

    if not is_listed(variant, call):
        return with_lists(plain, Pointer(None), False), []

    block_m, blocks = int(variant.config["block_m"]), ceil_div(call.kv_seq, int(variant.config["block_n"]))
    by_batch, by_head, by_row, _ = call.mask_strides
    lists = call.batch if by_batch or spec.ragged else 1
    lists *= work.packs if by_head else 1
    lists *= work.row_tiles if by_row or spec.causal or spec.window else 1
    block_lists = workspace.reserve(_LISTED_BYTES * (1 + lists * (1 + blocks)))

    warps = ceil_div(blocks * bands(spec, block_m)["bands"], 32)
    plan_with_lists = False
    if not call.mask_planned:
        plain = plain.redirected("mask_plan", workspace.reserve(plan_bytes(spec, call)))
    if not call.mask_planned and not spec.block_mask:
        plan = PlanLayout.of(spec, call)
        row_cells = min(plan.row_cells, ceil_div(block_m >> work.pack_shift, CELL))
        spans = plan.spans * row_cells * (min(1 << work.pack_shift, work.group) if by_head else 1)
        plan_with_lists = spans * (_CELL_COST if by_row else 1) <= _MOST_SPANS_WITH_LIST
        warps = max(warps, spans if plan_with_lists else 0)

    shared = with_lists(plain, block_lists, plan_with_lists)
    threads, early = 32 * min(warps, _MOST_LIST_WARPS), variant.target.capability >= 90
    steps = [Step("list_blocks", (lists, 1, 1), threads, 0, [shared], early)]
    if not call.mask_planned and not plan_with_lists:
        steps = plan_steps(variant, call, shared) + steps
    return shared, steps
