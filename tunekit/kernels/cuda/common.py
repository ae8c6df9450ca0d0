"""What the CUDA families share: their parts' constants and `Params`, and the division of work."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import Config, Knob, Variant
from tunekit.kernels.functions.source import score_constants
from tunekit.kernels.launch import Launch, Step, Struct
from tunekit.kernels.parameters import Parameters, parameters
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec

MAX_DIM = 512
MAX_PACK = 16  # a query's heads stay within one warp's slab
MAX_SHARES = 256
MIN_SHARE_KEYS = 128  # a smaller share costs more to start and merge than it saves
MERGE_WARPS = 4
PLAN_WARPS = 8

SHARED_KNOBS = (
    Knob("rescale", ("always", "lazy", "optimistic"), "when the softmax moves its running maximum"),
    Knob("pack_heads", (False, True), "query heads that share K and V share a tile"),
    Knob("split_keys", range(9), "split the tiles of a partly filled wave along their keys, into this many waves"),
    Knob("v_splits", range(1, 9), "parts of the output's columns, each a tile of its own"),
)

# `Params` is the same for every variant, so a part can name a field whether or not its feature is on.
_FEATURES = frozenset({"alibi", "softcap", "padded", "packed", "qk_dtype", "mask", "sinks", "dropout"})
PARAMETERS = parameters(_FEATURES)
Declaration = tuple[str, str, str]  # of fields of `Params`: C type, names, meaning
_ELEMENT_TYPES = {"float32": "float", "int32": "int", "int64": "i64", "uint8": "unsigned char", "mask": "void"}
_NUMBER_TYPES = {"q": "i64", "f": "float", "i": "int"}
_NAMES_IN_A_LINE = 6


class Work(NamedTuple):
    """How a call is cut into work items. These are the last fields of `Params`: see scheduler.cuh."""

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
    early_queries: int = 0


def declarations(given: Parameters, own: tuple[str, ...], own_pointers: tuple[str, ...] = ()) -> list[Declaration]:
    """The fields of `Params`, for parts/params.cuh.j2. A family's own pointers and whole numbers follow the call's."""
    fields = []
    for tensor in given.tensors:
        element = _ELEMENT_TYPES.get(tensor.element, "unsigned short")
        fields.append((f"{element}*" if tensor.written else f"const {element}*", tensor.name, tensor.meaning))
    fields += [("void*", name, "") for name in own_pointers]
    runs = [(code, [name for name, _ in run]) for code, run in groupby(given.numbers, lambda number: number.code)]
    for code, names in (*runs, ("i", list(own))):
        for first in range(0, len(names), _NAMES_IN_A_LINE):
            fields.append((_NUMBER_TYPES[code], ", ".join(names[first : first + _NAMES_IN_A_LINE]), ""))
    return fields


@cache
def _declarations(has_mask: bool, score_mod: str | None) -> list[Declaration]:
    given = parameters(_FEATURES, score_mod)
    if has_mask:
        return declarations(given, (*Work._fields, "plan_with_lists", "bias_has_map"), ("block_lists",))
    return declarations(given, Work._fields)


def unsupported(spec: Spec) -> Iterator[str]:
    if max(spec.dim, spec.v_dim) > MAX_DIM:
        yield f"head dims go up to {MAX_DIM}"
    if spec.dim * spec.qk_bytes % 16 or spec.v_dim % 8:
        yield "head dims must be multiples of 8 (of 16 for 8-bit Q and K)"


def is_additive(spec: Spec) -> bool:
    return spec.mask not in (None, "bool")


def mask_bytes(spec: Spec) -> int:
    """The size of an additive mask's element."""
    return 4 if spec.mask == "additive_fp32" else 2


def redundancies(problem: Problem, config: Config) -> Iterator[str]:
    if config["pack_heads"] and problem.heads == problem.kv_heads:
        yield "no heads share K and V, so there are none to pack"
    if config["split_keys"] and problem.kv_seq < 2 * MIN_SHARE_KEYS:
        yield "too few keys to split"


def constants(spec: Spec, config: Config, v_tile: int, shared_bytes: int) -> dict[str, Any]:
    """The variables of parts/common.cuh.j2."""
    additive = is_additive(spec)
    return {
        **spec._asdict(),
        **{name: config[name] for name in ("block_m", "block_n", "rescale", "pack_heads", "v_splits")},
        "split_keys": bool(config["split_keys"]),
        "v_tile": v_tile,
        "shared_bytes": shared_bytes,
        "ptx_type": "f16" if spec.dtype == "fp16" else "bf16",
        "qk_element": spec.qk_bytes,
        "v_element": 2,
        "uses_magic": spec.qk_dtype == "int8" and spec.dim <= 256 and not (spec.alibi or spec.softcap or additive),
        "additive": additive,
        "params": _declarations(bool(spec.mask), spec.score_mod),
        "score_mod": score_constants(spec.score_mod, "cuda"),
        "plan_warps": PLAN_WARPS,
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


def params(call: Call, work: Work, score_mod: str | None = None) -> Struct:
    given = parameters(_FEATURES, score_mod)
    return Struct(given.pointers, given.codes + "i" * len(work), given.values(call) + work)


def partial_bytes(variant: Variant, work: Work) -> int:
    """What the shares of split tiles take at the start of the workspace: see `partial_row`."""
    row_bytes: int = 4 * variant.constants["v_tile"] + 16
    return work.split_tiles * work.shares * work.tile_rows * row_bytes


def with_merge(variant: Variant, attention: Step, work: Work) -> Launch:
    """The launch of `attention`, whose last argument is the `Params`, and of the merge if any tile is split."""
    if not work.split_tiles:
        return Launch([attention])
    grid = (work.split_tiles, ceil_div(work.tile_rows, MERGE_WARPS), 1)
    merge = Step("merge", grid, 32 * MERGE_WARPS, 0, attention.arguments[-1:], early=variant.target.capability >= 90)
    return Launch([attention, merge], partial_bytes(variant, work))
