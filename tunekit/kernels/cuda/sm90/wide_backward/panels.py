"""How a call's cells of P and dS are cut into panels, and those into rounds: see panels.cuh."""

from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.family import Config
from tunekit.kernels.target import Target
from tunekit.problem import Spec

BLOCK = 128  # queries and keys of a cell
CELL_BYTES = 2 * BLOCK * BLOCK * 2  # P and dS in 16 bits
STAGES = 4  # of the operands in shared memory: as many as fit
_CHUNK, _MOST_CHUNKS = 64, 4  # columns of a chunk, and chunks of a product
_SHORTEST_SPAN = 4
_LONGEST_JOB = 1.5  # of an SM's share of all products


class Panels(NamedTuple):
    """The fields of `Params` that panels.cuh reads."""

    span_blocks: int
    span_tiles: int
    fold: int
    query_splits: int
    key_splits: int
    head_parts: int
    section: int  # panels of a round
    rounds: int
    buffers: int

    @property
    def lines(self) -> int:
        return self.fold * self.span_blocks

    @property
    def kv_shares(self) -> int:
        """The most that one tile's dK and dV have."""
        return self.query_splits * self.head_parts

    @property
    def cells(self) -> int:
        """Of all buffers."""
        return self.buffers * self.section * self.span_tiles * self.lines


def piece(spec: Spec) -> int:
    """The columns of a gradient that one job computes: whole chunks, divided evenly."""
    chunks = ceil_div(max(spec.dim, spec.v_dim), _CHUNK)
    return _CHUNK * _even_part(chunks, _MOST_CHUNKS)


def products(spec: Spec) -> tuple[int, int]:
    """The jobs for a tile's dK and dV, and for a line's dQ."""
    k_pieces, v_pieces = ceil_div(spec.dim, piece(spec)), ceil_div(spec.v_dim, piece(spec))
    return k_pieces + v_pieces, k_pieces


def panels_of(spec: Spec, call: Call, config: Config, target: Target) -> Panels:
    """Long jobs add to fewer sums, so a panel is as large as still leaves work for every SM."""
    blocks, tiles = ceil_div(call.seq, BLOCK), ceil_div(call.kv_seq, BLOCK)
    share_of_an_sm = call.batch * call.heads * blocks * tiles * sum(products(spec)) / target.sms
    span = min(int(config["span"]), max(_SHORTEST_SPAN, int(_LONGEST_JOB * share_of_an_sm)))

    span_blocks, span_tiles = _even_part(blocks, span), _even_part(tiles, span)
    fold = _even_part(call.group, span // span_blocks)
    splits = ceil_div(blocks, span_blocks), ceil_div(tiles, span_tiles), ceil_div(call.group, fold)
    panels = call.batch * call.kv_heads * splits[0] * splits[1] * splits[2]
    panel_bytes = fold * span_blocks * span_tiles * CELL_BYTES
    section = _even_part(panels, max(1, (int(config["buffer_mb"]) << 20) // panel_bytes))
    rounds = ceil_div(panels, section)
    return Panels(span_blocks, span_tiles, fold, *splits, section, rounds, min(rounds, int(config["buffers"])))


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return ceil_div(total, ceil_div(total, most))
