"""How the Hopper backward pass divides a call whose config leaves that to the call."""

import math

import pytest

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.backward.work import divide
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem

FAMILY = built_in("cuda_sm90_backward")
HOPPER = for_arch("sm_90")


def work(knobs=None, **flags):
    problem = Problem.of(dim=128, backward=True, **flags)
    config = FAMILY.complete(FAMILY.default(problem, HOPPER) | (knobs or {}))
    return divide(problem.spec, Call.typical(problem), config, HOPPER)


def test_many_short_sequences_keep_a_group_in_one_item():
    assert work(batch=102, heads=96, kv_heads=8, seq=105, causal=True).parts == 1


def test_a_few_keys_for_many_queries_are_shared_until_the_card_is_busy():
    cross = work(batch=1, heads=8, seq=8192, kv_seq=77)
    assert 8 * cross.query_splits >= HOPPER.sms // 2


def test_a_prime_group_is_folded_unevenly():
    falcon = work(batch=13, heads=71, kv_heads=1, seq=316, causal=True)
    assert 1 < falcon.fold < 71
    assert (falcon.head_parts - 1) * falcon.fold < 71 <= falcon.head_parts * falcon.fold


@pytest.mark.parametrize(("group", "fold"), [(8, 2), (1, 1)])
def test_a_config_that_names_a_fold_gets_it_as_far_as_the_group_goes(group, fold):
    assert work({"fold_heads": 2}, batch=64, heads=4 * group, kv_heads=4, seq=256).fold == fold


@pytest.mark.parametrize("seq", [1, 63, 200, 5000])
@pytest.mark.parametrize("group", [1, 3, 48])
def test_no_split_lacks_queries_and_no_section_is_empty(seq, group):
    divided = work(batch=3, heads=2 * group, kv_heads=2, seq=seq, kv_seq=100)
    assert 1 <= divided.query_splits <= math.ceil(seq / 64)
    assert 1 <= divided.section <= 3 * 2 * divided.parts


def test_only_a_small_calls_shares_lie_apart():
    assert work(batch=1, heads=32, kv_heads=1, seq=256, causal=True).shares_apart
    assert not work({"fold_heads": 1}, batch=1, heads=32, kv_heads=1, seq=8192, causal=True).shares_apart


def test_shares_that_lie_apart_start_no_second_wave_of_a_few_items():
    falcon = work(batch=1, heads=71, kv_heads=1, seq=200, causal=True)
    assert falcon.shares_apart and 2 * falcon.parts <= HOPPER.sms
