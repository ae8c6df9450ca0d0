"""A Hopper backward call's division of work, as the lookup counts it."""

from tunekit.kernels.cuda.backward.division import StepCounts, division_of
from tunekit.kernels.family import Config
from tunekit.kernels.tiling import Load, Tiling


def tiling(load: Load, config: Config) -> Tiling:
    p, block_m, block_n = load.problem, int(config["block_m"]), int(config["block_n"])
    counts = StepCounts.of(p.spec, load.call, config)
    blocks_per_sm = int(config["blocks_per_sm"])
    slots = load.target.sms * blocks_per_sm
    division = division_of(counts, config, slots)
    is_apart = counts.keeps_shares_apart(division, slots)
    key_tiles, steps, most_steps = load.cut(block_n, block_m)
    tiles = key_tiles * p.kv_heads * division.parts
    heads_of_a_tile = load.call.group / division.parts  # a fraction, where the queries are split
    passes_over_dq = 0 if p.kv_seq <= block_n else 1 if config["dq_sum"] == "ordered" else 2
    dq_sums = passes_over_dq * load.call.q_rows * (1 if p.ragged == "packed" else p.batch) * p.heads * p.dim
    kv_sums = tiles * block_n * (p.dim + p.v_dim) if division.parts > 1 else 0
    return Tiling(
        tiles,
        steps * heads_of_a_tile,
        most_steps * heads_of_a_tile,
        rows=block_n,
        block=block_m,
        columns=(4 if config["schedule"] == "two_passes" else 3) * p.dim + 2 * p.v_dim,
        blocks_per_sm=blocks_per_sm,
        launches=2 + (passes_over_dq == 2) + is_apart,
        turns=0 if is_apart else division.parts - 1,
        scratch_bytes=4 * (dq_sums + kv_sums),
        stages=int(config["stages"]),
        stalls=counts.lag(division, slots),
    )
