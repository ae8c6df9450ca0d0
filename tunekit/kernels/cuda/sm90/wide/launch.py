"""The launch of a variant for wide heads. The schedulers take a pair of thread blocks for one with a taller tile."""

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.common.params import params
from tunekit.kernels.cuda.forward import parts
from tunekit.kernels.cuda.forward.work import PACK_SHIFTS, Work, divide, pack_shift, pairs
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.cuda.sm90.forward.tensor_maps import Packing, packs_map
from tunekit.kernels.cuda.sm90.paged.work import PagedWork, division_of, may_split, whole_tiles, workspace_of
from tunekit.kernels.cuda.sm90.wide.layout import SHARED_BYTES
from tunekit.kernels.family import Config, Value, Variant
from tunekit.kernels.launch import Launch, Step, TensorMap

BLOCK_ROWS = 64  # of a thread block's part of a tile, and of a block of keys
FIXED: dict[str, Value] = {"block_n": BLOCK_ROWS, "v_splits": 1, "blocks_per_sm": 1, "stages": 2}
_THREADS = 512
_HEAD_START_THREADS = 256  # the accumulators'
_MERGE_BLOCKS = 4  # that an SM holds
_LEAST_BUSY = 0.96  # of the thread blocks, where some are left idle for the sake of equal parts
_ROWS_LIKE_A_BLOCK = 16  # storing and merging so many rows takes as long as a block of keys
_PACK_SHIFTS = (*PACK_SHIFTS, 7)  # a query's heads may fill a pair's tile


def blocks_of_a_tile(config: Config) -> int:
    return int(config["block_m"]) // BLOCK_ROWS


def for_schedulers(call: Call, config: Config) -> Config:
    """With all the knobs that the other families' division of work reads. Heads are packed for an average request."""
    seq = max(1, call.q_rows // call.batch) if call.page_size else call.seq
    shift = pack_shift(call.group, seq, int(config["block_m"]), _PACK_SHIFTS)
    return {**config, **FIXED, "pack_shift": shift}


def of_rows(variant: Variant, call: Call) -> Launch:
    spec, config = variant.spec, for_schedulers(call, variant.config)
    slots = variant.target.sms // blocks_of_a_tile(config)
    work = divide(call, config, slots)
    if spec.causal:
        work = work._replace(section=work.items, pairs=pairs(spec, call, work, slots, variant.target))
    maps = _tensor_maps(variant, call, work, 1 if spec.ragged == "packed" else call.batch, BLOCK_ROWS)
    blocks = min(slots, work.items)
    (attention, *merge), workspace_bytes = parts.launch(variant, call, work, blocks, _THREADS, True, maps)
    return Launch([attention._replace(grid=(blocks, blocks_of_a_tile(config), 1)), *merge], workspace_bytes)


def of_pages(variant: Variant, call: Call) -> Launch:
    spec, config = variant.spec, for_schedulers(call, variant.config)
    height = blocks_of_a_tile(config)
    slots = variant.target.sms // height
    work = whole_tiles(call, config, slots)
    splits = may_split(spec, call, config, work, slots)
    blocks = slots if splits else min(slots, work.items)
    division = division_of(spec, call, config, work, blocks, splits, _HEAD_START_THREADS)
    if splits and work.row_tiles == 1:
        division = _with_fewer_partials(division, work)
    if height > 1:  # pairs wait for the tensor cores
        division = division._replace(head_start=0)

    struct = params(variant, call, work + division)
    maps = _tensor_maps(variant, call, work, call.pages, division.run_rows)
    steps = [Step("attention", (blocks, height, 1), _THREADS, SHARED_BYTES, (*maps, struct), early=True)]
    if division.has_queue:
        steps.insert(0, Step("reset_queue", (1, 1, 1), 1, 0, (struct,), early=True))
    if splits:
        grid = (blocks, height * _MERGE_BLOCKS, 1)
        steps.append(Step("merge", grid, 32 * parts.MERGE_WARPS, 0, (struct,), early=True))
    return Launch(steps, workspace_of(variant, work, division, blocks, splits).bytes)


def _with_fewer_partials(division: PagedWork, work: Work) -> PagedWork:
    """These partial results are large. So tiles stay whole more often, and equal ones are cut into equal parts."""
    tiles = work.items // division.team_size
    parts_of_a_tile = division.teams // tiles
    if division.cost_shift == 0 and parts_of_a_tile * tiles >= _LEAST_BUSY * division.teams:
        division = division._replace(teams=parts_of_a_tile * tiles, cost_scale=parts_of_a_tile)
    if division.merge_cost < 0:
        return division
    merge_cost = division.merge_cost + (work.tile_rows // _ROWS_LIKE_A_BLOCK >> division.cost_shift)
    return division._replace(merge_cost=merge_cost * division.cost_scale)


def _tensor_maps(variant: Variant, call: Call, work: Work, kv_batches: int, box_rows: int) -> list[TensorMap]:
    """Of Q, K and V. A page takes the place of a batch entry."""
    spec, packing = variant.spec, Packing.of(variant, call, work)
    queries = (1 if spec.ragged == "packed" else call.batch, call.q_rows, spec.dim)
    keys = (kv_batches, call.kv_heads, call.kv_rows)
    return [
        packs_map("q", 2, queries, call.q_strides, (BLOCK_ROWS, ROW), packing, ragged=spec.paged),
        rows_map("k", 2, (*keys, spec.dim), call.k_strides, (box_rows, ROW), bool(spec.ragged)),
        rows_map("v", 2, (*keys, spec.v_dim), call.v_strides, (box_rows, ROW), bool(spec.ragged)),
    ]
