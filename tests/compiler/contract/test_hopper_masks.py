"""Each of the Hopper kernel's schedules and loaders with each kind of mask."""

import pytest

from tests.support.contract import named
from tunekit.problem import Problem
from tunekit.tuning.check.inputs import make_inputs

HOPPER = pytest.param(("cuda_sm90", "cuda"), id="cuda_sm90", marks=pytest.mark.gpu)
pytestmark = pytest.mark.parametrize("kernel", [HOPPER], indirect=True)

SMALL = {"stages": 2, "q_stages": 1, "pack_heads": False, "bias_stages": 1}
SCHEDULES = [
    {"block_m": 256, "block_n": 64, "overlap": "none", "rescale": "optimistic", "ping_pong": True, "q_stages": 2},
    {"block_m": 192, "block_n": 80, "overlap": "softmax", "rescale": "optimistic", "ping_pong": True, "bias_stages": 2},
    {"block_m": 128, "block_n": 176, "overlap": "maximum", "stages": 1, "pack_heads": True, "plan_bias": "always"},
    {"block_m": 128, "block_n": 128, "share_kv": True, "q_in_registers": True, "split_keys": 3, "bias_stages": 0},
    {"block_m": 64, "block_n": 48, "blocks_per_sm": 2, "pack_heads": True, "split_keys": 8, "plan_bias": "never"},
]


@pytest.mark.parametrize("knobs", SCHEDULES, ids=named)
@pytest.mark.parametrize("kind", ["bool", "additive", "fp32"])
@pytest.mark.parametrize("causal", [False, True])
def test_schedules_and_loaders(kernel, causal, kind, knobs):
    flags = {"batch": 2, "heads": 3, "kv_heads": 1, "seq": 410, "dim": 64, "causal": causal}
    flags["mask"] = "bool" if kind == "bool" else "additive"
    variations = ["patchy_mask", "fp32_mask"] if kind == "fp32" else ["patchy_mask"]
    for axes, keys in (("bqk", 648), ("hqk", 400), ("bk", 777)):
        problem = Problem.of(**flags, mask_axes=axes, kv_seq=keys)
        operands, settings = make_inputs(problem, kernel.device, variations=variations)
        kernel.check(operands, settings._replace(return_lse=True), **SMALL | knobs)
