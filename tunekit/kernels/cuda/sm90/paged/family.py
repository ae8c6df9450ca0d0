"""The Hopper family on paged caches: its rules, shared memory, registers and launch."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from tunekit.kernels.call import Call, Strides, ceil_div
from tunekit.kernels.cuda.common.params import declarations
from tunekit.kernels.cuda.forward.parts import MERGE_WARPS
from tunekit.kernels.cuda.forward.work import Work, divide
from tunekit.kernels.cuda.sm90.common import ROW, Registers, rows_map
from tunekit.kernels.cuda.sm90.forward import layout
from tunekit.kernels.cuda.sm90.forward.tensor_maps import packs_map
from tunekit.kernels.family import Config, Knob, Variant
from tunekit.kernels.launch import Launch, Step, Struct, TensorMap
from tunekit.kernels.parameters import parameters
from tunekit.kernels.target import RESERVED_SHARED, Target
from tunekit.problem import Spec

KNOB = Knob(
    "page_loads",
    ("auto", "tma", "cp_async"),
    "pages come as boxes of the copy engine, or row by row; auto takes boxes unless they would be small",
    absent="auto",
)

_FEWEST_BOX_ROWS = 8
_MOST_NARROW_STAGES = 4
_LARGEST_TEAM = 8
_LARGEST_SECTION = 8  # heads of K and V
_MERGE_BLOCKS = 4  # for each thread block of `attention`
_MOST_COPIED_BYTES = 2**36  # of a pool that cp.async reaches, with offsets of 32 bits
_SLOT_BYTES, _SCHEDULER_BYTES = 16, 96  # sizeof(Slot), and what `PagedShared` always adds
_COUNTER_BYTES, _SPLIT_TILE_BYTES = 16, 64  # in the workspace

# Where they differ from `layout.REGISTERS`: these producers have more to do.
_REGISTERS = layout.REGISTERS | {(64, 2): Registers(56, 200)}
# The same, where the warpgroup that widens an 8-bit cache has as many as the producer's.
_WIDENING_REGISTERS = {(64, 1): Registers(120, 248), (64, 2): Registers(40, 160), (128, 1): Registers(40, 216)}


class Division(NamedTuple):
    """The fields of `Params` that only paged variants have. The GPU divides the work: see paged/requests.cuh."""

    uses_tma: int
    run_rows: int
    block_runs: int
    page_runs: int
    page_multiplier: int  # with the shift, to divide a number below 2^30 by `page_runs`
    page_shift: int
    team_size: int
    teams: int
    team_tiles: int  # of one request, for each member of a team
    cost_shift: int
    split_waves: int
    partials: int
    has_queue: int  # whether thread blocks take their items from a counter, or in turn


_PARAMETERS = parameters(frozenset({"alibi", "softcap", "packed", "qk_dtype", "sinks", "paged", "kv_dtype"}))
_DECLARATIONS = declarations(_PARAMETERS, Work._fields + Division._fields)
_CODES = _PARAMETERS.codes + "i" * len(Work._fields + Division._fields)


def unsupported(spec: Spec) -> Iterator[str]:
    if spec.paged and (spec.mask or spec.dropout or spec.qk_dtype):
        yield "a paged call takes no mask, dropout or 8-bit queries"
    if spec.kv_dtype and (spec.dim % 16 or spec.v_dim % 16):
        yield "the head dims of an 8-bit cache must be multiples of 16"


def violations(spec: Spec, config: Config, target: Target) -> Iterator[str]:
    if config["share_kv"]:
        yield "pages of K and of V are loaded by separate warps, so each needs a ring of its own"
    if not (given := registers(spec, config)):
        yield "this many blocks of this many rows leave no registers to widen the cache"
    elif layout.live_registers(spec, config) > given.consumer:
        yield "the accumulators do not fit beside the registers that load the pages"
    widest = max(layout.v_tile(spec, config), int(config["block_n"]))
    if spec.kv_dtype and config["blocks_per_sm"] != 1 and widest > 96:
        yield "two blocks that widen the cache start with too few registers for a matmul of over 96 columns"
    if target.blocks_that_fit(shared_bytes(spec, config, target)) < int(config["blocks_per_sm"]):
        yield "the buffers do not fit in shared memory"


def registers(spec: Spec, config: Config) -> Registers | None:
    table = _WIDENING_REGISTERS if spec.kv_dtype else _REGISTERS
    return table.get((int(config["block_m"]), int(config["blocks_per_sm"])))


def narrow_stages(spec: Spec, config: Config, target: Target) -> int:
    """Buffers for K in 8 bits, and as many for V: they take the shared memory that is left."""
    if not spec.kv_dtype:
        return 0
    room = target.shared_per_sm // int(config["blocks_per_sm"]) - RESERVED_SHARED - _fixed_bytes(spec, config)
    return max(1, min(room // _narrow_stage_bytes(spec, config), _MOST_NARROW_STAGES))


def shared_bytes(spec: Spec, config: Config, target: Target) -> int:
    return _fixed_bytes(spec, config) + narrow_stages(spec, config, target) * _narrow_stage_bytes(spec, config)


def _fixed_bytes(spec: Spec, config: Config) -> int:
    return layout.shared_bytes(spec, config) + _SCHEDULER_BYTES


def _narrow_stage_bytes(spec: Spec, config: Config) -> int:
    chunks = ceil_div(spec.dim, ROW) + ceil_div(layout.v_tile(spec, config), ROW)
    return chunks * int(config["block_n"]) * ROW + 2 * _SLOT_BYTES


def _row_bytes(spec: Spec, config: Config) -> tuple[int, int, int]:
    """What is loaded of each row of Q, K and V."""
    return 2 * spec.dim, spec.k_bytes * spec.dim, spec.v_bytes * layout.v_tile(spec, config)


def constants(spec: Spec, config: Config, target: Target) -> dict[str, Any]:
    """Those that differ from a contiguous variant's."""
    given = registers(spec, config)
    assert given
    return {
        "params": _DECLARATIONS,
        "shared_bytes": shared_bytes(spec, config, target),
        "narrow_stages": narrow_stages(spec, config, target),
        "edge_maps": any(size > ROW and size % ROW > 0 for size in _row_bytes(spec, config)),
        "producer_registers": given.producer,
        "consumer_registers": given.consumer,
    }


def uses_tma(page_size: int, config: Config) -> bool:
    if config["page_loads"] == "auto":
        return math.gcd(page_size, int(config["block_n"])) >= _FEWEST_BOX_ROWS
    return config["page_loads"] == "tma"


def launch(variant: Variant, call: Call) -> Launch:
    spec, config, constants = variant.spec, variant.config, variant.constants
    slots = variant.target.sms * int(config["blocks_per_sm"])
    work = divide(call, {**config, "split_keys": 0}, slots)
    strips_per_kv_head = work.packs_per_kv_head * int(config["v_splits"])
    work = work._replace(section=strips_per_kv_head * _largest_divisor(call.kv_heads, _LARGEST_SECTION))
    blocks = slots if config["split_keys"] else min(slots, work.items)
    division = _divide(spec, call, config, work, blocks)

    params = Struct(_PARAMETERS.pointers, _CODES, _PARAMETERS.values(call) + work + division)
    attention = Step(
        "attention",
        grid=(blocks, 1, 1),
        threads=2 * int(config["block_m"]) + (256 if spec.kv_dtype else 128),
        shared_bytes=constants["shared_bytes"],
        arguments=(*_tensor_maps(variant, call, work, division.run_rows), params),
        early=bool(config["early_launch"]),
    )
    steps, workspace_bytes = [attention], 0
    if division.has_queue:
        steps.insert(0, Step("reset_queue", (1, 1, 1), 1, 0, (params,), early=attention.early))
        workspace_bytes = _COUNTER_BYTES
    if config["split_keys"]:
        grid = (blocks, min(ceil_div(work.tile_rows, MERGE_WARPS), _MERGE_BLOCKS), 1)
        steps.append(Step("merge", grid, 32 * MERGE_WARPS, 0, (params,), early=True))
        partial_bytes = work.tile_rows * (4 * constants["v_tile"] + 16)
        split_tiles = blocks * (1 + division.split_waves)
        workspace_bytes = division.partials * partial_bytes + _COUNTER_BYTES + split_tiles * _SPLIT_TILE_BYTES
    return Launch(steps, workspace_bytes)


def _divide(spec: Spec, call: Call, config: Config, work: Work, blocks: int) -> Division:
    block_n, strips = int(config["block_n"]), work.packs * int(config["v_splits"])
    tma = uses_tma(call.page_size, config) or _pool_elements(call) * spec.k_bytes >= _MOST_COPIED_BYTES
    run_rows = math.gcd(call.page_size, block_n) if tma else 1
    page_runs = call.page_size // run_rows
    page_shift = (page_runs - 1).bit_length()
    team_size = _team_size(strips, blocks)
    longest_line = call.batch * strips * (ceil_div(call.kv_seq, block_n) + 1)
    split_waves = int(config["split_keys"]) if work.row_tiles > 1 else 0
    return Division(
        uses_tma=tma,
        run_rows=run_rows,
        block_runs=block_n // run_rows,
        page_runs=page_runs,
        page_multiplier=ceil_div(2 ** (30 + page_shift), page_runs),
        page_shift=page_shift,
        team_size=team_size,
        teams=blocks // team_size,
        team_tiles=strips // team_size,
        cost_shift=max(0, longest_line.bit_length() - 30),
        split_waves=split_waves,
        partials=(2 + split_waves) * blocks if config["split_keys"] else 0,
        has_queue=work.row_tiles > 1 and (bool(config["split_keys"]) or work.items > blocks),
    )


def _pool_elements(call: Call) -> int:
    """A bound on how far the pages of K or V reach."""
    sizes = (call.pages, call.kv_heads, call.page_size)
    return max(sum(map(operator.mul, sizes, strides)) for strides in (call.k_strides, call.v_strides))


def _team_size(strips: int, blocks: int) -> int:
    """The largest that leaves at most a sixteenth of the thread blocks without a team."""
    return max(size for size in range(1, _LARGEST_TEAM + 1) if strips % size == 0 and 16 * (blocks % size) <= blocks)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def _tensor_maps(variant: Variant, call: Call, work: Work, run_rows: int) -> list[TensorMap]:
    """As a contiguous variant's, with a page in the place of a batch entry."""
    spec, block_m = variant.spec, int(variant.config["block_m"])

    def queries(tensor: str, dim: int, strides: Strides, box: tuple[int, int]) -> TensorMap:
        return packs_map(tensor, 2, (1, call.q_rows, dim), strides, box, work, ragged=True)

    def pages(tensor: str, dim: int, strides: Strides, width: int) -> TensorMap:
        shape = (call.pages, call.kv_heads, call.page_size, dim)
        return rows_map(tensor, spec.k_bytes, shape, strides, (run_rows, width), ragged=True)

    def inputs(q_width: int, k_width: int, v_width: int) -> list[TensorMap]:
        return [
            queries("q", spec.dim, call.q_strides, (block_m, q_width)),
            pages("k", spec.dim, call.k_strides, k_width),
            pages("v", spec.v_dim, call.v_strides, v_width),
        ]

    widths = _row_bytes(spec, variant.config)
    maps = [*inputs(*(min(width, ROW) for width in widths)), queries("out", spec.v_dim, call.out_strides, (16, ROW))]
    if variant.constants["edge_maps"]:
        maps += inputs(*(width % ROW or ROW for width in widths))
    return maps
