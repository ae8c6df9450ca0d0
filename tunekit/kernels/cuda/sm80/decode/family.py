"""The family that decodes with mma.sync: its knobs, rules and launch."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.common.params import declarations, params
from tunekit.kernels.cuda.forward import parts
from tunekit.kernels.cuda.forward.work import MIN_SHARE_KEYS, Work
from tunekit.kernels.cuda.sm80.decode.work import BLOCK_M, DecodeWork, bundle_packs, division_of, whole_tiles
from tunekit.kernels.family import API_VERSION, SWITCH, Config, Family, Knob, Variant
from tunekit.kernels.launch import Launch, Step
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load, Tiling
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

_MAX_DIM = 256
_ROW, _FLAG_BYTES = 128, 8
_OTHER_REGISTERS = 48  # addresses, fragments in flight and the softmax's state
_MOST_ROWS = 5 * BLOCK_M  # that share a head of K and V, in a problem worth a search
_FIXED: Config = {"block_m": BLOCK_M, "rescale": "lazy", "pack_heads": True, "v_splits": 1, "split_keys": 0}


class CudaSm80Decode(Family):
    api_version = API_VERSION
    name = "cuda_sm80_decode"
    language = "cuda"
    template = TEMPLATES / "cuda/sm80/decode/kernel.cu.j2"
    space = SEARCH_SPACES / "cuda_sm80_decode.yaml"
    features = frozenset({"causal", "window", "alibi", "softcap", "padded", "packed", "sinks", "paged", "kv_dtype"})
    knobs = (
        Knob("warps", range(1, 17), "of a thread block, each with a ring of its own"),
        Knob("block_n", (16, 32), "keys of a block"),
        Knob("stages", range(1, 9), "blocks of K and V in a warp's ring"),
        Knob("l2_hints", SWITCH, "the cache is evicted from L2 first"),
    )

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if target.capability < 80:
            yield "cuda_sm80_decode needs an Ampere or later GPU"
        if spec.ragged == "packed" and not spec.paged:
            yield "cuda_sm80_decode takes packed queries only with pages"
        if spec.kv_dtype and target.capability < 89:
            yield "widening e4m3 needs an Ada or later GPU"
        if max(spec.dim, spec.v_dim) > _MAX_DIM or spec.dim % 16 or spec.v_dim % 16:
            yield f"cuda_sm80_decode takes head dims that are multiples of 16, up to {_MAX_DIM}"

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        if _shared_bytes(spec, config) > target.shared_per_block:
            yield "the rings do not fit in shared memory"
        registers = 512 // ceil_div(int(config["warps"]), 4)
        if spec.dim // 4 + spec.v_dim // 2 + int(config["block_n"]) // 2 + _OTHER_REGISTERS > registers:
            yield "Q and the output do not fit in a thread's registers"

    def suits(self, problem: Problem) -> bool:
        """Without pages, keys too few to split are quicker in the other families."""
        return problem.rows_per_kv_head <= _MOST_ROWS and (problem.paged or problem.kv_seq > MIN_SHARE_KEYS)

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        if not self.suits(problem):
            yield "it is meant for a few rows over many keys"

    def default(self, problem: Problem, target: Target) -> Config:
        spec = problem.spec
        block_n = 32 if (spec.dim + spec.v_dim) * spec.k_bytes <= 2 * _ROW else 16
        rings = ((8, 2), (8, 1), (4, 2), (4, 1))
        configs = (
            self.checked({"warps": warps, "block_n": block_n, "stages": stages, "l2_hints": True})
            for warps, stages in rings
        )
        return next(config for config in configs if not self.why_not(spec, config, target))

    def tiling(self, load: Load, config: Config) -> Tiling:
        """A step is one block for each warp, and every SM takes an equal part of all the steps."""
        p, sms = load.problem, load.target.sms
        work, warps, block_n = whole_tiles(load.call), int(config["warps"]), int(config["block_n"])
        row_tiles, blocks, _ = load.cut(BLOCK_M >> work.pack_shift, block_n)
        packs = bundle_packs(p.spec, load.call, work, warps, sms)
        bundles = row_tiles * work.packs / packs
        all_steps = bundles * ceil_div(int(blocks), warps // packs)
        pieces = min(sms, all_steps) if bundles <= sms else bundles + sms
        steps = all_steps / pieces
        return Tiling(pieces, steps, steps, BLOCK_M, warps * block_n, p.dim + p.v_dim)

    def kind_of_tile(self, config: Config) -> tuple[object, ...]:
        return config["warps"], config["block_n"]

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        return {
            **parts.constants(self, spec, {**_FIXED, **config}, spec.v_dim, _shared_bytes(spec, config)),
            **{name: config[name] for name in ("warps", "stages", "l2_hints")},
            "params": declarations(self, spec, Work._fields + DecodeWork._fields),
        }

    def compiler_target(self, arch: str) -> str:
        return arch

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        blocks, work = variant.target.sms, whole_tiles(call)
        division = division_of(variant.spec, call, variant.config, work, variant.target)
        attention = Step(
            "attention",
            grid=(blocks, 1, 1),
            threads=32 * int(variant.config["warps"]),
            shared_bytes=variant.constants["shared_bytes"],
            arguments=(params(variant, call, work + division),),
            early=variant.target.capability >= 90,
        )
        return Launch([attention], blocks * (division.bundle_packs * parts.partial_bytes(variant, work) + _FLAG_BYTES))


def _shared_bytes(spec: Spec, config: Config) -> int:
    """Each warp has room for its ring, and for its result in the same place."""
    chunks = ceil_div(spec.dim * spec.k_bytes, _ROW) + ceil_div(spec.v_dim * spec.v_bytes, _ROW)
    ring_rows = int(config["stages"]) * chunks * int(config["block_n"])
    result_rows = ceil_div(BLOCK_M * (4 * spec.v_dim + 16), _ROW)
    return int(config["warps"]) * max(ring_rows, result_rows) * _ROW


FAMILY = CudaSm80Decode()
