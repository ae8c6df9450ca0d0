"""The Hopper family for paged caches: its knobs, rules and launch. Its consumers are the contiguous family's."""

from collections.abc import Iterator
from typing import Any

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, Strides, ceil_div
from tunekit.kernels.cuda.common.params import declarations, params
from tunekit.kernels.cuda.forward import parts
from tunekit.kernels.cuda.forward.parts import MERGE_WARPS
from tunekit.kernels.cuda.forward.work import Work
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.cuda.sm90.forward.family import FAMILY as CONTIGUOUS
from tunekit.kernels.cuda.sm90.forward.layout import live_registers, v_tile
from tunekit.kernels.cuda.sm90.forward.tensor_maps import Packing, packs_map
from tunekit.kernels.cuda.sm90.paged import advice, estimate, prefix
from tunekit.kernels.cuda.sm90.paged.layout import as_contiguous, narrow_stages, registers, row_bytes, shared_bytes
from tunekit.kernels.cuda.sm90.paged.work import PagedWork, division_of, may_split, whole_tiles, workspace_of
from tunekit.kernels.family import API_VERSION, Config, Family, Knob, Variant
from tunekit.kernels.launch import Launch, Step, TensorMap
from tunekit.kernels.target import Target
from tunekit.paths import SEARCH_SPACES, TEMPLATES
from tunekit.problem import Problem, Spec

_MERGE_BLOCKS = 4  # for each thread block of `attention`
_FEW_TILES = 8  # each has so many shares that its rows need a warp each
_CONTIGUOUS_KNOBS = (
    *("block_m", "block_n", "blocks_per_sm", "stages", "q_stages", "overlap", "ping_pong"),
    *("q_in_registers", "sum_in_matmul", "tma_store", "l2_hints", "early_launch"),
)


class CudaSm90Paged(Family):
    api_version = API_VERSION
    name = "cuda_sm90_paged"
    language = "cuda"
    template = TEMPLATES / "cuda/sm90/paged/kernel.cu.j2"
    space = SEARCH_SPACES / "cuda_sm90_paged.yaml"
    features = frozenset(
        {"causal", "window", "alibi", "softcap", "packed", "sinks", "paged", "kv_dtype", "batch_invariant"}
    ) | {"shared_prefix"}
    required_features = frozenset({"paged"})
    knobs = (
        *(knob for knob in CONTIGUOUS.knobs if knob.name in _CONTIGUOUS_KNOBS),
        *parts.SHARED_KNOBS,
        Knob(
            "page_loads",
            ("auto", "tma", "cp_async"),
            "pages come as boxes of the copy engine, or row by row; auto takes boxes unless they would be small",
            absent="auto",
        ),
    )
    pinned = staticmethod(CONTIGUOUS.pinned)
    tiling = staticmethod(estimate.tiling)
    kind_of_tile = staticmethod(CONTIGUOUS.kind_of_tile)

    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        if target.arch != "sm_90":
            yield "cuda_sm90_paged needs a Hopper GPU (sm_90)"
        yield from parts.unsupported(spec)
        if spec.kv_dtype and (spec.dim % 16 or spec.v_dim % 16):
            yield "the head dims of an 8-bit cache must be multiples of 16"

    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        yield from CONTIGUOUS.violations(spec, as_contiguous(config), target)
        if not (given := registers(spec, config)):
            yield "this many blocks of this many rows leave no registers to widen the cache"
        elif live_registers(spec, config) > given.consumer:
            yield "the accumulators do not fit beside the registers that load the pages"
        widest = max(v_tile(spec, config), int(config["block_n"]))
        if spec.kv_dtype and config["blocks_per_sm"] != 1 and widest > 96:
            yield "two blocks that widen the cache start with too few registers for a matmul of over 96 columns"
        if target.blocks_that_fit(shared_bytes(spec, config, target)) < int(config["blocks_per_sm"]):
            yield "the buffers do not fit in shared memory"

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        yield from parts.redundancies(problem, config)
        yield from advice.redundancies(problem, config, target)

    def default(self, problem: Problem, target: Target) -> Config:
        choices = (config | {**self.pinned(problem.spec)} for config in advice.preferred(problem))
        return self.checked(next(config for config in choices if not self.why_not(problem.spec, config, target)))

    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        given = registers(spec, config)
        assert given
        own_numbers = Work._fields + PagedWork._fields + (prefix.PrefixWork._fields if spec.shared_prefix else ())
        return {
            **CONTIGUOUS.constants(spec, as_contiguous(config), target),
            "params": declarations(self, spec, own_numbers),
            "shared_bytes": shared_bytes(spec, config, target),
            "narrow_stages": narrow_stages(spec, config, target),
            "edge_maps": any(size > ROW and size % ROW > 0 for size in row_bytes(spec, config)),
            "producer_registers": given.producer,
            "consumer_registers": given.consumer,
        }

    def launch(self, variant: Variant, binary: Binary, call: Call) -> Launch:
        spec, config, constants = variant.spec, variant.config, variant.constants
        slots = variant.target.sms * int(config["blocks_per_sm"])
        work = whole_tiles(call, config, slots)
        splits = may_split(spec, call, config, work, slots)
        blocks = slots if splits or spec.shared_prefix else min(slots, work.items)
        division = division_of(spec, call, config, work, blocks, splits, 2 * int(config["block_m"]))

        workspace = workspace_of(variant, work, division, blocks, splits)
        of_prefix = prefix.prefix_work(variant, call, work, blocks, workspace) if spec.shared_prefix else ()
        struct = params(variant, call, work + division + of_prefix)
        attention = Step(
            "attention",
            grid=(blocks, 1, 1),
            threads=2 * int(config["block_m"]) + (256 if spec.kv_dtype else 128),
            shared_bytes=constants["shared_bytes"],
            arguments=(*_tensor_maps(variant, call, work, division.run_rows), struct),
            early=bool(config["early_launch"]),
        )
        steps = [attention]
        if division.has_queue:
            steps.insert(0, Step("reset_queue", (1, 1, 1), 1, 0, (struct,), early=attention.early))
        if splits:
            most_blocks = _MERGE_BLOCKS * (4 if work.items <= _FEW_TILES else 1)
            grid = (blocks, min(ceil_div(work.tile_rows, MERGE_WARPS), most_blocks), 1)
            steps.append(Step("merge", grid, 32 * MERGE_WARPS, 0, (struct,), early=True))
        if spec.shared_prefix:
            steps.append(prefix.join(variant, call, struct))
        return Launch(steps, workspace.bytes)


def _tensor_maps(variant: Variant, call: Call, work: Work, run_rows: int) -> list[TensorMap]:
    """As a contiguous variant's, with a page in the place of a batch entry."""
    spec, block_m = variant.spec, int(variant.config["block_m"])

    def queries(tensor: str, dim: int, strides: Strides, box: tuple[int, int]) -> TensorMap:
        return packs_map(tensor, 2, (1, call.q_rows, dim), strides, box, Packing.of(variant, call, work), ragged=True)

    def pages(tensor: str, dim: int, strides: Strides, width: int) -> TensorMap:
        shape = (call.pages, call.kv_heads, call.page_size, dim)
        return rows_map(tensor, spec.k_bytes, shape, strides, (run_rows, width), ragged=True)

    def inputs(q_width: int, k_width: int, v_width: int) -> list[TensorMap]:
        return [
            queries("q", spec.dim, call.q_strides, (block_m, q_width)),
            pages("k", spec.dim, call.k_strides, k_width),
            pages("v", spec.v_dim, call.v_strides, v_width),
        ]

    widths = row_bytes(spec, variant.config)
    maps = [*inputs(*(min(width, ROW) for width in widths)), queries("out", spec.v_dim, call.out_strides, (16, ROW))]
    if variant.constants["edge_maps"]:
        maps += inputs(*(width % ROW or ROW for width in widths))
    return maps


FAMILY = CudaSm90Paged()
