"""The Hopper backward family: its knobs, rules and launch."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.backward import parts
from tunekit.kernels.cuda.backward.division import FROM_THE_CALL
from tunekit.kernels.cuda.backward.work import (
    BackwardWork,
    Extents,
    Offsets,
    Sums,
    divide,
    extents_of,
    piece,
    workspace,
)
from tunekit.kernels.cuda.common import block_mask
from tunekit.kernels.cuda.sm90.aligned_bias import launch_with_copy, needs_copy, suits_copy_engine
from tunekit.kernels.cuda.sm90.backward import advice, estimate
from tunekit.kernels.cuda.sm90.backward.layout import REGISTERS, live_registers, shared_bytes, stages_bias
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.family import API_VERSION, SWITCH, Config, Family, Knob, Variant
from tunekit.kernels.launch import Launch, Step, TensorMap
from tunekit.kernels.target import Target
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

MAX_DIM = 256
_OWN_FIELDS = (*Extents._fields, *BackwardWork._fields, *Offsets._fields, "bias_has_map")


class CudaSm90Backward(Family):
    api_version = API_VERSION
    name = "cuda_sm90_backward"
    language = "cuda"
    operation = "backward"
    features = parts.FEATURES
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
        yield from parts.unsupported(spec)

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        yield from block_mask.violations(spec, int(config["block_m"]))
        if spec.deterministic and config["dq_sum"] != "ordered":
            yield "only an ordered sum of dQ is deterministic"
        if config["schedule"] == "frugal" and parts.needs_exact_factors(spec):
            yield "the frugal schedule rounds the factors of dS, which this score_mod needs in fp32"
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
        if problem.block_mask:
            choices = advice.over_lists(choices, problem)
        if problem.mask == "additive":
            choices = iter(sorted(choices, key=lambda config: not stages_bias(problem.spec, config, target)))
        return self.checked(next(config for config in choices if not self.why_not(problem.spec, config, target)))

    def kind_of_tile(self, config: Config) -> tuple[object, ...]:
        return config.get("block_m"), config.get("block_n"), config.get("dq_sum")

    def at_other_sizes(self, config: Config) -> Config:
        return {**config, **FROM_THE_CALL}

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        registers = REGISTERS[int(config["block_n"])]
        return parts.constants(self, spec, _OWN_FIELDS) | {
            **{name: config[name] for name in ("block_m", "block_n", "stages", "kv_stages", "ds_stages", "dq_lag")},
            **{name: config[name] for name in ("schedule", "pipelined", "ping_pong")},
            "stages_bias": stages_bias(spec, config, target),
            "ordered": config["dq_sum"] == "ordered",
            "staged": config["dq_staged"],
            "piece": piece(spec, config),
            "edge_maps": any(2 * dim > ROW and 2 * dim % ROW > 0 for dim in (spec.dim, spec.v_dim)),
            "producer_registers": registers.producer,
            "consumer_registers": registers.consumer,
            "shared_bytes": shared_bytes(spec, config, target),
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec, config, sms = variant.spec, variant.config, variant.target.sms
        wants_a_copy = variant.constants["stages_bias"] and needs_copy(spec, call)
        if wants_a_copy and (launch := launch_with_copy(variant, binary, call)):
            return launch
        block_m, block_n = int(config["block_m"]), int(config["block_n"])
        work, extents = divide(spec, call, config, variant.target), extents_of(spec, call, block_m, block_n)
        sums = Sums(piece(spec, config), of_dq=call.kv_seq > block_n, of_kv=work.parts > 1)
        space = workspace(spec, call, block_m, block_n, extents, sums)
        struct = parts.struct(variant, call, space, (*extents, *work, *space, suits_copy_engine(spec, call)))

        batches = 1 if spec.ragged == "packed" else call.batch
        grid = (min(sms, batches * call.kv_heads * work.parts * extents.key_tiles), 1, 1)
        arguments = (*_tensor_maps(variant, call), struct)
        steps = parts.first_steps(variant, call, extents, struct)
        steps.append(Step("attention", grid, 2 * block_n + 128, binary.shared_bytes, arguments, early=True))
        if config["dq_sum"] == "unordered" and sums.of_dq:
            steps.append(Step("finish", parts.query_grid(spec, call, extents), 2 * block_m, 0, (struct,), early=True))
        return Launch([*steps, *parts.last_steps(spec, call, struct)], space.bytes)


def _tensor_maps(variant: Variant, call: Call) -> list[TensorMap]:
    """The maps of Q, K, V and dO, then any edge maps, then any of the bias."""
    spec, block_m, block_n = variant.spec, int(variant.config["block_m"]), int(variant.config["block_n"])
    q, k, v, d_out = parts.matrices(spec, call)
    maps = []
    for is_edge in (False, True) if variant.constants["edge_maps"] else (False,):
        for (name, shape, strides), rows in ((q, block_m), (k, block_n), (v, block_n), (d_out, block_m)):
            width = 2 * shape[3] % ROW or ROW if is_edge else min(2 * shape[3], ROW)
            maps.append(rows_map(name, 2, shape, strides, (rows, width), bool(spec.ragged)))
    if variant.constants["stages_bias"]:
        bias = rows_map("mask", 2, (*q.shape[:3], call.kv_seq), call.mask_strides[:3], (block_m, ROW), ragged=False)
        maps.append(bias._replace(any_address=True) if suits_copy_engine(spec, call) else maps[0])
    return maps


FAMILY = CudaSm90Backward()
