"""The portable family. It serves every feature, on every card from sm_80 on and in the interpreter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tunekit.kernels.block_mask import suiting
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import API_VERSION, Config, Family, Knob, Value, Variant
from tunekit.kernels.launch import Launch, Workspace
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load, Tiling
from tunekit.kernels.triton import common
from tunekit.kernels.triton.common import power_of_two, widens
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

_OWN_FIELDS: common.OwnFields = {"splits": ("programs that share a row's keys", "")}
_MAX_SPLITS = 128
# (block_m, block_n, stages). The default is the first that is sure to fit.
_DEFAULT_TILES = ((128, 64, 3), (128, 64, 2), (128, 32, 2), (64, 32, 2), (32, 32, 2), (16, 32, 2), (16, 16, 2))


class _Tiles(NamedTuple):
    """A config's tile: `m` rows of Q, `n` keys, `d` columns of Q and K, and `v` columns of V in each of `parts`.

    A latent K is loaded as V, and then the rest of its columns.
    """

    m: int
    n: int
    d: int
    v: int
    parts: int

    @classmethod
    def of(cls, spec: Spec, config: Config) -> "_Tiles":
        d = power_of_two(spec.dim, least=32 // spec.qk_bytes)  # a matmul step is 32 bytes deep
        v = power_of_two(ceil_div(spec.v_dim, int(config["v_splits"])))
        if spec.latent:
            d = v + power_of_two(spec.dim - spec.v_dim)
        return cls(int(config["block_m"]), int(config["block_n"]), d, v, ceil_div(spec.v_dim, v))

    def programs(self, call: Call | Problem, pack: int) -> int:
        return call.batch * (call.heads // pack) * ceil_div(call.seq * pack, self.m) * self.parts

    def kv_bytes(self, spec: Spec) -> int:
        return self.n * (self.d * spec.k_bytes + (0 if spec.latent else self.v * spec.v_bytes))


class TritonFamily(Family):
    api_version = API_VERSION
    name = "triton"
    language = "triton"
    features = Family.features | {
        "sinks",
        "dropout",
        "paged",
        "kv_dtype",
        "score_mod",
        "block_mask",
        "mask_mod",
        "batch_invariant",
        "latent",
    }
    template = TEMPLATES / "triton" / "attention.py.j2"
    space = SEARCH_SPACES / "triton.yaml"
    knobs = (
        Knob("block_m", (16, 32, 64, 128, 256), "rows of Q in a tile"),
        Knob("block_n", (16, 32, 64, 128, 256), "keys in a tile"),
        Knob("warps", (1, 2, 4, 8, 16), "warps in a block"),
        Knob("stages", range(1, 7), "depth of the compiler's pipeline of K and V loads"),
        Knob("loads", ("pointer", "descriptor"), "load K and V through pointers, or through TMA descriptors"),
        Knob("separate_loops", (False, True), "one loop with no masking for the inner tiles, and one for the edges"),
        Knob("pack_heads", (False, True), "a group's query heads share a tile"),
        Knob("split_keys", range(17), "split the keys until each block slot has about this many tiles; 0 is off"),
        Knob("v_splits", range(1, 9), "parts of the output's columns, each a tile of its own"),
    )
    unsupported = staticmethod(common.unsupported)

    def pinned(self, spec: Spec) -> Config:
        knobs: dict[str, Value] = {"v_splits": 1} if spec.latent else {}  # the whole of V is loaded anyway
        if not spec.batch_invariant:
            return knobs
        # The order in which a row's weights are summed follows from the tile's layout, so all of its shape is fixed.
        # These shapes fit the smallest shared memory of any card.
        width = max(spec.dim, spec.v_dim)
        if spec.latent:
            knobs |= {"block_m": 16, "block_n": 32 if width <= 640 else 16}
        else:
            knobs |= {"block_m": 64, "block_n": 64 if width <= 128 else 32 if width <= 256 else 16}
            knobs["v_splits"] = ceil_div(spec.v_dim, 256)
        if spec.window:  # separate loops take the window's first blocks out of their order
            knobs["separate_loops"] = False
        return knobs | {"warps": 4, "split_keys": 0}

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        tiles = _Tiles.of(spec, config)
        if tiles.parts != config["v_splits"]:
            yield "v_splits must cut v_dim into parts whose width is a power of two, at least 16"
        if config["loads"] == "descriptor" and spec.paged:
            yield "a descriptor cannot follow the page table"
        if not target.capability:
            return
        if config["loads"] == "descriptor" and target.capability < 90:
            yield "descriptor loads need TMA, which came with sm_90"
        if not common.fits_in_registers(tiles.m * (tiles.n + tiles.v), int(config["warps"])):
            yield "the scores and the output do not fit in registers"
        # Triton decides the layout, so this is the least that it can need. The compiler rejects the rest.
        if max(1, int(config["stages"]) - 1) * tiles.kv_bytes(spec) > target.shared_per_block:
            yield "the stages of K and V do not fit in shared memory"

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        group = problem.heads // problem.kv_heads
        if group == 1 and config["pack_heads"]:
            yield "no query heads share a K/V head, so there is nothing to pack"
        if not target.capability:
            yield from common.interpreter_redundancies(config, self.default(problem, target))
            return
        if problem.batch_invariant:  # the rest is about the tile's shape, which is fixed
            return
        tiles, pack = _Tiles.of(problem.spec, config), group if config["pack_heads"] else 1
        rows, count = problem.seq * pack, tiles.programs(problem, pack)
        if tiles.m > power_of_two(rows, least=64):
            yield "a smaller block_m holds all the queries"
        if tiles.n > power_of_two(problem.kv_seq, least=64):
            yield "a smaller block_n holds all the keys"
        if max(tiles.d, tiles.v) <= 128 and (tiles.n < 32 or (tiles.m < 64 <= rows and count > 4 * target.sms)):
            yield "such small tiles pay only for wide heads or few queries"
        if tiles.parts > 1 and tiles.v < (64 if count < target.sms else 128):
            yield "each of the v_splits computes the scores again, which such narrow parts cannot repay"
        if config["split_keys"] and (count > 4 * target.sms or problem.kv_seq <= tiles.n):
            yield "the card is full without split_keys, or there is one tile of keys"
        if int(config["warps"]) > max(4, tiles.m // 8):
            yield "the tile has too few rows for this many warps"

    def default(self, problem: Problem, target: Target) -> Config:
        spec, pack = problem.spec, problem.heads // problem.kv_heads if problem.seq < 128 else 1
        config: dict[str, Value] = {
            "block_m": 128,
            "block_n": 128,
            "warps": 4,
            "stages": 2,
            "loads": "pointer",
            "separate_loops": True,
            "pack_heads": pack > 1,
            "split_keys": 0,
            "v_splits": ceil_div(spec.v_dim, 256),
        }
        pinned = self.pinned(spec)
        config.update(pinned)
        if not target.capability:
            return config
        # Narrow heads do better with several small blocks on an SM, and a wide output leaves few registers for scores.
        most_rows = min(power_of_two(problem.seq * pack), 64 if max(spec.dim, spec.v_dim) <= 64 else 128)
        if spec.latent:  # the output is not split, so its columns take the registers of other rows
            most_rows = min(most_rows, 64)
        most_keys = 64 if spec.v_dim <= 128 else 32
        if spec.block_mask:
            most_rows = suiting(most_rows, spec.block_mask[0] * (pack & -pack), least=32)
            most_keys = suiting(most_keys, spec.block_mask[1], least=16)
        for rows, keys, stages in _DEFAULT_TILES:
            rows = min(rows, most_rows)
            warps = 8 if rows >= (64 if spec.latent else 128) else 4
            config.update(block_m=rows, block_n=min(keys, most_keys), warps=warps, stages=stages)
            config.update(pinned)
            if _most_shared_bytes(spec, config, target) <= target.shared_per_block:
                break
        if problem.kv_seq >= 1024 and _Tiles.of(spec, config).programs(problem, pack) < target.sms:
            config["split_keys"] = 1
        return {**config, **pinned}

    def tiling(self, load: Load, config: Config) -> Tiling:
        """Heads are padded to a power of two, and each part of V computes the scores again."""
        tiles = _Tiles.of(load.problem.spec, config)
        return super().tiling(load, config)._replace(columns=tiles.parts * (tiles.d + tiles.v))

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        tiles = _Tiles.of(spec, config)
        return {
            **common.problem_constants(spec, target, _OWN_FIELDS),
            "block_m": tiles.m,
            "block_n": tiles.n,
            "block_d": tiles.d - tiles.v if spec.latent else tiles.d,
            "latent": spec.latent,
            "block_v": tiles.v,
            "v_parts": tiles.parts,
            "descriptors": config["loads"] == "descriptor",
            "separate_loops": config["separate_loops"],
            "pack_heads": config["pack_heads"],
            "split_keys": bool(config["split_keys"]),
            "merge_rows": max(1, 256 // tiles.v) if target.capability else 64,
            "warps": config["warps"],
            "stages": common.stages(spec, config),
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec, config = variant.spec, variant.config
        tiles, pack = _Tiles.of(spec, config), call.group if config["pack_heads"] else 1
        count = tiles.programs(call, pack)
        keys = min(call.kv_seq, call.window_left + call.window_right + tiles.m)
        busy = count
        if spec.ragged == "packed":  # tiles beyond a sequence's end return at once
            busy = tiles.programs(call._replace(seq=ceil_div(call.q_rows, call.batch)), pack)
        slots = common.block_slots(variant.target, int(config["warps"]), binary)
        splits = max(1, min(int(config["split_keys"]) * slots // busy, ceil_div(keys, tiles.n), _MAX_SPLITS))

        programs, workspace = {"attention": count * splits}, Workspace()
        if splits > 1:
            rows = (1 if spec.ragged == "packed" else call.batch) * call.heads * call.q_rows
            programs["merge"] = ceil_div(rows, variant.constants["merge_rows"]) * tiles.parts
            workspace.reserve(rows * splits * (spec.v_dim + 4) * 4)
        return common.launch(spec, binary, call, programs, _OWN_FIELDS, {"splits": splits}, workspace)


def _most_shared_bytes(spec: Spec, config: Config, target: Target) -> int:
    """An upper bound on what Triton allocates: Q, the stages, and room to move a tile from one layout to another."""
    tiles, stages = _Tiles.of(spec, config), int(config["stages"])
    buffers = stages if 90 <= target.capability < 120 else max(1, stages - 1)  # an asynchronous matmul holds one more
    stage = tiles.kv_bytes(spec) + tiles.m * tiles.n * common.staged_bytes(spec)
    operands = (tiles.m + tiles.n) * tiles.d * 2 if widens(spec.qk_dtype, target) else tiles.m * tiles.d * spec.qk_bytes
    if spec.kv_dtype:
        operands += 2 * tiles.kv_bytes(spec)  # widened
    return operands + buffers * stage + tiles.m * tiles.n * 4 + 1024


FAMILY = TritonFamily()
