"""How `triton_backward` divides a call, and when it copies a bias."""

from types import SimpleNamespace

import pytest

from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Pointer
from tunekit.kernels.target import for_arch
from tunekit.kernels.triton.backward import FAMILY
from tunekit.problem import Problem

CARD = for_arch("sm_80")._replace(sms=100)
BINARY = SimpleNamespace(cubins={}, registers=255, shared_bytes=0)  # two blocks of it fit on an SM


def launch_of(flags, **changes):
    problem = Problem.of(dim=128, backward=True, **flags)
    config = FAMILY.at_other_sizes(FAMILY.default(problem, CARD)) | {"split_queries": 1}
    return FAMILY.launch(Variant(FAMILY, problem.spec, config, CARD), BINARY, Call.typical(problem)._replace(**changes))


@pytest.mark.parametrize(
    ("strides", "is_copied"),
    [
        ((0, 72 * 70, 72, 1), False),
        ((0, 0, 0, 1), False),
        ((0, 70 * 70, 70, 1), True),
        ((0, 1, 4 * 70, 4), True),  # T5's, whose heads lie innermost
        ((0, 140, 1, 1), False),  # a view of one value for each distance
        ((0, 70, 1, 0), False),
    ],
)
def test_a_bias_is_copied_where_its_rows_are_unaligned_and_do_not_overlap(strides, is_copied):
    first, *others = launch_of({"heads": 4, "seq": 70, "mask": "additive"}, mask_strides=strides).steps
    assert (first.kernel == "align_bias") == is_copied
    assert Pointer("mask") in first.arguments
    assert all((Pointer("mask") in step.arguments) != is_copied for step in others)


@pytest.mark.parametrize(("batch", "heads", "programs"), [(5, 71, 180), (50, 6, 200), (100, 6, 200), (5, 2, 80)])
def test_few_tiles_of_keys_are_divided_by_heads_and_queries_to_fill_the_card(batch, heads, programs):
    steps = launch_of({"batch": batch, "heads": heads, "kv_heads": 1, "seq": 128}).steps
    assert next(step.grid[0] for step in steps if step.kernel == "key_gradients") == programs


def test_a_space_that_leaves_slice_columns_to_the_default_may_still_sum_atomically():
    problem, card = Problem.of(seq=1024, dim=512, backward=True), for_arch("sm_86")
    default = FAMILY.default(problem, card)
    assert FAMILY.constants(problem.spec, default, card)["slice_columns"]
    atomic = default | {"dq": "atomic"}
    assert FAMILY.why_not(problem.spec, atomic, card) is None
    assert not FAMILY.constants(problem.spec, atomic, card)["slice_columns"]


def test_a_search_tries_splitting_the_heads_of_one_block_of_queries():
    problem = Problem.of(batch=2, heads=32, kv_heads=1, seq=32, kv_seq=128, dim=128, backward=True)
    default = FAMILY.default(problem, CARD)
    assert default["split_queries"] and not list(FAMILY.redundancies(problem, default, CARD))
