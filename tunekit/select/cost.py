"""What a tiling costs. The rates are fitted to the shipped table's timings, by benchmarks/lookup_model.py."""

import json
from functools import cache
from typing import NamedTuple

from tunekit.kernels.tiling import Load, Tiling
from tunekit.paths import SHIPPED

RATES_FILE = SHIPPED / "rates.json"


class Rates(NamedTuple):
    """Microseconds for one of each."""

    call: float
    launch: float
    tile: float  # started by a thread block
    kept: float  # a row that an SM loads and stores, for each column
    step: float  # of a thread block
    streamed: float  # a row that a thread block waits for, for each column
    score: float  # its softmax, on one SM
    biased_score: float  # what a bias adds to that
    product: float  # a score's multiply-add for one column, on one SM
    byte: float  # of the card's memory
    # These overlap with nothing.
    scratch_byte: float
    mask_byte: float  # for the passes that plan or align a mask
    turn: float
    # These two are no times.
    idle: float  # what an idle row costs, beside a busy one
    overlap: float  # the times of the SMs and of the memory combine as a norm of this order


@cache
def fitted_rates() -> dict[str, Rates]:
    """For "forward", "backward", and SDPA's two passes."""
    return {name: Rates(**rates) for name, rates in json.loads(RATES_FILE.read_bytes()).items()}


def cost_us(load: Load, tiling: Tiling, rates: Rates) -> float:
    sms, slots = load.target.sms, load.target.sms * tiling.blocks_per_sm
    items = tiling.tiles + tiling.split_tiles * (tiling.shares - 1)
    items_of_an_sm = -(-items // sms)
    together = min(tiling.blocks_per_sm, items_of_an_sm)

    has_bias = load.problem.spec.additive and load.call.mask_strides[2] > 0
    score = rates.score + has_bias * rates.biased_score
    rows = tiling.rows + rates.idle * tiling.idle_rows
    step_on_an_sm = rows * tiling.block * (score + tiling.columns * rates.product)
    step_of_a_block = rates.step + tiling.block * tiling.columns * rates.streamed
    computing = _most_steps(tiling, sms, together) * step_on_an_sm + _most_steps(tiling, slots, 1) * step_of_a_block
    starting = -(-items // slots) * rates.tile + items_of_an_sm * tiling.rows * tiling.columns * rates.kept
    overlapped = _norm(computing + starting, (load.bytes + load.mask_bytes) * rates.byte, rates.overlap)
    summing = tiling.scratch_bytes * rates.scratch_byte + tiling.turns * rates.turn
    return rates.call + tiling.launches * rates.launch + load.mask_bytes * rates.mask_byte + overlapped + summing


def _most_steps(tiling: Tiling, workers: int, together: float) -> float:
    """Of the busiest among some workers, each of which runs `together` thread blocks at once."""
    tiles, steps, most_steps = tiling.tiles, tiling.steps, tiling.most_steps
    split_tiles, shares = tiling.split_tiles, tiling.shares
    whole_tiles, share = tiles - split_tiles, -(-most_steps // shares)
    waves_of_shares = -(-split_tiles * shares // workers)
    in_waves = (-(-whole_tiles // workers) + waves_of_shares * share / most_steps) * steps
    if steps == most_steps:
        return in_waves
    # Short tiles fill the gaps that long ones leave, until the longest tile sets the time.
    longest = (most_steps if whole_tiles else share) * together
    filled = _norm(tiles * steps / workers, longest, 6)
    unevenness = min(1, 3 * (1 - steps / most_steps))
    return unevenness * filled + (1 - unevenness) * in_waves


def _norm(a: float, b: float, order: float) -> float:
    """The larger of the two, and more the closer they are."""
    larger = max(a, b)
    return float(larger * (1 + (min(a, b) / larger) ** order) ** (1 / order))
