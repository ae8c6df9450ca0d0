"""The Hopper family: its knobs, rules and launch."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call
from tunekit.kernels.cuda.common import block_mask
from tunekit.kernels.cuda.forward import estimate, masks, parts
from tunekit.kernels.cuda.forward.work import Work, divide, divide_by_chunks, pairs, strips_in_l2
from tunekit.kernels.cuda.sm90.aligned_bias import SMALL_HEAD_BYTES, launch_with_copy, needs_copy
from tunekit.kernels.cuda.sm90.forward import advice
from tunekit.kernels.cuda.sm90.forward.layout import (
    REGISTERS,
    bias_box_bytes,
    bias_stages,
    live_registers,
    loaded,
    shared_bytes,
    v_tile,
    warps_can_copy,
)
from tunekit.kernels.cuda.sm90.forward.tensor_maps import tensor_maps
from tunekit.kernels.family import API_VERSION, SWITCH, Config, Family, Knob, Variant
from tunekit.kernels.launch import Launch
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load, Tiling
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

_COMPILED = (
    *("blocks_per_sm", "stages", "q_stages", "share_kv", "overlap", "ping_pong"),
    *("q_in_registers", "sum_in_matmul", "tma_store", "l2_hints"),
)


class CudaSm90(Family):
    api_version = API_VERSION
    name = "cuda_sm90"
    language = "cuda"
    template = TEMPLATES / "cuda/sm90/forward/kernel.cu.j2"
    space = SEARCH_SPACES / "cuda_sm90.yaml"
    cpp_host = "cuda_sm90.cuh.j2"
    features = frozenset(
        {"causal", "window", "alibi", "softcap", "padded", "packed", "qk_dtype", "mask", "sinks", "dropout"}
        | {"score_mod", "block_mask", "mask_mod", "batch_invariant"}
    )
    knobs = (
        Knob("block_m", (64, 128, 192, 256), "rows of a tile: 64 for each consumer warpgroup"),
        Knob("block_n", range(16, 257, 16), "keys of a block"),
        Knob("blocks_per_sm", range(1, 5), "thread blocks that share an SM"),
        Knob("stages", range(1, 9), "buffers for K, and as many for V"),
        Knob("share_kv", SWITCH, "K and V take turns in one ring of `stages` buffers"),
        Knob("q_stages", (1, 2), "buffers for Q: with two, the next tile's arrives during this one"),
        Knob("overlap", ("none", "maximum", "softmax"), "what runs under the previous block's second matmul"),
        Knob("ping_pong", SWITCH, "warpgroups issue their matmuls in rotation"),
        Knob("q_in_registers", SWITCH, "the first matmul reads Q from registers"),
        Knob("sum_in_matmul", SWITCH, "the rows' sums come from a column of ones beside V"),
        Knob("tma_store", SWITCH, "the output leaves through shared memory and the copy engine"),
        Knob("l2_hints", SWITCH, "data that is read once is evicted from L2 first"),
        Knob("tile_order", ("heads", "longest", "paired"), "the order in which tiles are dealt"),
        Knob("early_launch", SWITCH, "set-up overlaps the end of the stream's previous kernel"),
        *parts.SHARED_KNOBS,
        Knob("bias_stages", range(5), "buffers for an additive mask; with none, each thread loads its own", absent=0),
        masks.PLAN_BIAS,
    )
    kind_of_tile = staticmethod(estimate.kind_of_tile)
    adapted = staticmethod(advice.adapted)

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if target.arch != "sm_90":
            yield "cuda_sm90 needs a Hopper GPU (sm_90)"
        yield from parts.unsupported(spec)
        if spec.batch_invariant and (spec.mask or spec.qk_dtype):
            yield "cuda_sm90 keeps no bits across batches with a mask, or with 8-bit Q and K"

    def pinned(self, spec: Spec) -> Config:
        if not spec.batch_invariant:
            return {}
        rescale = advice.invariant_rescale(spec)
        return {"block_n": advice.invariant_block(spec), "rescale": rescale, "sum_in_matmul": False}

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        yield from block_mask.violations(spec, int(config["block_n"]))
        columns = v_tile(spec, config)
        if columns > 256:
            yield "wgmma gives at most 256 output columns: raise v_splits"
        if (int(config["v_splits"]) - 1) * columns >= spec.v_dim:
            yield "v_splits leaves a part with no columns"
        if config["sum_in_matmul"] and (columns == 256 or config["share_kv"]):
            yield "sum_in_matmul needs fewer than 256 output columns, and a ring of V's own"
        if config["sum_in_matmul"] and spec.dropout:
            yield "sum_in_matmul would leave the dropped weights out of the sums"
        if bias_stages(spec, config) and bias_box_bytes(spec, config) > 256 * spec.mask_bytes:
            yield "a box of the copy engine has at most 256 columns, and a staged bias needs 8 spare ones"
        if config["ping_pong"] and config["block_m"] == 64:
            yield "ping_pong needs two warpgroups"
        if config["share_kv"] and config["stages"] == 1:
            yield "share_kv needs two stages, as a block of K and one of V are in use at once"
        if config["rescale"] == "optimistic" and config["overlap"] == "maximum":
            yield "an optimistic softmax takes no maximum to overlap"
        registers = REGISTERS.get((int(config["block_m"]), int(config["blocks_per_sm"])))
        if not registers:
            yield "this many blocks of this many rows leave a thread too few registers"
        elif live_registers(spec, config) > registers.consumer:
            yield "the accumulators do not fit in a thread's registers"
        elif columns == 256 and config["blocks_per_sm"] != 1:
            yield "ptxas holds one wgmma to the registers that a thread starts with, too few for 256 columns"
        if target.blocks_that_fit(shared_bytes(spec, config)) < int(config["blocks_per_sm"]):
            yield "the buffers do not fit in shared memory"

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        yield from parts.redundancies(problem, config)
        yield from masks.redundancies(problem, config)
        yield from advice.redundancies(problem, config, target)

    def default(self, problem: Problem, target: Target) -> Config:
        choices = (config | {**self.pinned(problem.spec)} for config in advice.preferred(problem, target))
        return self.checked(next(config for config in choices if not self.why_not(problem.spec, config, target)))

    def tiling(self, load: Load, config: Config) -> Tiling:
        blocks_per_sm = int(config["blocks_per_sm"])
        work = _divide(load.problem.spec, load.call, config, load.target.sms * blocks_per_sm)
        tiling = estimate.tiling(load, config, work, blocks_per_sm, slab=64)
        if load.problem.ragged == "padded" or (load.problem.ragged and config["split_keys"]):
            tiling = tiling._replace(empty_tiles=work.whole_tiles + work.split_tiles - tiling.tiles)
        if _wants_a_copy(load.problem.spec, load.call, config):  # where it gets none, its threads' loads cost as much
            return tiling._replace(launches=tiling.launches + 1, scratch_bytes=tiling.scratch_bytes + load.mask_bytes)
        return tiling

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        registers = REGISTERS[int(config["block_m"]), int(config["blocks_per_sm"])]
        return {
            **parts.constants(self, spec, config, v_tile(spec, config), shared_bytes(spec, config)),
            **{name: config[name] for name in _COMPILED},
            **loaded(spec, config),
            "bias_stages": bias_stages(spec, config),
            "masks_late": _masks_late(spec, config),
            "warps_can_copy": warps_can_copy(spec, config),
            "small_head_bytes": SMALL_HEAD_BYTES,
            "producer_registers": registers.producer,
            "consumer_registers": registers.consumer,
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        config = variant.config
        if _wants_a_copy(variant.spec, call, config) and (launch := launch_with_copy(variant, binary, call)):
            return launch
        slots = variant.target.sms * int(config["blocks_per_sm"])
        work = _in_tile_order(variant, call, _divide(variant.spec, call, config, slots), slots)
        blocks, threads = min(slots, work.items), 2 * int(config["block_m"]) + 128
        maps = tensor_maps(variant, call, work)
        return parts.launch(variant, call, work, blocks, threads, bool(config["early_launch"]), maps)


def _divide(spec: Spec, call: Call, config: Config, slots: int) -> Work:
    return divide_by_chunks(call, config, slots) if spec.batch_invariant else divide(call, config, slots)


def _masks_late(spec: Spec, config: Config) -> bool:
    """Skipping hidden runs of keys pays where the softmax takes longer than the matmuls. Elsewhere it costs 2%."""
    return bool(spec.mask_mod) and config["rescale"] == "optimistic" and max(spec.dim, spec.v_dim) <= 64


def _wants_a_copy(spec: Spec, call: Call, config: Config) -> bool:
    return bias_stages(spec, config) > 0 and needs_copy(spec, call, warps_can_copy(spec, config))


def _in_tile_order(variant: Variant, call: Call, work: Work, slots: int) -> Work:
    """With the fields that `place_tile` reads."""
    spec, order = variant.spec, variant.config["tile_order"]
    if spec.mask and masks.is_listed(variant, call):  # tiles are taken in turn, so any order keeps the blocks busy
        uneven = spec.causal or call.mask_strides[2]
        section = strips_in_l2(variant, call, work) if uneven else 1
        return work._replace(section=section, early_queries=_early_queries(variant, call, work))
    if not spec.causal and order == "heads":
        return work
    return work._replace(
        section=1 if order == "heads" else work.items,
        pairs=pairs(spec, call, work, slots, variant.target) if order == "paired" else 0,
        early_queries=_early_queries(variant, call, work),
    )


def _early_queries(variant: Variant, call: Call, work: Work) -> int:
    """A causal strip starts before its sequence by the warpgroups that its rows leave idle."""
    if not variant.spec.causal or variant.spec.ragged or work.row_tiles == 1:
        return 0
    idle_rows = work.row_tiles * int(variant.config["block_m"]) - (call.seq << work.pack_shift)
    idle_warpgroups = idle_rows // 64
    return 64 * idle_warpgroups >> work.pack_shift


FAMILY = CudaSm90()
