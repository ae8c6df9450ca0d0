"""A paged call's division of work, as the lookup counts it."""

import math

from tunekit.kernels.call import LINE_BYTES
from tunekit.kernels.cuda.forward import estimate
from tunekit.kernels.cuda.forward.work import CHUNK_KEYS
from tunekit.kernels.cuda.sm90.paged.advice import SHORT_TABLE
from tunekit.kernels.cuda.sm90.paged.work import may_split, whole_tiles
from tunekit.kernels.family import Config
from tunekit.kernels.tiling import Load, Tiling

_REREAD_SHARE = 0.25  # of the lines that two heads share: the others are still in L2 when the second head comes


def tiling(load: Load, config: Config) -> Tiling:
    divided = _divided(load, config)
    return divided._replace(scratch_bytes=divided.scratch_bytes + _reread_bytes(load))


def _reread_bytes(load: Load) -> float:
    """A page holds a token's heads side by side, so neighbours share a line where a row ends inside one."""
    row_bytes = load.problem.dim * load.problem.spec.k_bytes
    if load.problem.kv_heads == 1 or row_bytes < LINE_BYTES:
        return 0.0
    return _REREAD_SHARE * load.bytes * (LINE_BYTES - math.gcd(row_bytes, LINE_BYTES)) / row_bytes


def _divided(load: Load, config: Config) -> Tiling:
    blocks_per_sm = int(config["blocks_per_sm"])
    slots = load.target.sms * blocks_per_sm
    work = whole_tiles(load.call, config, slots)
    whole = estimate.tiling(load, config, work, blocks_per_sm, slab=64)
    if not config["split_keys"] and load.call.kv_seq > SHORT_TABLE and not load.is_measured:
        # The host cannot see the lengths, and one request may far outgrow the others.
        return whole._replace(steps=2 * whole.steps, most_steps=2 * whole.most_steps)
    if not may_split(load.problem.spec, load.call, config, work, slots):
        return whole

    if load.problem.batch_invariant:
        return _in_chunks(whole, work.tile_rows * load.problem.v_dim / int(config["v_splits"]), slots)

    # The GPU gives each thread block an equal part of all the steps.
    all_steps = whole.tiles * whole.steps
    items = min(-(-whole.tiles // slots) * slots, all_steps)
    steps = all_steps / items
    partial_bytes = 4 * min(items, slots) * work.tile_rows * load.problem.v_dim / int(config["v_splits"])
    return whole._replace(tiles=items, steps=steps, most_steps=steps, launches=2, scratch_bytes=partial_bytes)


def _in_chunks(whole: Tiling, tile_elements: float, slots: int) -> Tiling:
    """The GPU splits the tiles that are over half of a thread block's work."""
    if 2 * slots * whole.most_steps <= whole.tiles * whole.steps:
        return whole._replace(launches=2)
    chunks = -(-whole.most_steps * whole.block // CHUNK_KEYS)
    scratch_bytes = 4 * whole.tiles * chunks * tile_elements
    return whole._replace(split_tiles=whole.tiles, shares=chunks, launches=2, scratch_bytes=scratch_bytes)
