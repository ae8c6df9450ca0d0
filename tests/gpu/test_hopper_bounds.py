"""No load or store of the Hopper kernel leaves its tensor, though nothing is mapped beside it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tunekit.kernels.build.cache import build
from tunekit.kernels.cuda.sm90.forward.family import FAMILY
from tunekit.kernels.family import Variant
from tunekit.problem import Problem

SMALL = {"block_m": 64, "block_n": 32, "stages": 1, "q_stages": 1, "tma_store": True, "split_keys": 0}


@pytest.fixture
def target():
    from tunekit.kernels.target import target_at

    if target_at(0).arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return target_at(0)


def variant_of(problem, target, **knobs):
    return Variant(FAMILY, problem.spec, {**FAMILY.default(problem, target), **knobs}, target)


def run_at_both_edges(variant, operands, settings):
    """The result with every tensor at the start of a mapping, and then with every one at the end."""
    from tests.support.checks import SIDES, isolated
    from tunekit.runtime.inputs.operands import describe
    from tunekit.runtime.launch.launcher import make_plan

    plan = make_plan(variant, describe(operands, settings).call, operands.q.device)
    blanks = plan(*operands)
    for side in SIDES:
        results = tuple(isolated(blank.fill_(torch.nan), side) for blank in blanks)
        plan.into(results, [None if tensor is None else isolated(tensor, side) for tensor in operands])
        torch.cuda.synchronize()
        yield results


def inputs_of(problem):
    from tunekit.tuning.check.inputs import make_inputs

    operands, settings = make_inputs(problem, "cuda")
    return operands, settings._replace(return_lse=True)


def check_at_both_edges(variant, operands, settings):
    from tests.support.checks import assert_right

    for results in run_at_both_edges(variant, operands, settings):
        assert_right(results, operands, settings)


@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
@pytest.mark.parametrize("dim", range(8, 513, 8))
def test_every_head_dim_and_split_of_its_columns(target, dim, ragged):
    # The two ragged kinds map K and V alike. They take turns, so that each meets every width of a row's last box.
    kind = ("packed", "padded")[(dim // 8 + dim // 64) % 2] if ragged else None
    problem = Problem.of(batch=4, heads=2, kv_heads=1, seq=19, kv_seq=70, dim=dim, ragged=kind)
    variants = [variant_of(problem, target, **SMALL, v_splits=splits) for splits in range(1, 9)]
    variants = [variant for variant in variants if not FAMILY.why_not(problem.spec, variant.config, target)]
    assert variants
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, variants))
    for variant in variants:
        check_at_both_edges(variant, *inputs_of(problem))


def test_padded_decode_whose_last_columns_end_a_box_early(target):
    problem = Problem.of(batch=4, heads=8, seq=1, kv_seq=4096, dim=320, dtype="bf16")
    operands, settings = inputs_of(problem)
    operands = operands._replace(kv_lengths=torch.tensor([4096, 100, 7, 3000], dtype=torch.int32, device="cuda"))
    padded = Problem.of(**problem.flags() | {"ragged": "padded"})
    check_at_both_edges(variant_of(padded, target), operands, settings)


@pytest.mark.parametrize("knobs", [{"tma_store": True}, {"tma_store": False}, {"split_keys": 2}], ids=str)
@pytest.mark.parametrize("offsets", [[-900, 3, 10**6], [0, 2**31 - 1, -(2**31)], [10**5, 5, 0], [0, 0, 10**4]], ids=str)
def test_false_offsets_reach_nothing_outside_the_tensors(target, offsets, knobs):
    problem = Problem.of(batch=2, heads=2, seq=40, kv_seq=600, dim=64, ragged="packed")
    operands, settings = inputs_of(problem)
    false = torch.tensor(offsets, dtype=torch.int32, device="cuda")
    variant = variant_of(problem, target, **SMALL | knobs)
    first, second = run_at_both_edges(variant, operands._replace(q_lengths=false, kv_lengths=false), settings)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
