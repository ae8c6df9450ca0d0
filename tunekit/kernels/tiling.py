"""How a config cuts a problem into tiles. The lookup predicts the config's time from these counts.

A tile keeps some rows, and streams blocks of others past them, one block a step. The forward pass keeps queries and
streams keys, and the backward pass does the reverse.
"""

from typing import NamedTuple

from tunekit.flags import Requests
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.target import Target
from tunekit.problem import Problem

_SAMPLED_LENGTHS = 4  # of a ragged batch that names no requests
_VISIBLE = 0.75  # of the blocks under a mask that can hide some. The host reads no mask


class Tiling(NamedTuple):
    tiles: float
    steps: float  # of an average tile
    most_steps: float
    rows: float  # that a tile keeps, with the padding that it computes
    block: int  # rows that a step streams
    columns: float  # of all of a step's matmuls together
    blocks_per_sm: int = 1
    split_tiles: float = 0  # those of the tiles whose steps are divided...
    shares: float = 1  # ...among so many thread blocks each
    launches: int = 1
    scratch_bytes: float = 0  # of partial sums
    turns: int = 0  # that thread blocks take, one after the other, to add to one sum
    idle_rows: float = 0  # of an average tile, beyond `rows`: their warps skip the matmuls
    stages: int = 2  # buffers for the streamed blocks, which hide the latency of their loads
    empty_tiles: float = 0  # beyond the ends of ragged sequences, and dealt to thread blocks as if they were work
    stalls: float = 0  # steps for which the last thread block waits for others


class Sequences(NamedTuple):
    """Some sequences of one length."""

    number: float
    kept: int  # rows of each
    mean_seen: float  # how many streamed rows a kept one meets
    most_seen: int
    streamed: int  # rows that any kept one meets


class Load(NamedTuple):
    """What a problem asks of any config on a card."""

    problem: Problem
    call: Call
    target: Target
    sequences: list[Sequences]
    edges: int  # that causality and a window draw through the scores
    visible: float  # the share of the blocks that a mask is taken to leave
    has_bias: bool  # a value to load and add for each score
    mask_bytes: int
    bytes: float  # of the other tensors, which are read or written at least once
    is_measured: bool  # its lengths are those of a timing. Of a call's ragged batch, the host knows only a bound

    @classmethod
    def of(cls, problem: Problem, target: Target, is_measured: bool = False) -> "Load":
        p, call = problem, Call.typical(problem)
        groups = p.groups if p.requests else _sample(p.groups)
        weight = p.batch / sum(group.entries for group in groups)
        window = call.window_left + call.window_right + 1
        sequences, unseen_keys = [], 0.0
        for group in groups:
            entries, queries, keys = group.entries, max(1, group.queries), max(1, group.keys)
            seen_keys = min(keys, queries + (call.window_left if call.bottom_right else call.window_right))
            kept, streamed = (seen_keys, queries) if p.backward else (queries, seen_keys)
            mean_seen = p.visible_pairs(queries, keys) / kept
            sequences.append(Sequences(weight * entries, kept, mean_seen, min(streamed, window), streamed))
            unseen_keys += weight * entries * (keys - seen_keys)

        edges = (p.window_left is not None) + (p.causal or p.window_right is not None)
        unseen_bytes = unseen_keys * p.kv_heads * (p.dim * p.spec.k_bytes + p.v_dim * p.spec.v_bytes)
        by_batch, by_head, by_row, by_key = call.mask_strides
        mask_elements = max(p.batch * by_batch, p.heads * by_head, p.seq * by_row, p.kv_seq * by_key)
        has_bias = p.spec.additive and by_row > 0
        visible = _VISIBLE if p.mask and not (has_bias and by_head) else 1.0
        mask_bytes, other_bytes = mask_elements * p.spec.mask_bytes, max(0, p.bytes_moved - unseen_bytes)
        return cls(p, call, target, sequences, edges, visible, has_bias, mask_bytes, other_bytes, is_measured)

    def cut(self, rows: float, block: int) -> tuple[float, float, float]:
        """For one head of the batch, in tiles of so many rows: the tiles, their mean steps, and the most."""
        tiles = steps = most_steps = 0.0
        for number, kept, mean_seen, most_seen, streamed in self.sequences:
            count = number * -(-kept // rows)
            most: float = -(-most_seen // block)
            beyond_edges = self.edges * min(rows, kept) / 2  # a tile streams what any of its rows sees
            mean = most if mean_seen == most_seen else max(1, (mean_seen + beyond_edges) / block + 0.5)
            if most_seen < streamed:  # a window, whose first tiles are the short ones
                most = min(ceil_div(streamed, block), (most_seen + min(rows, kept)) / block + 0.5)
            tiles += count
            steps += count * mean
            most_steps = max(most_steps, most, mean)
        return tiles, max(1, self.visible * steps / tiles), most_steps

    def plain_tiling(self, block_m: int, block_n: int, pack_heads: bool, split_keys: bool) -> Tiling:
        """That of any flash-attention kernel, with `block_m` queries by `block_n` keys in a step."""
        p, sms = self.problem, self.target.sms
        if p.backward:
            tiles, steps, most = self.cut(block_n, block_m)
            return Tiling(p.heads * tiles, steps, most, block_n, block_m, 3 * p.dim + 2 * p.v_dim, launches=3)
        pack = self.call.group if pack_heads else 1
        tiles, steps, most = self.cut(block_m / pack, block_n)
        tiles *= p.heads / pack
        shares = min(sms // tiles, most) if split_keys else 1
        if shares <= 1:
            return Tiling(tiles, steps, most, block_m, block_n, p.dim + p.v_dim)
        return Tiling(tiles, steps, most, block_m, block_n, p.dim + p.v_dim, 1, tiles, shares, launches=2)


def _sample(groups: list[Requests]) -> list[Requests]:
    """The middle one of each of a few equal runs."""
    run = ceil_div(len(groups), _SAMPLED_LENGTHS)
    return groups[run // 2 :: run]
