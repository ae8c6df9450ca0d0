"""The portable family of the backward pass, for every card from sm_80 on and for the interpreter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tunekit.flag_rules import ADDITIVE
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import API_VERSION, Config, Family, Knob, Variant
from tunekit.kernels.functions.learned import learned_loads
from tunekit.kernels.launch import Launch, Pointer, Workspace
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load, Tiling
from tunekit.kernels.triton import aligned_bias, common, learned, mask_gradient
from tunekit.kernels.triton.common import power_of_two
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

_OWN_FIELDS: common.OwnFields = {
    "deltas": ("D, laid out as the LSE", "float32"),
    "corrections": ("likewise: the factor that makes a row's weights sum to 1", "float32"),
    "dq_sums": ("where dQ is summed atomically", "float32"),
    "dk_parts": ("dK of each part, where there are several", "float32"),
    "dv_parts": ("", "float32"),
    "fold": ("query heads that a tile of keys takes in turn", ""),
    "splits": ("programs that share a head's queries", ""),
    "parts": ("programs that share a tile of keys: `splits` for each `fold` heads", ""),
    "longest_first": ("the order of the tiles", ""),
}
_TILE_SIZES = (16, 32, 64, 128, 256)
_BY_THE_CALL = 0
_MAX_PARTS = 64
# (rows that a program keeps, rows that it takes at a time, stages). The default is the first that is sure to fit.
_DEFAULT_TILES = ((64, 64, 2), (64, 32, 3), (64, 32, 2), (32, 32, 2), (32, 16, 2), (16, 16, 2), (16, 16, 1))


class _Tile(NamedTuple):
    """Of a default config, whose two kernels have the same."""

    kept: int
    streamed: int
    stages: int
    warps: int
    separate_loops: bool = True
    slice_columns: bool = False


class TritonBackwardFamily(Family):
    api_version = API_VERSION
    name = "triton_backward"
    language = "triton"
    operation = "backward"
    planner_version = 2
    features = frozenset(
        {"causal", "window", "alibi", "softcap", "padded", "packed", "mask", "dropout", "deterministic", "score_mod"}
        | {"block_mask", "mask_mod", "mask_gradient"}
    )
    template = TEMPLATES / "triton" / "backward.py.j2"
    space = SEARCH_SPACES / "triton_backward.yaml"
    knobs = (
        Knob("block_m", _TILE_SIZES, "queries that the dK and dV kernel takes at a time"),
        Knob("block_n", _TILE_SIZES, "keys in a tile of the dK and dV kernel"),
        Knob("warps", (1, 2, 4, 8, 16), "warps in a block of the dK and dV kernel"),
        Knob("dq", ("separate", "atomic"), "dQ has a kernel of its own, or the dK and dV kernel adds it up in fp32"),
        Knob("dq_block_m", _TILE_SIZES, "queries in a tile of the dQ kernel"),
        Knob("dq_block_n", _TILE_SIZES, "keys that the dQ kernel takes at a time"),
        Knob("dq_warps", (1, 2, 4, 8, 16), "warps in a block of the dQ kernel"),
        Knob("stages", range(1, 7), "depth of the compiler's pipeline of loads"),
        Knob("separate_loops", (False, True), "one loop with no masking for the inner blocks, and one for the edges"),
        Knob("slice_columns", (False, True), "warps share a tile's columns, and not its scores", absent=False),
        Knob("fold_heads", range(65), "query heads of a group that one tile of keys takes in turn; 0 follows the call"),
        Knob("split_queries", range(17), "split heads, then queries, until a block slot has this many tiles; 0 is off"),
        Knob("order", ("by_head", "longest_first"), "a head's tiles run together, or every head's longest tile first"),
    )
    unsupported = staticmethod(common.unsupported)

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        if config["dq"] == "atomic" and spec.deterministic:
            yield "atomic adds come in any order, so they do not repeat bit for bit"
        if config["dq"] == "atomic" and spec.can_swamp:
            yield "a bias may swamp the LSE, and only the separate dQ kernel sums a row's weights anew"
        if not target.capability:
            return
        d, v = _widths(spec)
        queries, keys = int(config["block_m"]), int(config["block_n"])
        if not common.fits_in_registers(keys * (d + v + queries), int(config["warps"])):
            yield "dK, dV and the scores do not fit in registers"
        streamed = queries
        if config["dq"] == "separate":
            rows, dq_keys = int(config["dq_block_m"]), int(config["dq_block_n"])
            streamed = max(queries, dq_keys)
            if not common.fits_in_registers(rows * (d + 2 * dq_keys), int(config["dq_warps"])):
                yield "dQ and the scores do not fit in registers"
        # Triton decides the layout, so this is the least that it can need. The compiler rejects the rest.
        if max(1, int(config["stages"]) - 1) * streamed * (d + v) * 2 > target.shared_per_block:
            yield "the stages do not fit in shared memory"

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        default = self.default(problem, target)
        if not target.capability:
            yield from common.interpreter_redundancies(config, default)
            return
        if config["dq"] == "atomic" and any(config[name] != default[name] for name in default if name[:3] == "dq_"):
            yield "with atomic adds there is no dQ kernel to tune"
        if config["slice_columns"] and not _slices_columns(problem.spec, config):
            yield "slice_columns needs the separate dQ kernel, and 16 columns for each warp"
        elif config["slice_columns"] and int(config["block_n"]) >= 16 * int(config["warps"]):
            yield "the tile has enough keys for its warps without slice_columns"
        group = problem.heads // problem.kv_heads
        if int(config["fold_heads"]) >= group and not (config["split_queries"] and group > 1):
            yield "fold_heads=0 takes the whole group too"
        tiles = problem.batch * problem.kv_heads * ceil_div(problem.kv_seq, int(config["block_n"]))
        if config["split_queries"] and (
            tiles > 4 * target.sms or (group == 1 and problem.seq <= int(config["block_m"]))
        ):
            yield "the card is full without split_queries, or there is nothing to split"
        if config["order"] == "longest_first" and not problem.causal:
            yield "only causal tiles differ in length"
        for prefix, kept in (("", "block_n"), ("dq_", "dq_block_m")):
            if int(config[f"{prefix}block_m"]) > power_of_two(problem.seq, least=64):
                yield f"a smaller {prefix}block_m holds all the queries"
            if int(config[f"{prefix}block_n"]) > power_of_two(problem.kv_seq, least=64):
                yield f"a smaller {prefix}block_n holds all the keys"
            if int(config[f"{prefix}warps"]) > max(4, int(config[kept]) // 16) and max(_widths(problem.spec)) <= 128:
                yield "the tile has too few rows for this many warps"

    def default(self, problem: Problem, target: Target) -> Config:
        kept, streamed, stages = _default_tile(problem, target) if target.capability else (128, 128, 2)
        tile = _Tile(kept, streamed, stages, warps=8 if sum(_widths(problem.spec)) > 256 else 4)
        if target.capability and not _has_asynchronous_matmul(target):
            tile = _for_mma_sync(problem, tile)
        few_tiles = problem.batch * problem.kv_heads * ceil_div(problem.kv_seq, tile.kept) <= 2 * target.sms
        return {
            "block_m": tile.streamed,
            "block_n": tile.kept,
            "warps": tile.warps,
            "dq": "separate",
            "dq_block_m": tile.kept,
            "dq_block_n": tile.streamed,
            "dq_warps": tile.warps,
            "stages": tile.stages,
            "separate_loops": tile.separate_loops,
            "slice_columns": tile.slice_columns,
            "fold_heads": _BY_THE_CALL,
            "split_queries": int(few_tiles and problem.rows_per_kv_head >= 512),
            "order": "by_head",
        }

    def at_other_sizes(self, config: Config) -> Config:
        return {**config, "fold_heads": _BY_THE_CALL, "split_queries": 1}

    def tiling(self, load: Load, config: Config) -> Tiling:
        """Heads are padded to a power of two."""
        d, v = _widths(load.problem.spec)
        return super().tiling(load, config)._replace(columns=3 * d + 2 * v)

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        d, v = _widths(spec)
        compiled = ("block_m", "block_n", "warps", "dq_block_m", "dq_block_n", "dq_warps", "separate_loops")
        return {
            "stages": common.stages(spec, config),
            **common.problem_constants(spec, target, _own_fields(spec)),
            **(mask_gradient.constants(spec) if spec.mask_gradient else {}),
            **(learned.constants(spec) if learned_loads(spec.score_mod) else {}),
            **({"copy_elements": aligned_bias.COPY_ELEMENTS} if spec.additive else {}),
            "mask_gradient": bool(spec.mask_gradient),
            **{name: config[name] for name in compiled},
            "slice_columns": _slices_columns(spec, config),
            "block_d": d,
            "block_v": v,
            "atomic_dq": config["dq"] == "atomic",
            "finish_rows": max(1, 2048 // max(d, v)) if target.capability else 256,
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec, config = variant.spec, variant.config
        atomic, packed = config["dq"] == "atomic", spec.ragged == "packed"
        key_tiles = call.batch * call.kv_heads * ceil_div(call.kv_seq, int(config["block_n"]))
        slots = common.block_slots(variant.target, int(config["warps"]), binary)
        fold, splits = _shares_of_a_tile(call, config, int(config["split_queries"]) * slots // key_tiles)
        parts = ceil_div(call.group, fold) * splits

        entries = 1 if packed else call.batch
        q_rows, kv_rows = entries * call.heads * call.q_rows, entries * call.kv_heads * call.kv_rows
        workspace = Workspace()
        values: dict[str, int | Pointer] = {
            "deltas": workspace.reserve(4 * q_rows),
            "corrections": workspace.reserve(4 * q_rows if spec.can_swamp else 0),
            "dq_sums": workspace.reserve(4 * q_rows * spec.dim if atomic else 0),
            "dk_parts": workspace.reserve(4 * kv_rows * parts * spec.dim if parts > 1 else 0),
            "dv_parts": workspace.reserve(4 * kv_rows * parts * spec.v_dim if parts > 1 else 0),
            "fold": fold,
            "splits": splits,
            "parts": parts,
            "longest_first": int(config["order"] == "longest_first"),
        }
        programs = {
            "query_gradients": call.batch * call.heads * ceil_div(call.seq, int(config["dq_block_m"])),
            "key_gradients": key_tiles * parts,
        }
        if unfinished := max(q_rows if atomic else 0, kv_rows if parts > 1 else 0):
            programs["finish"] = ceil_div(unfinished, variant.constants["finish_rows"])
        if spec.mask_gradient:
            more_programs, more_values = mask_gradient.divided(variant, call, workspace)
            programs, values = programs | more_programs, values | more_values
        if learned_loads(spec.score_mod):
            return learned.launch(spec, binary, call, programs, _own_fields(spec), values, workspace)
        if spec.additive:
            return aligned_bias.launch(spec, binary, call, programs, _own_fields(spec), values, workspace)
        return common.launch(spec, binary, call, programs, _own_fields(spec), values, workspace)


def _shares_of_a_tile(call: Call, config: Config, wanted: int) -> tuple[int, int]:
    """`fold` and `splits`, for about so many programs to a tile of keys. Heads are divided before queries."""
    wanted = max(1, min(wanted, _MAX_PARTS))
    fold = min(int(config["fold_heads"]) or ceil_div(call.group, wanted), call.group)
    splits = min(wanted // ceil_div(call.group, fold), ceil_div(call.seq, int(config["block_m"])))
    return fold, max(1, splits)


def _own_fields(spec: Spec) -> common.OwnFields:
    if learned_loads(spec.score_mod):
        return {**_OWN_FIELDS, **learned.FIELDS}
    return {
        **_OWN_FIELDS,
        **(aligned_bias.FIELDS if spec.additive else {}),
        **(mask_gradient.FIELDS if spec.mask_gradient else {}),
    }


def _widths(spec: Spec) -> tuple[int, int]:
    """The columns of a tile of Q or K, and of V."""
    return power_of_two(spec.dim), power_of_two(spec.v_dim)


def _slices_columns(spec: Spec, config: Config) -> bool:
    """Where the knob cannot apply, it does nothing: a search space that leaves it out may get it from the default."""
    warps = max(int(config["warps"]), int(config["dq_warps"]))
    return bool(config["slice_columns"]) and config["dq"] == "separate" and min(_widths(spec)) >= 16 * warps


def _for_mma_sync(problem: Problem, tile: _Tile) -> _Tile:
    """Each warp loads its own operands from shared memory, so few warps with much work each do best."""
    d, v = _widths(problem.spec)
    if d == v == 512 and not (problem.score_mod or problem.mask_mod or problem.mask == "additive_fp32"):
        has_room = tile.kept >= 32
        sliced = _Tile(32, 16, 3, warps=8) if has_room else _Tile(16, 16, 2, warps=4)
        return sliced._replace(separate_loops=False, slice_columns=True)
    if d + v > 256 and (tile.kept == 64 or (d + v <= 512 and tile.kept == tile.streamed == 32)):
        return _Tile(32, tile.streamed, 2, warps=4, separate_loops=not problem.mask)
    if 128 < d + v <= 256 and problem.spec.additive:
        return _Tile(32, 32, 2, warps=2, separate_loops=False)
    if d + v <= 128 and problem.mask in ("bool", *ADDITIVE) and problem.kv_seq <= 256:  # few blocks are inner ones
        return tile._replace(streamed=16, stages=3, separate_loops=False)
    return tile


def _has_asynchronous_matmul(target: Target) -> bool:
    return 90 <= target.capability < 120


def _default_tile(problem: Problem, target: Target) -> tuple[int, int, int]:
    """The first that leaves registers for the scores beside dK and dV, and is sure to fit in shared memory."""
    columns = sum(_widths(problem.spec))
    is_asynchronous = _has_asynchronous_matmul(target)
    # With mma.sync a matmul's operands lie in registers too, and so does a bias.
    most_columns_for_64 = 128 if is_asynchronous or not problem.spec.additive else 0
    for kept, streamed, stages in _DEFAULT_TILES:
        buffers = stages if is_asynchronous else max(1, stages - 1)  # an asynchronous matmul holds one
        stage = streamed * (2 * columns + kept * common.staged_bytes(problem.spec))
        shared = 2 * kept * columns + buffers * stage + 4 * kept * streamed + 4096
        spills = kept * columns > common.REGISTERS_PER_SM // 2 or (streamed > 32 and columns > most_columns_for_64)
        if not spills and shared <= target.shared_per_block:
            break
    return kept, streamed, stages


FAMILY = TritonBackwardFamily()
