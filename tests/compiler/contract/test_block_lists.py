"""What every family must give for a `BlockMask`: its lists, and its function in the partial blocks."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.support.contract import BACKWARD_EVERYWHERE, EVERYWHERE
from tunekit.problem import Problem
from tunekit.tuning.check.captured import flags_of
from tunekit.tuning.check.cases import binary_cases
from tunekit.tuning.check.inputs import make_inputs

pytestmark = [
    pytest.mark.parametrize("kernel", [*EVERYWHERE, *BACKWARD_EVERYWHERE], indirect=True),
    pytest.mark.needs("block_mask"),
]
TABLE = torch.arange(2048) * 37 % 101 - 50


def by_place(b, h, i, j):
    """Heads and batch entries share its bits."""
    return (TABLE[i] // 7 + TABLE[j] + j) % 3 > 0


def by_everything(b, h, i, j):
    return (i + 2 * j + 3 * h + b) % 5 > 1


def check_cases(kernel, function, size, dim, **knobs):
    flags = flags_of(None, create_block_mask(function, None, None, 8, 8, "cpu", BLOCK_SIZE=size))
    large = Problem.of(**flags | {"seq": 4096, "kv_seq": 4096}, kv_heads=6, dim=dim, backward=kernel.backward)
    knobs = {**kernel.family.default(large, kernel.target), **knobs} if kernel.on_gpu else knobs  # one binary for all
    cases = binary_cases(large.spec, kernel.target)
    for case in cases if kernel.on_gpu else cases[-2:]:
        operands, settings = make_inputs(case.problem, kernel.device, case.kind, case.seed, variations=case.variations)
        kernel.check(operands, settings._replace(return_lse=True), **knobs)


def test_the_usual_blocks(kernel):
    check_cases(kernel, by_place, 128, 128)


def test_a_neighbourhood_that_hides_most_keys_of_a_partial_block(kernel):
    check_cases(kernel, lambda b, h, i, j: (i % 100 - j % 100).abs() < 6, 128, 64)


def test_blocks_that_tiles_straddle(kernel):
    check_cases(kernel, by_everything, (48, 200), 64, **{} if kernel.backward else {"pack_heads": True})


def test_small_blocks_in_short_steps(kernel):
    check_cases(
        kernel, by_place, (32, 24), 64, **{"block_m": 64} if kernel.backward else {"block_n": 32, "split_keys": 1}
    )
