"""How a forward call is cut into work items."""

from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.target import Target
from tunekit.problem import Spec

PACK_SHIFTS = (4, 3, 2, 1, 0, 5, 6)  # by preference. A query's heads stay within 64 rows, and best in one warp's 16
MAX_SHARES = 256
MIN_SHARE_KEYS = 128  # a smaller share costs more to start and merge than it saves
MERGE_KEYS = 256  # a tile takes about as long for this many keys as a merge does,
PARTIAL_KEYS = 4  # and for this many more for each whole tile of partial results
CHUNK_KEYS = 2048  # of a batch-invariant call: see chunks.cuh. Another value changes the bits
_MOST_WAVES_OF_CHUNKS = 8
_HEAD_START_BYTES = 150 * 1024  # for each thread block


class Work(NamedTuple):
    """How a call is cut into work items. These are the last fields of `Params`: see scheduler.cuh."""

    group: int
    pack_shift: int
    packs: int
    packs_per_kv_head: int
    row_tiles: int
    tile_rows: int
    whole_tiles: int
    split_tiles: int
    shares: int
    items: int
    section: int = 1
    pairs: int = 0
    early_queries: int = 0


def pack_shift(group: int, seq: int, block_m: int, allowed: tuple[int, ...] = PACK_SHIFTS) -> int:
    """Of the pack that gives the fewest tiles."""
    if group <= 16 and group.bit_count() == 1:
        return group.bit_length() - 1
    shifts = [shift for shift in allowed if 1 << shift < 2 * group and block_m % (1 << shift) == 0]
    return min(shifts, key=lambda shift: ceil_div(group, 1 << shift) * ceil_div(seq << shift, block_m))


def key_shares(tiles: int, tile_rows: int, slots: int, keys: int, config: Config) -> int:
    """Into how many shares each of some tiles is split. With split_keys=1, that must save more than a merge costs."""
    waves = int(config["split_keys"])
    shares = max(1, min(waves * slots // tiles, keys // max(MIN_SHARE_KEYS, int(config["block_n"])), MAX_SHARES))
    merge_keys = MERGE_KEYS + PARTIAL_KEYS * tiles * shares * tile_rows // int(config["block_m"])
    return shares if waves > 1 or keys - keys // shares > merge_keys else 1


def divide(call: Call, config: Config, slots: int) -> Work:
    """Cut a call into work items for a card that runs `slots` blocks at once. A family may give a `pack_shift`."""
    block_m, group = int(config["block_m"]), call.group
    shift = int(config.get("pack_shift") or pack_shift(group, call.seq, block_m)) if config["pack_heads"] else 0
    packs_per_kv_head = ceil_div(group, 1 << shift)
    packs = call.kv_heads * packs_per_kv_head
    row_tiles, tile_rows = ceil_div(call.seq << shift, block_m), min(block_m, call.seq << shift)
    tiles = call.batch * packs * int(config["v_splits"]) * row_tiles

    split_tiles, shares = tiles % slots, 1
    if split_tiles and config["split_keys"]:
        keys = min(call.kv_seq, call.window_left + call.window_right + block_m)
        shares = key_shares(split_tiles, tile_rows, slots, keys, config)
    if shares == 1:
        split_tiles = 0
    whole_tiles = tiles - split_tiles
    items = whole_tiles + split_tiles * shares
    return Work(group, shift, packs, packs_per_kv_head, row_tiles, tile_rows, whole_tiles, split_tiles, shares, items)


def divide_by_chunks(call: Call, config: Config, slots: int) -> Work:
    """`divide` for a batch-invariant call. Its shares are the chunks, so only a call of few tiles is split."""
    work = divide(call, {**config, "split_keys": 0}, slots)
    tiles, chunks = work.items, ceil_div(call.kv_seq, CHUNK_KEYS)
    if (
        not config["split_keys"]
        or chunks < 2
        or 4 * tiles > 3 * slots
        or tiles * chunks > _MOST_WAVES_OF_CHUNKS * slots
    ):
        return work
    return work._replace(whole_tiles=0, split_tiles=tiles, shares=chunks, items=tiles * chunks)


def page_divisor(divisor: int) -> tuple[int, int]:
    """A multiplier and a shift: for x below 2^30, x / divisor = umulhi(4 * x, multiplier) >> shift."""
    shift = (divisor - 1).bit_length()
    return ceil_div(2 ** (30 + shift), divisor), shift


def head_start(spec: Spec, call: Call, work: Work, threads: int) -> int:
    """How many of a block's `threads` fetch a row of K and V ahead: see head_start.cuh. They are whole warps."""
    if work.row_tiles > 1 or spec.window or spec.shared_prefix:
        return 0
    row_bytes = (spec.dim if spec.latent else spec.dim + spec.v_dim) * spec.k_bytes
    return min(threads, _HEAD_START_BYTES // row_bytes // 32 * 32)


def pairs(spec: Spec, call: Call, work: Work, slots: int, target: Target) -> int:
    """How many pairs of tiles `in_pairs` deals: whole waves of them.

    The tiles that they leave come longest first, and even out the end. That takes most of a wave, and more is better
    as long as those tiles' K and V stay in L2.
    """
    if not spec.causal or spec.ragged == "packed":
        return 0
    strips = (work.whole_tiles + work.split_tiles) // work.row_tiles
    possible = strips // 2 * work.row_tiles
    within_l2 = possible * _heads_in_l2(spec, call, target) // (call.batch * call.kv_heads)
    left = max(9 * slots // 10, within_l2)
    waves = max(0, possible - left) // slots
    return waves * slots


def strips_in_l2(variant: Variant, call: Call, work: Work) -> int:
    """The strips in a section of `in_sections`: the fewest equal sections whose K and V each stay in L2."""
    kv_heads = call.batch * call.kv_heads
    sections = ceil_div(kv_heads, _heads_in_l2(variant.spec, call, variant.target))
    strips_per_kv_head = work.packs_per_kv_head * int(variant.config["v_splits"])
    return ceil_div(kv_heads, sections) * strips_per_kv_head


def _heads_in_l2(spec: Spec, call: Call, target: Target) -> int:
    """Heads of K and V that take a third of it, and at least one."""
    head_bytes = call.kv_seq * (spec.dim * spec.k_bytes + spec.v_dim * spec.v_bytes)
    return max(1, target.l2_bytes // 3 // head_bytes)
