"""A wide backward call's jobs, as the lookup counts them. A step is all five matmuls of one cell."""

from tunekit.kernels.cuda.sm90.wide_backward.panels import BLOCK, STAGES, panels_of, piece, products
from tunekit.kernels.family import Config
from tunekit.kernels.tiling import Load, Tiling


def tiling(load: Load, config: Config) -> Tiling:
    p = load.problem
    panels = panels_of(p.spec, load.call, config, load.target)
    key_tiles, blocks, most_blocks = load.cut(BLOCK, BLOCK)
    cells, columns = p.heads * key_tiles * blocks, 3 * p.dim + 2 * p.v_dim

    # The jobs that one tile of keys stands for run side by side, so a long one is only a part of its steps.
    longest_job = max(min(panels.fold * most_blocks, panels.lines), panels.span_tiles) * piece(p.spec) / columns
    kv_shares = panels.head_parts * max(1, blocks / panels.span_blocks)
    jobs = key_tiles * p.kv_heads * kv_shares * products(p.spec)[0]
    kv_sums = p.kv_heads * key_tiles * BLOCK * (p.dim + p.v_dim) * (kv_shares - 1)
    dq_sums = cells * BLOCK * p.dim / panels.span_tiles if panels.key_splits > 1 else 0
    return Tiling(
        jobs,
        cells / jobs,
        max(cells / jobs, longest_job),
        rows=BLOCK,
        block=BLOCK,
        columns=columns,
        launches=3,  # the first products wait for the first scores as if for another kernel
        turns=panels.kv_shares - 1 if panels.rounds == 1 else 0,
        scratch_bytes=4 * (dq_sums + kv_sums),
        stages=STAGES,
    )
