"""The Hopper backward family: its knobs, rules and launch."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.call import ceil_div
from tunekit.kernels.cuda.backward import parts
from tunekit.kernels.cuda.backward.division import FROM_THE_CALL
from tunekit.kernels.cuda.backward.work import (
    piece,
)
from tunekit.kernels.cuda.common import block_mask
from tunekit.kernels.cuda.sm90.backward import advice, estimate
from tunekit.kernels.cuda.sm90.backward.launch import OWN_FIELDS, launch
from tunekit.kernels.cuda.sm90.backward.layout import (
    DQ_GROUP_REGISTERS,
    live_registers,
    registers_of,
    shared_bytes,
    stages_bias,
)
from tunekit.kernels.cuda.sm90.common import ROW
from tunekit.kernels.family import API_VERSION, SWITCH, Config, Family, Knob
from tunekit.kernels.target import Target
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

MAX_DIM = 256
_STEPS_AHEAD = 6  # by which the producer may lead the last reader of a step's record
_COMPILED_KNOBS = (
    *("block_m", "block_n", "blocks_per_sm", "schedule", "pipelined", "ping_pong", "stages", "kv_stages", "ds_stages"),
    *("dq_lag", "dq_group", "kv_in_registers", "eager"),
)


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
        Knob("blocks_per_sm", (1, 2, 3), "thread blocks that share an SM", absent=1),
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
        Knob("dq_group", SWITCH, "a warpgroup of its own computes and delivers dQ", absent=False),
        Knob("kv_in_registers", SWITCH, "the scores' matmuls read K and V from registers", absent=False),
        Knob("eager", SWITCH, "the loads of the LSE and D, and the matmul of dQ, are issued early", absent=False),
        Knob("fold_heads", range(129), "query heads of a group that one block works through; 0 follows the call"),
        Knob("split_queries", range(9), "split too few key tiles' queries into this many waves; 0 follows the call"),
        Knob("stagger", range(257), "steps between the starts of a head's key tiles; 0 follows the call"),
    )
    redundancies = staticmethod(advice.redundancies)
    adapted = staticmethod(advice.adapted)
    tiling = staticmethod(estimate.tiling)
    launch = staticmethod(launch)

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if target.arch != "sm_90":
            yield "cuda_sm90_backward needs a Hopper GPU (sm_90)"
        if max(spec.dim, spec.v_dim) > MAX_DIM:
            yield f"head dims go up to {MAX_DIM}; cuda_sm90_wide_backward takes wider ones"
        yield from parts.unsupported(spec)

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        yield from block_mask.violations(spec, int(config["block_m"]))
        if config["dq_group"] and (config["block_n"] != 128 or piece(spec, config) > 64):
            yield "dq_group needs block_n=128, and has registers for a piece of 64 by 64"
        if config["dq_group"] and int(config["stages"]) + int(config["ds_stages"]) > _STEPS_AHEAD:
            yield f"with dq_group, stages and ds_stages add up to at most {_STEPS_AHEAD}"
        if config["schedule"] == "two_passes" and (config["dq_group"] or config["kv_in_registers"]):
            yield "dq_group and kv_in_registers need a single pass"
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
        if not (registers := registers_of(config)):
            yield "only thread blocks with block_n=64 can share an SM"
        elif live_registers(spec, config) > registers.consumer:
            yield "the accumulators do not fit in a thread's registers"
        if target.blocks_that_fit(shared_bytes(spec, config, target)) < int(config["blocks_per_sm"]):
            yield "the buffers do not fit in shared memory"

    def default(self, problem: Problem, target: Target) -> Config:
        choices = advice.preferred(problem)
        if problem.block_mask:
            choices = advice.over_lists(choices, problem)
        if problem.mask == "additive":
            choices = iter(sorted(choices, key=lambda config: not stages_bias(problem.spec, config, target)))
        return self.checked(next(config for config in choices if not self.why_not(problem.spec, config, target)))

    def kind_of_tile(self, config: Config) -> tuple[object, ...]:
        return config.get("block_m"), config.get("block_n"), config.get("blocks_per_sm", 1), config.get("dq_sum")

    def at_other_sizes(self, config: Config) -> Config:
        return {**config, **FROM_THE_CALL}

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        registers = registers_of(config)
        assert registers
        return parts.constants(self, spec, OWN_FIELDS) | {
            **{name: config[name] for name in _COMPILED_KNOBS},
            "stages_bias": stages_bias(spec, config, target),
            "ordered": config["dq_sum"] == "ordered",
            "staged": config["dq_staged"],
            "piece": piece(spec, config),
            "edge_maps": any(2 * dim > ROW and 2 * dim % ROW > 0 for dim in (spec.dim, spec.v_dim)),
            "producer_registers": registers.producer,
            "consumer_registers": registers.consumer,
            "dq_registers": DQ_GROUP_REGISTERS,
            "shared_bytes": shared_bytes(spec, config, target),
        }


FAMILY = CudaSm90Backward()
