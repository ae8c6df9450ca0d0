"""The knobs, rules, constants and merge of the parts in templates/cuda/forward."""

from collections.abc import Iterator, Sequence
from typing import Any

from tunekit.kernels.call import MAX_DIM, Call, ceil_div
from tunekit.kernels.cuda.common.mask_plan import plan_constants
from tunekit.kernels.cuda.common.params import declarations, params
from tunekit.kernels.cuda.forward import masks
from tunekit.kernels.cuda.forward.work import CHUNK_KEYS, MIN_SHARE_KEYS, Work
from tunekit.kernels.family import Config, Family, Knob, Variant
from tunekit.kernels.functions.source import score_constants
from tunekit.kernels.launch import Launch, Step, TensorMap, Workspace
from tunekit.problem import Problem, Spec

MERGE_WARPS = 4

SHARED_KNOBS = (
    Knob("rescale", ("always", "lazy", "optimistic"), "when the softmax moves its running maximum"),
    Knob("pack_heads", (False, True), "query heads that share K and V share a tile"),
    Knob("split_keys", range(9), "split the tiles of a partly filled wave along their keys, into this many waves"),
    Knob("v_splits", range(1, 9), "parts of the output's columns, each a tile of its own"),
)


def unsupported(spec: Spec) -> Iterator[str]:
    if max(spec.dim, spec.v_dim) > MAX_DIM:
        yield f"head dims go up to {MAX_DIM}"
    if spec.dim * spec.qk_bytes % 16 or spec.v_dim % 8:
        yield "head dims must be multiples of 8 (of 16 for 8-bit Q and K)"


def redundancies(problem: Problem, config: Config) -> Iterator[str]:
    if config["pack_heads"] and problem.heads == problem.kv_heads:
        yield "no heads share K and V, so there are none to pack"
    if config["split_keys"] and problem.kv_seq < 2 * MIN_SHARE_KEYS:
        yield "too few keys to split"


def constants(family: Family, spec: Spec, config: Config, v_tile: int, shared_bytes: int) -> dict[str, Any]:
    """The variables of forward/parts.cuh.j2."""
    additive = spec.additive
    own_pointers = ("block_lists",) if spec.mask else ()
    own_numbers = (*Work._fields, "plan_with_lists", "bias_has_map") if spec.mask else Work._fields
    return {
        **spec._asdict(),
        **{name: config[name] for name in ("block_m", "block_n", "rescale", "pack_heads", "v_splits")},
        "split_keys": bool(config["split_keys"]),
        "v_tile": v_tile,
        "shared_bytes": shared_bytes,
        "ptx_type": "f16" if spec.dtype == "fp16" else "bf16",
        "qk_element": spec.qk_bytes,
        "v_element": 2,
        "uses_magic": spec.qk_dtype == "int8" and spec.dim <= 256 and not (spec.alibi or spec.softcap or additive),
        "additive": additive,
        "params": declarations(family, spec, own_numbers, own_pointers),
        "score_mod": score_constants(spec.score_mod, "cuda"),
        **plan_constants(spec),
        "masks_late": False,
        **masks.bands(spec, int(config["block_m"])),
        "chunk_keys": CHUNK_KEYS,
        "merge_warps": MERGE_WARPS,
    }


def partial_bytes(variant: Variant, work: Work) -> int:
    """What one share of a split tile takes at the start of the workspace: see `partial_row`."""
    columns: int = variant.constants["v_tile"]
    return work.tile_rows * (4 * columns + (32 if columns > 256 else 16))


def parks_slabs(spec: Spec, call: Call) -> bool:
    """Whether each thread block needs a partial result of its own: see parked_slab.cuh."""
    return spec.batch_invariant and call.kv_seq > CHUNK_KEYS


def launch(
    variant: Variant, call: Call, work: Work, blocks: int, threads: int, early: bool, maps: Sequence[TensorMap] = ()
) -> Launch:
    """The main kernel, between the steps of any mask and the merge of any split tiles."""
    parked_slabs = blocks if parks_slabs(variant.spec, call) else 0
    workspace = Workspace((work.split_tiles * work.shares + parked_slabs) * partial_bytes(variant, work))
    if variant.spec.mask:
        bias_has_map = any(each.tensor == "mask" for each in maps)
        struct, steps = masks.listing(variant, call, work, workspace, bias_has_map)
    else:
        struct, steps = params(variant, call, work), []
    steps.append(Step("attention", (blocks, 1, 1), threads, variant.constants["shared_bytes"], (*maps, struct), early))
    if work.split_tiles:
        grid = (work.split_tiles, ceil_div(work.tile_rows, MERGE_WARPS), 1)
        steps.append(Step("merge", grid, 32 * MERGE_WARPS, 0, (struct,), early=variant.target.capability >= 90))
    return Launch(steps, workspace.bytes)
