"""A backward call's work items as its kernels are told of them, and what lies where in its workspace."""

from itertools import accumulate
from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.backward.division import StepCounts, division_of, section_of
from tunekit.kernels.cuda.common.mask_plan import plan_bytes
from tunekit.kernels.family import Config
from tunekit.kernels.functions.learned import learned_elements
from tunekit.kernels.mask_plan import CELL
from tunekit.kernels.target import Target
from tunekit.problem import Spec

UNIT = 256  # bytes, in which the workspace is measured
LEARNED_COPIES, MOST_COPIED_ELEMENTS = 32, 2**14  # see learned.cuh.j2


class Extents(NamedTuple):
    """The fields of `Params` by which blocks, tiles and visits are numbered."""

    group: int
    query_blocks: int  # of a head; in a packed batch, of all its sequences
    key_tiles: int
    visit_batches: int  # with a mask: the sequences and heads that have a table of visits of their own
    visit_heads: int

    @property
    def visit_columns(self) -> int:
        """Of all tables together. A table's rows are padded to 16 bytes."""
        return self.visit_batches * self.visit_heads * 4 * ceil_div(self.query_blocks, 4)


class BackwardWork(NamedTuple):
    """The fields of `Params` that schedule.cuh reads."""

    fold: int
    head_parts: int
    query_splits: int
    parts: int
    shares_apart: bool
    section: int


class Sums(NamedTuple):
    """Which gradients have several shares. One with a single share needs no sum."""

    piece: int  # columns that are summed together
    of_dq: bool
    of_kv: int  # sums for each tile: several where each share has a place of its own


class Offsets(NamedTuple):
    """Where each part of the workspace begins, after the ticket: the fields of `Params` that workspace.cuh reads."""

    dq_counters_at: int
    kv_counters_at: int
    mask_sums_at: int
    statistics_at: int
    dq_sums_at: int
    kv_sums_at: int
    cells_at: int
    visits_at: int
    mask_plan_at: int
    workspace_end: int

    @property
    def bytes(self) -> int:
        return UNIT * self.workspace_end


def piece(spec: Spec, config: Config) -> int:
    """The columns of dQ that a warpgroup computes at once."""
    return min(spec.dim, int(config["dq_columns"]))


def statistics_bytes(spec: Spec, block_m: int) -> int:
    """sizeof(Statistics)."""
    dropout_words = 4 * block_m if spec.dropout else 16
    tops = 4 * block_m + 16 if spec.can_swamp else 0
    return 8 * block_m + dropout_words + tops


def plans_mask(spec: Spec, call: Call) -> bool:
    """Whether the launch plans the mask. To search a bias of each head and query would take as long as to use it."""
    _, by_head, by_row, _ = call.mask_strides
    return bool(spec.mask) and not call.mask_planned and not (spec.additive and by_head and by_row)


def summed_mask_cells(spec: Spec, call: Call) -> int:
    """Those in which the mask's gradient is summed: see mask_gradient.cuh.j2."""
    if spec.mask_gradient != "summed":
        return 0
    batches, heads, rows, keys = call.d_mask_shape
    return batches * heads * ceil_div(rows, CELL) * ceil_div(keys, CELL)


def learned_sums(spec: Spec, call: Call) -> int:
    """The floats in which the gradients of what a score_mod learns are summed. They lie where a mask's would."""
    elements = learned_elements(spec.score_mod, call.numbers)
    return elements * LEARNED_COPIES if elements <= MOST_COPIED_ELEMENTS else elements


def divide(spec: Spec, call: Call, config: Config, target: Target) -> BackwardWork:
    counts = StepCounts.of(spec, call, config)
    slots = target.sms * int(config["blocks_per_sm"])
    division = division_of(counts, config, slots)
    section = section_of(spec, counts, division, config, slots)
    has_many_spare_rows = call.kv_rows > 2 * call.batch * call.kv_seq  # packed, and each would get room for all shares
    shares_apart = counts.keeps_shares_apart(division, slots) and not has_many_spare_rows
    return BackwardWork(*division, shares_apart, section)


def extents_of(spec: Spec, call: Call, block_m: int, block_n: int) -> Extents:
    blocks, tiles = ceil_div(call.seq, block_m), ceil_div(call.kv_seq, block_n)
    if spec.ragged == "packed":
        blocks, tiles = call.q_rows // block_m + call.batch, call.kv_rows // block_n + call.batch
    has_plan = call.mask_planned or plans_mask(spec, call)
    visit_batches = call.batch if (has_plan and call.mask_strides[0]) or spec.ragged else 1
    visit_heads = call.heads if has_plan and call.mask_strides[1] else 1
    return Extents(call.group, blocks, tiles, visit_batches, visit_heads)


def workspace(
    spec: Spec,
    call: Call,
    block_m: int,
    block_n: int,
    extents: Extents,
    sums: Sums,
    counter_bytes: int = 4,
    cell_bytes: int = 0,
) -> Offsets:
    """The counters are the ticket and any others of the family's own, and the cells are any stored P and dS."""
    batches = 1 if spec.ragged == "packed" else call.batch
    blocks = batches * call.heads * extents.query_blocks
    dq_blocks = blocks if sums.of_dq else 0
    kv_slabs = batches * call.kv_heads * extents.key_tiles * block_n // 64 * sums.of_kv
    k_pieces, v_pieces = ceil_div(spec.dim, sums.piece), ceil_div(spec.v_dim, sums.piece)
    sizes = (
        counter_bytes,
        4 * dq_blocks * block_m // 64 * k_pieces,
        4 * kv_slabs * (k_pieces + v_pieces),
        4 * (CELL * CELL * summed_mask_cells(spec, call) + learned_sums(spec, call)),
        blocks * statistics_bytes(spec, block_m),
        4 * dq_blocks * block_m * spec.dim,
        4 * kv_slabs * 64 * (spec.dim + spec.v_dim),
        cell_bytes,
        4 * extents.visit_columns * (extents.key_tiles + 1) if spec.mask else 0,
        plan_bytes(spec, call) if plans_mask(spec, call) else 0,
    )
    return Offsets(*accumulate(ceil_div(size, UNIT) for size in sizes))
