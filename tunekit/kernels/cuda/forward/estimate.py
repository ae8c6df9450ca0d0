"""A forward call's division of work, as the lookup counts it."""

from tunekit.kernels.cuda.forward.work import Work
from tunekit.kernels.family import Config
from tunekit.kernels.tiling import Load, Tiling


def kind_of_tile(config: Config) -> tuple[object, ...]:
    return *map(config.get, ("block_m", "block_n", "blocks_per_sm", "v_splits")), bool(config.get("split_keys"))


def tiling(load: Load, config: Config, work: Work, blocks_per_sm: int, slab: int) -> Tiling:
    """`slab` is the rows that a matmul takes at once. One with no queries is skipped."""
    block_m, block_n, v_splits = int(config["block_m"]), int(config["block_n"]), int(config["v_splits"])
    rows_of_a_query, v_columns = 1 << work.pack_shift, load.problem.v_dim / v_splits
    row_tiles, steps, most_steps = load.cut(block_m / rows_of_a_query, block_n)
    slabs = load.cut(slab / rows_of_a_query, block_n)[0] if slab < block_m else row_tiles
    rows = slab * slabs / row_tiles
    tiles = row_tiles * work.packs * v_splits
    split_tiles = min(work.split_tiles, tiles)  # a ragged batch leaves some tiles empty
    return Tiling(
        tiles,
        steps,
        most_steps,
        rows=rows,
        idle_rows=block_m - rows,
        block=block_n,
        columns=load.problem.dim + v_columns,
        blocks_per_sm=blocks_per_sm,
        split_tiles=split_tiles,
        shares=work.shares,
        launches=2 if split_tiles else 1,
        scratch_bytes=4 * split_tiles * work.shares * work.tile_rows * v_columns,
        stages=int(config["stages"]),
    )
