"""The Hopper backward family for wide heads: its knobs, rules and launch."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.backward import parts
from tunekit.kernels.cuda.backward.work import Extents, Offsets, Sums, extents_of, statistics_bytes, workspace
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.cuda.sm90.wide_backward import estimate
from tunekit.kernels.cuda.sm90.wide_backward.panels import BLOCK, CELL_BYTES, STAGES, Panels, panels_of, piece, products
from tunekit.kernels.family import API_VERSION, Config, Family, Knob, Variant
from tunekit.kernels.launch import Launch, Step, TensorMap
from tunekit.kernels.target import Target
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

MAX_DIM = 512
_NARROW_DIM, _NARROW_DIMS = 256, 320  # the most columns of one head, and of dK and dV, that suit the registers
_MOST_PANELS_FOR_EACH_IN_USE = 48  # beyond this, Triton's kernel should be faster
_THREADS = 384
_STAGE_BYTES, _STAGING_BYTES = 6 * 64 * ROW, 8 * 16 * ROW
_POSTED_STATISTICS, _RECORD_BYTES = 6, 1024
_OWN_FIELDS = (*Extents._fields, *Panels._fields, *Offsets._fields, "bias_has_map")


class CudaSm90WideBackward(Family):
    api_version = API_VERSION
    name = "cuda_sm90_wide_backward"
    language = "cuda"
    operation = "backward"
    features = parts.FEATURES
    template = TEMPLATES / "cuda/sm90/wide_backward/kernel.cu.j2"
    space = SEARCH_SPACES / "cuda_sm90_wide_backward.yaml"
    knobs = (
        Knob("span", range(2, 33), "the most tiles of 128 keys, and blocks of 128 queries, that one job sums over"),
        Knob("buffer_mb", range(1, 257), "megabytes of P and dS that make a round, unless one panel has more"),
        Knob("buffers", range(2, 9), "rounds whose P and dS are held at once"),
    )
    tiling = staticmethod(estimate.tiling)

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if target.arch != "sm_90":
            yield f"{self.name} needs a Hopper GPU (sm_90)"
        if max(spec.dim, spec.v_dim) > MAX_DIM:
            yield f"head dims go up to {MAX_DIM}"
        if max(spec.dim, spec.v_dim) <= _NARROW_DIM and spec.dim + spec.v_dim <= _NARROW_DIMS:
            yield "for heads this narrow, storing P and dS takes longer than the matmuls"
        if parts.needs_exact_factors(spec):
            yield "it rounds the factors of dS, which this score_mod needs in fp32"
        yield from parts.unsupported(spec)

    def suits(self, problem: Problem) -> bool:
        """Its planner visits every panel up to the longest lengths, and an empty one is not free."""
        has_narrower_rival = max(problem.dim, problem.v_dim) <= _NARROW_DIM
        if has_narrower_rival:
            return _most_panels_for_each_in_use(problem) == 1 and problem.mask != "blocks"
        return _most_panels_for_each_in_use(problem) <= _MOST_PANELS_FOR_EACH_IN_USE

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        return iter(())

    def default(self, problem: Problem, target: Target) -> Config:
        return {"span": 32, "buffer_mb": 32, "buffers": 4}

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        records = _POSTED_STATISTICS * statistics_bytes(spec, BLOCK) + _RECORD_BYTES
        return parts.constants(self, spec, _OWN_FIELDS) | {
            "stages": STAGES,
            "piece": piece(spec),
            "shared_bytes": STAGES * _STAGE_BYTES + _STAGING_BYTES + records,
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec = variant.spec
        panels = panels_of(spec, call, variant.config, variant.target)
        extents = extents_of(spec, call, BLOCK, BLOCK)
        sums = Sums(piece(spec), of_dq=panels.key_splits > 1, of_kv=int(panels.kv_shares > 1))
        counter_bytes = 8 * (1 + panels.rounds)  # the ticket, and each round's progress
        space = workspace(spec, call, BLOCK, BLOCK, extents, sums, counter_bytes, panels.cells * CELL_BYTES)
        struct = parts.struct(variant, call, space, (*extents, *panels, *space, False))

        of_a_tile, of_a_line = products(spec)
        jobs = panels.span_tiles * (ceil_div(panels.lines, 2) + of_a_tile) + panels.lines * of_a_line
        grid = (min(variant.target.sms, panels.rounds * panels.section * jobs), 1, 1)
        main = Step("attention", grid, _THREADS, binary.shared_bytes, [*_tensor_maps(spec, call), struct], early=True)
        steps = [*parts.first_steps(variant, call, extents, struct), main, *parts.last_steps(spec, call, struct)]
        return Launch(steps, space.bytes)


def _most_panels_for_each_in_use(problem: Problem) -> int:
    """As far as the host can tell: a window leaves a band, and all sequences of a ragged batch but one may be short."""
    sequences = problem.batch if problem.ragged else 1
    if problem.window_left is None:
        return sequences
    return sequences * ceil_div(problem.kv_seq, problem.window_left + 2 * BLOCK)


def _tensor_maps(spec: Spec, call: Call) -> list[TensorMap]:
    """The maps of Q, K, V and dO for the scores, then those of Q, K and dO for the products."""
    q, k, v, d_out = parts.matrices(spec, call)
    boxes = ((q, BLOCK), (k, BLOCK), (v, BLOCK), (d_out, BLOCK), (q, 64), (k, 64), (d_out, 64))
    return [rows_map(each.name, 2, each.shape, each.strides, (rows, ROW), bool(spec.ragged)) for each, rows in boxes]


FAMILY = CudaSm90WideBackward()
