"""Internal: the portable family. It serves every feature, on every card from sm_80 on and in the interpreter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import API_VERSION, Config, Family, Knob, Value, Variant
from tunekit.kernels.launch import Launch, Pointer, Scalar
from tunekit.kernels.target import Target
from tunekit.kernels.triton.launch import TritonCall, triton_launch
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

_TYPES = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8", "e4m3": "float8e4nv"}
# A problem does not tell an fp32 mask from a 16-bit one, so its default must hold either.
_MASK_BYTES = {None: 0, "bool": 1, "additive": 4, "additive_fp32": 4}
_MAX_DIM = 512
_MAX_SPLITS = 128
_REGISTERS_PER_SM = 65536
# (block_m, block_n, stages). The default is the first that is sure to fit.
_DEFAULT_TILES = ((128, 64, 3), (128, 64, 2), (128, 32, 2), (64, 32, 2), (32, 32, 2), (16, 32, 2), (16, 16, 2))


class _Tiles(NamedTuple):
    """A config's tile: `m` rows of Q, `n` keys, `d` columns of Q and K, and `v` columns of V in each of `parts`."""

    m: int
    n: int
    d: int
    v: int
    parts: int

    @classmethod
    def of(cls, spec: Spec, config: Config) -> "_Tiles":
        d = _power_of_two(spec.dim, least=32 // spec.qk_bytes)  # a matmul step is 32 bytes deep
        v = _power_of_two(ceil_div(spec.v_dim, int(config["v_splits"])))
        return cls(int(config["block_m"]), int(config["block_n"]), d, v, ceil_div(spec.v_dim, v))

    def programs(self, call: Call | Problem, pack: int) -> int:
        return call.batch * (call.heads // pack) * ceil_div(call.seq * pack, self.m) * self.parts

    def kv_bytes(self, spec: Spec) -> int:
        return self.n * (self.d * spec.qk_bytes + self.v * 2)


class TritonFamily(Family):
    api_version = API_VERSION
    name = "triton"
    language = "triton"
    template = TEMPLATES / "triton" / "attention.py.j2"
    space = SEARCH_SPACES / "triton.yaml"
    features = frozenset({"causal", "window", "alibi", "softcap", "padded", "packed", "qk_dtype", "mask"})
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

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if 0 < target.capability < 80:
            yield f"triton needs sm_80 or later, not {target.arch}"
        if spec.dim % (16 // spec.qk_bytes) or spec.v_dim % 8:
            yield "dim and v_dim must be multiples of 8, and an 8-bit dim of 16"
        if max(spec.dim, spec.v_dim) > _MAX_DIM:
            yield f"dim and v_dim must be at most {_MAX_DIM}"

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        tiles, threads = _Tiles.of(spec, config), 32 * int(config["warps"])
        if tiles.parts != config["v_splits"]:
            yield "v_splits must cut v_dim into parts whose width is a power of two, at least 16"
        if not target.capability:
            return
        if config["loads"] == "descriptor" and target.capability < 90:
            yield "descriptor loads need TMA, which came with sm_90"
        if tiles.m * (tiles.n + tiles.v) > threads * min(256, _REGISTERS_PER_SM // threads):
            yield "the scores and the output do not fit in registers"
        # Triton decides the layout, so this is the least that it can need. The compiler rejects the rest.
        if max(1, int(config["stages"]) - 1) * tiles.kv_bytes(spec) > target.shared_per_block:
            yield "the stages of K and V do not fit in shared memory"

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        group = problem.heads // problem.kv_heads
        if group == 1 and config["pack_heads"]:
            yield "no query heads share a K/V head, so there is nothing to pack"
        if not target.capability:
            default = self.default(problem, target)
            if any(config[name] != value for name, value in default.items() if not name.startswith("block_")):
                yield "only the tile sizes matter in the interpreter"
            if min(int(config["block_m"]), int(config["block_n"])) < 64:
                yield "small tiles are slow in the interpreter"
            return
        tiles, pack = _Tiles.of(problem.spec, config), group if config["pack_heads"] else 1
        rows, count = problem.seq * pack, tiles.programs(problem, pack)
        if tiles.m > _power_of_two(rows, least=64):
            yield "a smaller block_m holds all the queries"
        if tiles.n > _power_of_two(problem.kv_seq, least=64):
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
        if not target.capability:
            return config
        # Narrow heads do better with several small blocks on an SM, and a wide output leaves few registers for scores.
        most_rows = min(_power_of_two(problem.seq * pack), 64 if max(spec.dim, spec.v_dim) <= 64 else 128)
        most_keys = 64 if spec.v_dim <= 128 else 32
        for rows, keys, stages in _DEFAULT_TILES:
            rows = min(rows, most_rows)
            config.update(block_m=rows, block_n=min(keys, most_keys), warps=8 if rows == 128 else 4, stages=stages)
            if _most_shared_bytes(spec, config, target) <= target.shared_per_block:
                break
        if problem.kv_seq >= 1024 and _Tiles.of(spec, config).programs(problem, pack) < target.sms:
            config["split_keys"] = 1
        return config

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        tiles = _Tiles.of(spec, config)
        mask_types = {"bool": "uint8", "additive_fp32": "float32"}
        return {
            "dim": spec.dim,
            "v_dim": spec.v_dim,
            "dtype": _TYPES[spec.dtype],
            "qk_dtype": "uint8" if _widens(spec, target) else _TYPES[spec.qk_dtype or spec.dtype],
            "mask_dtype": mask_types.get(spec.mask or "", _TYPES[spec.dtype]),
            "quantised": spec.qk_dtype is not None,
            "left_edge": spec.window,
            "right_edge": spec.window or spec.causal,
            "alibi": spec.alibi,
            "softcap": spec.softcap,
            "ragged": spec.ragged or "",
            "mask": (spec.mask or "").removesuffix("_fp32"),
            "block_m": tiles.m,
            "block_n": tiles.n,
            "block_d": tiles.d,
            "block_v": tiles.v,
            "v_parts": tiles.parts,
            "descriptors": config["loads"] == "descriptor",
            "separate_loops": config["separate_loops"],
            "split_keys": bool(config["split_keys"]),
            "merge_rows": max(1, 256 // tiles.v) if target.capability else 64,
            "warps": config["warps"],
            "stages": config["stages"],
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec, config = variant.spec, variant.config
        tiles, pack = _Tiles.of(spec, config), call.group if config["pack_heads"] else 1
        count = tiles.programs(call, pack)
        keys = min(call.kv_seq, call.window_left + call.window_right + tiles.m)
        wanted = int(config["split_keys"]) * _block_slots(variant, binary) // count
        splits = max(1, min(wanted, ceil_div(keys, tiles.n), _MAX_SPLITS))

        sizes = (call.batch, call.heads, call.group, pack, splits, call.seq, call.kv_seq, call.q_rows, call.kv_rows)
        results: list[Scalar | Pointer] = [
            *map(Pointer, ("out", "lse", "workspace", "q_lengths")),
            *_scalars("q", *call.out_strides),
            *_scalars("i", *sizes),
        ]
        inputs: list[Scalar | Pointer] = [
            *map(Pointer, ("q", "k", "v", "kv_lengths")),
            *_scalars("q", *call.q_strides, *call.k_strides, *call.v_strides),
            *_scalars("f", call.scale, call.softcap),
            *_scalars("i", int(call.bottom_right), call.window_left, call.window_right),
            Pointer("mask"),
            *_scalars("q", *call.mask_strides),
            *(Pointer("alibi_slopes"), Scalar("i", call.slope_stride)),
            *(Pointer("q_scale"), Scalar("i", call.q_scale_stride)),
            *(Pointer("k_scale"), Scalar("i", call.k_scale_stride)),
        ]
        attention: TritonCall = ("attention", [count * splits], [*results, *inputs])
        if splits == 1:
            return triton_launch(binary, [attention])
        rows = call.batch * call.heads * call.seq
        merge: TritonCall = ("merge", [ceil_div(rows, variant.constants["merge_rows"]) * tiles.parts], results)
        return triton_launch(binary, [attention, merge], workspace_bytes=rows * splits * (spec.v_dim + 4) * 4)


def _widens(spec: Spec, target: Target) -> bool:
    """Whether Q and K are loaded as bytes and multiplied as fp16, for want of e4m3 on the card."""
    return spec.qk_dtype == "e4m3" and target.capability < 89


def _most_shared_bytes(spec: Spec, config: Config, target: Target) -> int:
    """An upper bound on what Triton allocates: Q, the stages, and room to move a tile from one layout to another."""
    tiles, stages = _Tiles.of(spec, config), int(config["stages"])
    buffers = stages if 90 <= target.capability < 120 else max(1, stages - 1)  # an asynchronous matmul holds one more
    stage = tiles.kv_bytes(spec) + tiles.m * tiles.n * _MASK_BYTES[spec.mask]
    operands = (tiles.m + tiles.n) * tiles.d * 2 if _widens(spec, target) else tiles.m * tiles.d * spec.qk_bytes
    return operands + buffers * stage + tiles.m * tiles.n * 4 + 1024


def _block_slots(variant: Variant, binary: Binary) -> int:
    """How many blocks of the main kernel the card holds at once."""
    target, threads = variant.target, 32 * int(variant.config["warps"])
    by_registers = _REGISTERS_PER_SM // (threads * max(binary.registers, 128))
    return target.sms * max(1, min(target.blocks_that_fit(binary.shared_bytes), by_registers))


def _power_of_two(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _scalars(code: str, *values: float) -> list[Scalar]:
    return [Scalar(code, value) for value in values]


FAMILY = TritonFamily()
