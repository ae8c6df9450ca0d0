"""How the keys that all requests share are dealt out. prefix.cuh has the method."""

from typing import NamedTuple

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.forward.parts import MERGE_WARPS
from tunekit.kernels.cuda.forward.work import Work
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Step, Struct, Workspace

_MOST_SHARES = 64
_SHARE_KEYS = 192  # starting a share, storing it and joining it takes about as long as this many keys


class PrefixWork(NamedTuple):
    """The fields of `Params` that prefix.cuh reads."""

    prefix_keys: int
    prefix_row_tiles: int
    prefix_shares: int
    kept_rows: int  # where they start in the workspace, in floats


def prefix_work(variant: Variant, call: Call, work: Work, blocks: int, workspace: Workspace) -> PrefixWork:
    """Reserves the rows that the tiles leave. The prefix's tiles take one slope for each head, and no others."""
    block_m, block_n, v_splits = (int(variant.config[name]) for name in ("block_m", "block_n", "v_splits"))
    key_blocks = 0 if call.slope_stride else call.shared_prefix // block_n
    row_tiles = ceil_div(call.q_rows << work.pack_shift, block_m)
    tiles = row_tiles * work.packs * v_splits

    def keys_of_a_thread_block(shares: int) -> int:
        return ceil_div(tiles * shares, blocks) * (ceil_div(key_blocks, shares) * block_n + _SHARE_KEYS)

    shares = min(range(1, min(key_blocks, _MOST_SHARES) + 1), key=keys_of_a_thread_block, default=0)
    row_bytes = 4 * variant.constants["v_tile"] + 16
    kept = workspace.reserve(call.q_rows * call.heads * v_splits * (1 + shares) * row_bytes)
    return PrefixWork(key_blocks * block_n, row_tiles, shares, kept.offset // 4)


def join(variant: Variant, call: Call, struct: Struct) -> Step:
    grid = call.q_rows, ceil_div(call.heads * int(variant.config["v_splits"]), MERGE_WARPS), 1
    return Step("join", grid, 32 * MERGE_WARPS, 0, (struct,), early=True)
