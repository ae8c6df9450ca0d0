"""Internal: what the CUDA families share: their parts' constants and `Params`, and the division of work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import Config, Knob, Variant
from tunekit.kernels.launch import Launch, Pointer, Step, Struct
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec

MAX_DIM = 512
MAX_PACK = 16  # a query's heads stay within one warp's slab
MAX_SHARES = 256
MIN_SHARE_KEYS = 128  # a smaller share costs more to start and merge than it saves
MERGE_WARPS = 4

SHARED_KNOBS = (
    Knob("rescale", ("always", "lazy", "optimistic"), "when the softmax moves its running maximum"),
    Knob("pack_heads", (False, True), "query heads that share K and V share a tile"),
    Knob("split_keys", range(9), "split the tiles of a partly filled wave along their keys, into this many waves"),
    Knob("v_splits", range(1, 9), "parts of the output's columns, each a tile of its own"),
)

# The kernels' `Params`: C type, names, meaning. Pointers are named as in `tensors.TENSORS`.
PARAMS = (
    *(("const unsigned short*", name, "") for name in ("q", "k", "v")),
    ("unsigned short*", "out", ""),
    ("float*", "lse", "may be null, as may the scales and the lengths of a padded batch"),
    ("float*", "workspace", ""),
    *(("const float*", name, "") for name in ("alibi_slopes", "q_scale", "k_scale")),
    *(("const int*", name, "") for name in ("q_lengths", "kv_lengths")),
    ("i64", "q_batch, q_head, q_row, k_batch, k_head, k_row", "strides, in elements"),
    ("i64", "v_batch, v_head, v_row, out_batch, out_head, out_row", ""),
    ("float", "scale, softcap", ""),
    ("int", "batch, heads, seq, kv_seq, q_rows, kv_rows", ""),
    ("int", "bottom_right, window_left, window_right", ""),
    ("int", "slope_stride, q_scale_stride, k_scale_stride", ""),
    ("int", "pack_size, pack_shift, packs, packs_per_kv_head", "see Tile"),
    ("int", "row_tiles, tile_rows", "tiles in a strip, and the most rows that one uses"),
    ("int", "whole_tiles, split_tiles, shares, items", "see work_item"),
    ("int", "section, pairs, lead", "see place_tile"),
)
_POINTERS = [Pointer(names) for kind, names, _ in PARAMS if kind.endswith("*")]
_CODES = {"i64": "q", "float": "f", "int": "i"}
_SCALAR_CODES = "".join(_CODES[kind] * len(names.split(",")) for kind, names, _ in PARAMS if kind in _CODES)


class Work(NamedTuple):
    """How a call is cut into work items. The fields are the last of `PARAMS`, in order."""

    pack_size: int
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
    lead: int = 0


def unsupported(spec: Spec) -> Iterator[str]:
    if max(spec.dim, spec.v_dim) > MAX_DIM:
        yield f"head dims go up to {MAX_DIM}"
    if spec.dim * spec.qk_bytes % 16 or spec.v_dim % 8:
        yield "head dims must be multiples of 8 (of 16 for 8-bit Q and K)"


def redundancies(problem: Problem, config: Config) -> Iterator[str]:
    if config["pack_heads"] and problem.heads == problem.kv_heads:
        yield "no heads share K and V, so there are none to pack"
    if config["split_keys"] and problem.kv_seq < 2 * MIN_SHARE_KEYS:
        yield "too few keys to split"


def constants(spec: Spec, config: Config, v_tile: int, shared_bytes: int) -> dict[str, Any]:
    """The variables of parts/common.cuh.j2."""
    return {
        **spec._asdict(),
        **{name: config[name] for name in ("block_m", "block_n", "rescale", "pack_heads", "v_splits")},
        "split_keys": bool(config["split_keys"]),
        "v_tile": v_tile,
        "shared_bytes": shared_bytes,
        "ptx_type": "f16" if spec.dtype == "fp16" else "bf16",
        "params": PARAMS,
        "merge_warps": MERGE_WARPS,
    }


def pack_size(group: int, seq: int, block_m: int) -> int:
    """The largest of the packs that give the fewest tiles."""
    if group <= MAX_PACK and group.bit_count() == 1:
        return group
    sizes = [size for size in range(min(group, MAX_PACK), 0, -1) if group % size == 0]
    return min(sizes, key=lambda size: group // size * ceil_div(seq << (size - 1).bit_length(), block_m))


def key_shares(tiles: int, room: int, keys: int, block_n: int) -> int:
    """Into how many shares each of some tiles is split, where there is room for so many work items."""
    return max(1, min(room // tiles, keys // max(MIN_SHARE_KEYS, block_n), MAX_SHARES))


def divide(call: Call, config: Config, slots: int) -> Work:
    """Cut a call into work items for a card that runs `slots` blocks at once."""
    block_m, group = int(config["block_m"]), call.group
    size = pack_size(group, call.seq, block_m) if config["pack_heads"] else 1
    shift, packs = (size - 1).bit_length(), call.heads // size
    row_tiles = ceil_div(call.seq << shift, block_m)
    tiles = call.batch * packs * int(config["v_splits"]) * row_tiles

    split_tiles, shares = tiles % slots, 1
    if split_tiles and config["split_keys"]:
        keys = min(call.kv_seq, call.window_left + call.window_right + block_m)
        shares = key_shares(split_tiles, int(config["split_keys"]) * slots, keys, int(config["block_n"]))
    if shares == 1:
        split_tiles = 0
    whole_tiles, tile_rows = tiles - split_tiles, min(block_m, call.seq << shift)
    items = whole_tiles + split_tiles * shares
    return Work(size, shift, packs, group // size, row_tiles, tile_rows, whole_tiles, split_tiles, shares, items)


def pairs(spec: Spec, call: Call, work: Work, slots: int, target: Target) -> int:
    """For `in_pairs`: whole waves. They leave most of a wave to even out the end, or as much as stays in L2."""
    if not spec.causal or spec.ragged == "packed":
        return 0
    total = (work.whole_tiles + work.split_tiles) // work.row_tiles // 2 * work.row_tiles
    left = max(9 * slots // 10, total * _heads_in_l2(spec, call, target) // (call.batch * call.kv_heads))
    return max(0, total - left) // slots * slots


def strips_in_l2(variant: Variant, call: Call, work: Work) -> int:
    """A section for `in_sections`: equally large ones, each with K and V that stay in L2."""
    kv_heads = call.batch * call.kv_heads
    sections = ceil_div(kv_heads, _heads_in_l2(variant.spec, call, variant.target))
    return ceil_div(kv_heads, sections) * work.packs_per_kv_head * int(variant.config["v_splits"])


def _heads_in_l2(spec: Spec, call: Call, target: Target) -> int:
    """Heads of K and V that take a third of it, and at least one."""
    return max(1, target.l2_bytes // 3 // (call.kv_seq * (spec.dim * spec.qk_bytes + spec.v_dim * 2)))


def params(call: Call, work: Work) -> Struct:
    values = (
        *(*call.q_strides, *call.k_strides, *call.v_strides, *call.out_strides, call.scale, call.softcap),
        *(call.batch, call.heads, call.seq, call.kv_seq, call.q_rows, call.kv_rows),
        *(call.bottom_right, call.window_left, call.window_right),
        *(call.slope_stride, call.q_scale_stride, call.k_scale_stride, *work),
    )
    return Struct(_POINTERS, _SCALAR_CODES, values)


def with_merge(variant: Variant, attention: Step, work: Work) -> Launch:
    """The launch of `attention`, whose last argument is the `Params`, and of the merge if any tile is split."""
    if not work.split_tiles:
        return Launch([attention])
    grid = (work.split_tiles, ceil_div(work.tile_rows, MERGE_WARPS), 1)
    merge = Step("merge", grid, 32 * MERGE_WARPS, 0, attention.arguments[-1:], early=variant.target.capability >= 90)
    row_bytes = 4 * variant.constants["v_tile"] + 16
    return Launch([attention, merge], work.split_tiles * work.shares * work.tile_rows * row_bytes)
