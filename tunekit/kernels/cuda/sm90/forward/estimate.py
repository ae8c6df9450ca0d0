"""An estimate of a Hopper kernel's time, from how its tiles fill the card.

It only ever compares one config with itself at other sizes. The constants are a least-squares fit to timings on an
H100: benchmarks/fit_estimate.py fits them. A new length pays for this on the host, so it calls no helpers of its own.
"""

import math
from typing import NamedTuple

from tunekit.kernels.cuda.forward.work import key_shares, pack_size
from tunekit.problem import Problem

_SLAB = 64  # a warpgroup's rows
_LAUNCH_US = 1.83
_KEY_US, _SOFTMAX_COLUMNS = 8.3e-6, 220.0  # a slab's time for one key and column; its softmax, in such columns
_LATENCY = 1.14  # slabs' worth of waiting, which all the warpgroups of an SM share
_IDLE = 0.46  # what a warpgroup with no rows costs, beside a busy one
_TILE_KEYS = 114.0  # starting and storing a tile costs as much as this many keys
_DIAGONAL_BLOCKS = 0.68  # that a causal tile computes in vain
_UNEVEN = 0.19  # what it adds when the longest causal tile takes as long as an even share of all the work
_SHORTER_NEIGHBOUR = 0.78  # what another block on the longest tile's SM costs it
_MERGE_US, _MERGE_COLUMN_US = 1.8, 2.15e-6
_BYTES_PER_US, _OVERLAP = 2.8e6, 3.5  # the times of memory and of matmuls combine as a norm of this order


class Tiling(NamedTuple):
    """The knobs that the estimate reads."""

    block_m: int
    block_n: int
    blocks_per_sm: int
    split_keys: int
    v_splits: int
    pack_heads: int


class Load(NamedTuple):
    """What the estimate reads of a dense problem on a card."""

    sms: int
    heads: int  # of the whole batch
    group: int
    seq: int
    causal: bool
    keys: int  # the most that a query sees
    mean_keys: float
    dim: int
    v_dim: int
    memory_us: float

    @classmethod
    def of(cls, p: Problem, sms: int) -> "Load":
        keys = min(p.seq, p.kv_seq) if p.causal and p.align == "top_left" else p.kv_seq
        mean = keys - min(p.seq, keys) / 2 if p.causal else keys
        sizes = (p.batch * p.heads, p.heads // p.kv_heads, p.seq, p.causal, keys, mean, p.dim, p.v_dim)
        return cls(sms, *sizes, p.bytes_moved / _BYTES_PER_US)


def least_us(load: Load, tiling: Tiling) -> float:
    """A bound below `estimate_us` that is much quicker to find: the matmuls alone, with no row and no SM idle."""
    sms, heads, _, seq, _, _, mean_keys, dim, v_dim, _ = load
    block_m, _, blocks_per_sm, _, v_splits, _ = tiling
    slabs = heads * seq / sms * (1 / _SLAB + _LATENCY / (block_m * blocks_per_sm))
    return _LAUNCH_US + slabs * (mean_keys + _TILE_KEYS) * _KEY_US * ((dim + _SOFTMAX_COLUMNS) * v_splits + v_dim)


def estimate_us(load: Load, tiling: Tiling) -> float:
    sms, heads, group, seq, causal, keys, mean_keys, dim, v_dim, memory_us = load
    block_m, block_n, blocks_per_sm, split_keys, v_splits, pack_heads = tiling
    pack = pack_size(group, seq, block_m) if pack_heads else 1
    shift = (pack - 1).bit_length()
    rows = seq << shift
    slots = sms * blocks_per_sm
    columns = dim + v_dim / v_splits
    row_tiles = -(-rows // block_m)
    blocks = -(-keys // block_n)
    busy_rows = -(-rows // _SLAB) * _SLAB / row_tiles  # of an average tile
    slabs = (busy_rows + _IDLE * (block_m - busy_rows)) / _SLAB
    key_us = _KEY_US * (columns + _SOFTMAX_COLUMNS)

    # From here on, a time counts keys of one slab.
    tiles = heads // pack * v_splits * row_tiles
    waves, rest = divmod(tiles, slots)
    shares = key_shares(rest, split_keys * slots, keys, block_n) if rest and split_keys else 1
    whole = blocks * block_n + _TILE_KEYS
    share = -(-blocks // shares) * block_n + _TILE_KEYS
    last = -(-rest * shares // sms)  # blocks on the busiest SM in the last wave
    if causal:  # short tiles fill the gaps that long ones leave
        together = blocks_per_sm if waves else min(last, blocks_per_sm)
        idle_rows = (block_m - busy_rows) * row_tiles
        beyond = (block_m - idle_rows) / (2 << shift) + _DIAGONAL_BLOCKS * block_n  # keys past the diagonal
        even = tiles / sms * (mean_keys + beyond + _TILE_KEYS) * (slabs + _LATENCY / together)
        longest = (whole if waves else share) * (slabs * (1 + (together - 1) * _SHORTER_NEIGHBOUR) + _LATENCY)
        span = even + _UNEVEN * longest**2 / even if even > longest else longest + _UNEVEN * even**2 / longest
    else:
        span = waves * whole * (slabs * blocks_per_sm + _LATENCY)
        span += share * (slabs * last + _LATENCY * -(-last // blocks_per_sm))
    merge_us = _MERGE_US + _MERGE_COLUMN_US * rest * shares * min(rows, block_m) * columns if shares > 1 else 0
    return _LAUNCH_US + merge_us + math.pow((span * key_us) ** _OVERLAP + memory_us**_OVERLAP, 1 / _OVERLAP)
