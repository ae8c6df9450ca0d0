"""What the host works out of a paged call. Only the GPU knows the lengths, so it does the rest."""

import math
import operator
from typing import NamedTuple

from tunekit.kernels.call import UNBOUNDED, Call, ceil_div
from tunekit.kernels.cuda.forward.parts import parks_slabs, partial_bytes
from tunekit.kernels.cuda.forward.work import (
    CHUNK_KEYS,
    MERGE_KEYS,
    MIN_SHARE_KEYS,
    Work,
    divide,
    head_start,
    page_divisor,
)
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.launch import Workspace
from tunekit.problem import Spec

_COUNTER_BYTES, _SPLIT_TILE_BYTES = 16, 64  # in the workspace
_FEWEST_BOX_ROWS = 8
_LARGEST_TEAM = 8
_NARROW_TABLE = 512  # keys
_LARGEST_SECTION = 8  # heads of K and V
_CHUNK_BYTES = 2**27  # of the chunks' partial results
_FEWEST_WAVES, _MOST_WAVES = 3, 31  # of those. A lane of the scheduler looks after each wave's note
_MOST_COPIED_BYTES = 2**36  # of a pool that cp.async reaches, with offsets of 32 bits


class PagedWork(NamedTuple):
    """The fields of `Params` that requests.cuh and loader.cuh read."""

    uses_tma: int
    run_rows: int
    block_runs: int
    page_runs: int
    page_multiplier: int  # with the shift, to divide by `page_runs`
    page_shift: int
    team_size: int
    teams: int
    team_tiles: int  # of one request, for each member of a team
    cost_shift: int
    merge_cost: int  # what dividing the line must save, or else tiles stay whole
    split_waves: int
    partials: int
    has_queue: int  # whether thread blocks take their items from a counter, or in turn
    head_start: int
    cost_scale: int = 1  # units of the line for each block


def has_large_boxes(page_size: int, config: Config) -> bool:
    return math.gcd(page_size, int(config["block_n"])) >= _FEWEST_BOX_ROWS


def uses_tma(page_size: int, config: Config) -> bool:
    if config["page_loads"] == "auto":
        return has_large_boxes(page_size, config)
    return config["page_loads"] == "tma"


def whole_tiles(call: Call, config: Config, slots: int) -> Work:
    """The tiles if every request were the longest. None is split yet."""
    work = divide(call, {**config, "split_keys": 0}, slots)
    strips_per_kv_head = work.packs_per_kv_head * int(config["v_splits"])
    return work._replace(section=strips_per_kv_head * _largest_divisor(call.kv_heads, _LARGEST_SECTION))


def may_split(spec: Spec, call: Call, config: Config, work: Work, slots: int) -> bool:
    """Not in a decode whose page table is so narrow that even full requests would gain less than a merge's launch."""
    if spec.batch_invariant:
        return bool(config["split_keys"]) and call.kv_seq > CHUNK_KEYS
    if config["split_keys"] != 1 or work.row_tiles > 1 or call.kv_seq > _NARROW_TABLE:
        return bool(config["split_keys"])
    whole_keys = ceil_div(work.items, slots) * call.kv_seq
    shared_keys = max(work.items * call.kv_seq // slots, MIN_SHARE_KEYS)
    return whole_keys - shared_keys > _NARROW_TABLE - MIN_SHARE_KEYS


def division_of(
    spec: Spec, call: Call, config: Config, work: Work, blocks: int, splits: bool, idle_threads: int
) -> PagedWork:
    block_n, strips = int(config["block_n"]), work.packs * int(config["v_splits"])
    tma = uses_tma(call.page_size, config) or _pool_elements(call) * spec.k_bytes >= _MOST_COPIED_BYTES
    run_rows = math.gcd(call.page_size, block_n) if tma else 1
    page_runs = call.page_size // run_rows
    page_multiplier, page_shift = page_divisor(page_runs)
    team_size = _team_size(strips, blocks)
    longest_line = call.batch * strips * (ceil_div(call.kv_seq, block_n) + 1)
    split_waves = int(config["split_keys"]) if work.row_tiles > 1 else 0
    has_queue = work.row_tiles > 1 and (bool(config["split_keys"]) or work.items > blocks)
    if spec.batch_invariant:
        chunks = work.items * ceil_div(call.kv_seq, CHUNK_KEYS)
        split_waves = _waves_of_chunks(spec, work, chunks, blocks) if splits else 0
        has_queue = (chunks if splits and work.row_tiles > 1 else work.items) > blocks
    cost_shift = max(0, longest_line.bit_length() - 30)
    may_stay_whole = config["split_keys"] == 1 and work.row_tiles == 1
    merge_cost = MERGE_KEYS // block_n >> cost_shift if may_stay_whole else -UNBOUNDED
    return PagedWork(
        uses_tma=tma,
        run_rows=run_rows,
        block_runs=block_n // run_rows,
        page_runs=page_runs,
        page_multiplier=page_multiplier,
        page_shift=page_shift,
        team_size=team_size,
        teams=blocks // team_size,
        team_tiles=strips // team_size,
        cost_shift=cost_shift,
        merge_cost=merge_cost if splits else UNBOUNDED,
        split_waves=split_waves,
        partials=(2 + split_waves) * blocks if splits else blocks * parks_slabs(spec, call),
        has_queue=has_queue,
        head_start=head_start(spec, call, work, idle_threads),
    )


def workspace_of(variant: Variant, work: Work, division: PagedWork, blocks: int, splits: bool) -> Workspace:
    """Partial results, the queue's counter and the notes for `merge`, as scheduler.cuh lays them out."""
    size = division.partials * partial_bytes(variant, work)
    if splits or division.has_queue:
        size += _COUNTER_BYTES
    if splits:
        size += blocks * (1 + division.split_waves) * _SPLIT_TILE_BYTES
    return Workspace(size)


def _waves_of_chunks(spec: Spec, work: Work, chunks: int, blocks: int) -> int:
    """For which a batch-invariant call's workspace has room."""
    affordable = _CHUNK_BYTES // (4 * spec.v_dim * work.tile_rows * blocks)
    return min(ceil_div(chunks, blocks), max(affordable, _FEWEST_WAVES), _MOST_WAVES)


def _pool_elements(call: Call) -> int:
    """A bound on how far the pages of K or V reach."""
    sizes = (call.pages, call.kv_heads, call.page_size)
    return max(sum(map(operator.mul, sizes, strides)) for strides in (call.k_strides, call.v_strides))


def _team_size(strips: int, blocks: int) -> int:
    """The largest that leaves at most a sixteenth of the thread blocks without a team."""
    return max(size for size in range(1, _LARGEST_TEAM + 1) if strips % size == 0 and 16 * (blocks % size) <= blocks)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
