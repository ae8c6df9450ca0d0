"""The Hopper backward family: its knobs, rules and launch."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.backward.division import FROM_THE_CALL
from tunekit.kernels.cuda.backward.work import (
    LEARNED_COPIES,
    MOST_COPIED_ELEMENTS,
    UNIT,
    BackwardWork,
    Offsets,
    divide,
    piece,
    plans_mask,
    summed_mask_cells,
    workspace,
)
from tunekit.kernels.cuda.common.mask_plan import PLAN_WARPS, plan_step
from tunekit.kernels.cuda.common.params import declarations, params
from tunekit.kernels.cuda.sm90.aligned_bias import launch_with_copy, needs_copy, suits_copy_engine
from tunekit.kernels.cuda.sm90.backward import advice, estimate
from tunekit.kernels.cuda.sm90.backward.layout import REGISTERS, live_registers, shared_bytes, stages_bias
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.family import API_VERSION, SWITCH, Config, Family, Knob, Variant
from tunekit.kernels.functions.learned import learned_elements, learned_loads
from tunekit.kernels.functions.source import score_constants
from tunekit.kernels.launch import Launch, Pointer, Step, Struct, TensorMap
from tunekit.kernels.target import Target
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

MAX_DIM = 256
_ROW_THREADS = 256  # of `prepare`
_OWN_FIELDS = (*BackwardWork._fields, *Offsets._fields, "bias_has_map")


class CudaSm90Backward(Family):
    api_version = API_VERSION
    name = "cuda_sm90_backward"
    language = "cuda"
    operation = "backward"
    features = frozenset(
        {"causal", "window", "alibi", "softcap", "padded", "packed", "mask", "dropout", "deterministic", "score_mod"}
        | {"mask_gradient"}
    )
    template = TEMPLATES / "cuda/sm90/backward/kernel.cu.j2"
    space = SEARCH_SPACES / "cuda_sm90_backward.yaml"
    knobs = (
        Knob("block_m", (64, 128), "queries of a block"),
        Knob("block_n", (64, 128, 192), "keys of a tile: 64 for each consumer warpgroup"),
        Knob("schedule", ("batched", "overlapped", "frugal", "two_passes"), "the order of a step's matmuls"),
        Knob("pipelined", SWITCH, "a step's dK runs on while dQ is handed over and the next step begins"),
        Knob("ping_pong", SWITCH, "warpgroups issue their matmuls in rotation"),
        Knob("stages", range(1, 7), "buffers for Q, and as many for dO"),
        Knob("kv_stages", (1, 2), "buffers for K and V: with two, the next tile's arrive during this one"),
        Knob("ds_stages", (1, 2, 3), "buffers for dS"),
        Knob("dq_lag", SWITCH, "a block's dQ is computed one step late, so that no warpgroup waits for another"),
        Knob("dq_columns", (64, 128, 256), "the most columns of dQ that a warpgroup computes at once"),
        Knob("dq_sum", ("ordered", "unordered"), "key tiles add to dQ in turn, or at will between two more passes"),
        Knob("dq_staged", SWITCH, "sums go through shared memory and the copy engine"),
        Knob("fold_heads", range(129), "query heads of a group that one block works through; 0 follows the call"),
        Knob("split_queries", range(9), "split too few key tiles' queries into this many waves; 0 follows the call"),
        Knob("stagger", range(257), "steps between the starts of a head's key tiles; 0 follows the call"),
    )
    redundancies = staticmethod(advice.redundancies)
    adapted = staticmethod(advice.adapted)
    tiling = staticmethod(estimate.tiling)

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if target.arch != "sm_90":
            yield "cuda_sm90_backward needs a Hopper GPU (sm_90)"
        if max(spec.dim, spec.v_dim) > MAX_DIM:
            yield f"head dims go up to {MAX_DIM}"
        if spec.dim % 8 or spec.v_dim % 8:
            yield "head dims must be multiples of 8"
        if spec.mask and spec.ragged == "packed":
            yield "a packed batch takes no mask"
        if spec.mask_gradient and spec.softcap:
            yield "under a softcap, dS is not the mask's gradient"
        if spec.mask_gradient == "keys_summed":
            yield "a mask's gradient must vary along the keys"
        if spec.mask_gradient == "summed" and spec.deterministic:
            yield "a mask's gradient is summed in any order"
        if spec.deterministic and learned_loads(spec.score_mod):
            yield "what a score_mod learns is summed in any order"

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        if spec.deterministic and config["dq_sum"] != "ordered":
            yield "only an ordered sum of dQ is deterministic"
        if config["schedule"] == "frugal" and learned_loads(spec.score_mod):
            yield "the frugal schedule rounds the weights, from which a score_mod learns"
        if config["dq_lag"] and config["ds_stages"] == 1:
            yield "dq_lag needs two buffers for dS, as one step's waits while the next is written"
        if config["pipelined"] and (config["stages"] == 1 or config["schedule"] == "two_passes"):
            yield "pipelined needs a single pass, and two stages, as two blocks of Q are in use at once"
        if config["ping_pong"] and not (config["pipelined"] and config["dq_lag"] and config["schedule"] == "batched"):
            yield "ping_pong needs the batched schedule, pipelined, with dq_lag: no turn may wait for a later one"
        if config["ping_pong"] and config["block_n"] == 64:
            yield "ping_pong needs two warpgroups"
        if ceil_div(spec.dim, 64) % ceil_div(piece(spec, config), 64):
            yield "dq_columns must divide the head, in chunks of 64 columns"
        if live_registers(spec, config) > REGISTERS[int(config["block_n"])].consumer:
            yield "the accumulators do not fit in a thread's registers"
        if not target.blocks_that_fit(shared_bytes(spec, config, target)):
            yield "the buffers do not fit in shared memory"

    def default(self, problem: Problem, target: Target) -> Config:
        choices = advice.preferred()
        if problem.mask == "additive":
            choices = iter(sorted(choices, key=lambda config: not stages_bias(problem.spec, config, target)))
        return self.checked(next(config for config in choices if not self.why_not(problem.spec, config, target)))

    def kind_of_tile(self, config: Config) -> tuple[object, ...]:
        return config.get("block_m"), config.get("block_n"), config.get("dq_sum")

    def at_other_sizes(self, config: Config) -> Config:
        return {**config, **FROM_THE_CALL}

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        registers = REGISTERS[int(config["block_n"])]
        return {
            **{
                name: getattr(spec, name)
                for name in ("dim", "v_dim", "dtype", "ragged", "mask", "mask_gradient", "paged")
            },
            **{name: name in spec.features for name in ("causal", "window", "alibi", "softcap", "dropout")},
            **{name: config[name] for name in ("block_m", "block_n", "stages", "kv_stages", "ds_stages", "dq_lag")},
            **{name: config[name] for name in ("schedule", "pipelined", "ping_pong")},
            "additive": spec.additive,
            "stages_bias": stages_bias(spec, config, target),
            "can_swamp": spec.can_swamp,
            "ordered": config["dq_sum"] == "ordered",
            "staged": config["dq_staged"],
            "piece": piece(spec, config),
            "edge_maps": any(2 * dim > ROW and 2 * dim % ROW > 0 for dim in (spec.dim, spec.v_dim)),
            "ptx_type": "f16" if spec.dtype == "fp16" else "bf16",
            "params": declarations(self, spec, _OWN_FIELDS),
            "score_mod": score_constants(spec.score_mod, "cuda"),
            "learned_copies": LEARNED_COPIES,
            "most_copied_elements": MOST_COPIED_ELEMENTS,
            "producer_registers": registers.producer,
            "consumer_registers": registers.consumer,
            "plan_warps": PLAN_WARPS,
            "row_threads": _ROW_THREADS,
            "shared_bytes": shared_bytes(spec, config, target),
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec, config, sms = variant.spec, variant.config, variant.target.sms
        wants_a_copy = variant.constants["stages_bias"] and needs_copy(spec, call)
        if wants_a_copy and (launch := launch_with_copy(variant, binary, call)):
            return launch
        work = divide(spec, call, config, variant.target)
        space = workspace(spec, call, config, work)
        struct = params(variant, call, (*work, *space, suits_copy_engine(spec, call)))
        needs_plan = plans_mask(spec, call)
        if needs_plan:
            struct = struct.redirected("mask_plan", Pointer("workspace", UNIT * space.mask_plan_at))

        batches = 1 if spec.ragged == "packed" else call.batch
        query_blocks = (batches * call.heads * work.query_blocks, 1, 1)
        grid = (min(sms, batches * call.kv_heads * work.parts * work.key_tiles), 1, 1)
        arguments: list[TensorMap | Struct] = [*_tensor_maps(variant, call, batches), struct]
        steps = [plan_step(variant, call, struct)] if needs_plan else []
        if spec.mask:
            steps.append(Step("list_visits", (work.visit_columns, 1, 1), 32, 0, (struct,), early=True))
        steps += [
            Step("prepare", query_blocks, _ROW_THREADS, 0, (struct,), early=True),
            Step("attention", grid, 2 * int(config["block_n"]) + 128, binary.shared_bytes, arguments, early=True),
        ]
        if config["dq_sum"] == "unordered" and call.kv_seq > int(config["block_n"]):
            steps.append(Step("finish", query_blocks, 2 * int(config["block_m"]), 0, (struct,), early=True))
        if cells := summed_mask_cells(spec, call):
            grid = (ceil_div(32 * cells, _ROW_THREADS), 1, 1)
            steps.append(Step("finish_mask_gradient", grid, _ROW_THREADS, 0, (struct,), early=True))
        if elements := learned_elements(spec.score_mod, call.numbers):
            grid = (ceil_div(elements, _ROW_THREADS), 1, 1)
            steps.append(Step("finish_learned", grid, _ROW_THREADS, 0, (struct,), early=True))
        return Launch(steps, space.bytes)


def _tensor_maps(variant: Variant, call: Call, batches: int) -> list[TensorMap]:
    """The maps of Q, K, V and dO, then any edge maps, then any of the bias."""
    spec, block_m, block_n = variant.spec, int(variant.config["block_m"]), int(variant.config["block_n"])
    queries, keys = (batches, call.heads, call.q_rows), (batches, call.kv_heads, call.kv_rows)
    tensors = (
        ("q", queries, spec.dim, call.q_strides, block_m),
        ("k", keys, spec.dim, call.k_strides, block_n),
        ("v", keys, spec.v_dim, call.v_strides, block_n),
        ("d_out", queries, spec.v_dim, call.d_out_strides, block_m),
    )
    maps = []
    for is_edge in (False, True) if variant.constants["edge_maps"] else (False,):
        for name, shape, dim, strides, rows in tensors:
            width = 2 * dim % ROW or ROW if is_edge else min(2 * dim, ROW)
            maps.append(rows_map(name, 2, (*shape, dim), strides, (rows, width), bool(spec.ragged)))
    if variant.constants["stages_bias"]:
        bias = rows_map("mask", 2, (*queries, call.kv_seq), call.mask_strides[:3], (block_m, ROW), ragged=False)
        maps.append(bias._replace(any_address=True) if suits_copy_engine(spec, call) else maps[0])
    return maps


FAMILY = CudaSm90Backward()
