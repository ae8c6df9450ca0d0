"""What the host works out of a decode. Only the GPU knows the lengths, so it does the rest: see line.cuh."""

import math
from typing import NamedTuple

from tunekit.kernels.call import LINE_BYTES, Call, ceil_div
from tunekit.kernels.cuda.forward.work import Work, divide, head_start, page_divisor
from tunekit.kernels.family import Config
from tunekit.kernels.target import Target
from tunekit.problem import Spec

BLOCK_M = 16
_MANY_IDLE, _MOST_BUSY = 0.8, 0.85  # shares of the SMs that have work
# An SM reads about so many bytes of the cache in the time that it takes...
_START_BYTES = 48 * 1024  # ...to start and store a piece
_CUT_BYTES = 256 * 1024  # ...to hand a result over
_FOLD_BYTES = 8  # ...to fold one element of it


class DecodeWork(NamedTuple):
    """The fields of `Params` that line.cuh and ring.cuh read. A cost is a number of a bundle's key blocks."""

    page_multiplier: int
    page_shift: int
    bundle_packs: int
    bundles: int  # of one request's rows
    turns: int  # warps that share a tile
    cost_shift: int
    start_cost: int
    cut_cost: int
    fold_cost: int  # in sixteenths
    head_start: int


def whole_tiles(call: Call) -> Work:
    """The tiles if every request were the longest."""
    return divide(call, {"block_m": BLOCK_M, "pack_heads": True, "v_splits": 1, "split_keys": 0}, slots=1)


def bundle_packs(spec: Spec, call: Call, work: Work, warps: int, sms: int) -> int:
    """The fewest that leave no SM two bundles, which it would take in turn. At least those that share lines of L2.

    Twice as many, if equal shares of the bundles would then keep most SMs busy, and otherwise leave many idle.
    """
    common = math.gcd(warps, work.packs)
    head_bytes = math.gcd(call.k_strides[1], call.v_strides[1]) * spec.k_bytes
    sharing = math.gcd(common, LINE_BYTES // math.gcd(LINE_BYTES, head_bytes))
    sizes = (size for size in range(sharing, common, sharing) if common % size == 0)
    packs = next((size for size in sizes if work.items <= sms * size), common)
    bundles = work.items // packs
    if common % (2 * packs) == 0 and _busy(bundles, sms) < _MANY_IDLE and _busy(bundles // 2, sms) >= _MOST_BUSY:
        return 2 * packs
    return packs


def _busy(bundles: int, sms: int) -> float:
    """The share of the SMs that get work, if each bundle is cut into as many equal shares as there is room for."""
    return sms // bundles * bundles / sms


def division_of(spec: Spec, call: Call, config: Config, work: Work, target: Target) -> DecodeWork:
    warps, block_n = int(config["warps"]), int(config["block_n"])
    packs = bundle_packs(spec, call, work, warps, target.sms)
    cost_shift = max(0, (work.items * ceil_div(call.kv_seq, block_n)).bit_length() - 30)
    block_bytes = packs * block_n * (spec.dim + spec.v_dim) * spec.k_bytes << cost_shift
    return DecodeWork(
        *page_divisor(call.page_size or 1),
        bundle_packs=packs,
        bundles=work.packs // packs,
        turns=warps // packs,
        cost_shift=cost_shift,
        start_cost=ceil_div(_START_BYTES, block_bytes),
        cut_cost=ceil_div(_CUT_BYTES, block_bytes),
        fold_cost=16 * _FOLD_BYTES * packs * work.tile_rows * spec.v_dim // block_bytes,
        head_start=head_start(spec, call, work, 32 * warps) if target.capability >= 90 else 0,
    )
