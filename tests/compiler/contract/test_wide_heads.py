"""The Hopper backward pass for wide heads, whose panels and rounds the other families do not have."""

import pytest
import torch

from tests.compiler.contract.test_block_lists import by_everything, check_cases
from tests.support.contract import WIDE_BACKWARD, named
from tunekit.problem import Problem
from tunekit.tuning.check.cases import binary_cases
from tunekit.tuning.check.inputs import make_inputs

pytestmark = pytest.mark.parametrize("kernel", WIDE_BACKWARD, indirect=True)
SIZES = {"batch": 3, "heads": 6, "kv_heads": 2, "seq": 500, "kv_seq": 700}
# With these, small calls have sums of many shares, and use each buffer many times.
SMALL_PANELS = {"span": 2, "buffer_mb": 1, "buffers": 2}


@pytest.mark.parametrize(
    "flags",
    [
        {"dim": 512, "causal": True, "dtype": "bf16"},
        {"dim": 264, "v_dim": 136, "ragged": "packed", "causal": True, "dropout": 0.1},
        {"dim": 320, "ragged": "padded", "mask": "bool", "softcap": 3.0},
        {"dim": 72, "v_dim": 448, "window_left": 200, "window_right": 70, "alibi": True},
        {"dim": 256, "mask": "additive", "mask_axes": "hqk", "mask_gradient": True},
    ],
    ids=named,
)
def test_the_checks_cases_and_a_call_of_many_rounds(kernel, flags):
    operands, settings = kernel.inputs("peaked", ["lse_gradient"], **SIZES | flags)
    kernel.check(operands, settings)
    kernel.check(operands, settings, **SMALL_PANELS)
    for case in binary_cases(Problem.of(**SIZES, **flags, backward=True).spec, kernel.target):
        operands, settings = make_inputs(case.problem, kernel.device, case.kind, case.seed, variations=case.variations)
        kernel.check(operands, settings._replace(return_lse=True), **SMALL_PANELS)


def test_a_block_mask(kernel):
    check_cases(kernel, by_everything, (48, 200), 256, **SMALL_PANELS)


@pytest.mark.parametrize("knobs", [{}, SMALL_PANELS], ids=named)
def test_gradients_repeat_bit_for_bit(kernel, knobs):
    operands, settings = kernel.inputs(heads=2, kv_heads=1, seq=4500, dim=512, causal=True, dtype="bf16")
    first, plan = kernel.check(operands, settings, **knobs), kernel.plan(operands, settings, **knobs)
    for _ in range(10):
        assert all(map(torch.equal, plan(*operands), first))
