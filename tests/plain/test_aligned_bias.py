"""Which biases the Hopper kernels copy into aligned rows."""

from types import SimpleNamespace

import pytest

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.sm90.aligned_bias import launch_with_copy
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Launch
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem


def copy_of(seq, mask_axes="hqk", **flags):
    problem = Problem.of(
        batch=8, heads=12, seq=seq, dim=64, dtype="bf16", mask="additive", mask_axes=mask_axes, **flags
    )
    strides_given = []

    def launch_nothing(variant, binary, call):
        strides_given.append(call.mask_strides)
        return Launch([])

    variant = Variant(SimpleNamespace(launch=launch_nothing), problem.spec, {}, for_arch("sm_90"))
    launch = launch_with_copy(variant, None, Call.typical(problem))
    return None if launch is None else SimpleNamespace(strides=strides_given[0], bytes=launch.workspace_bytes)


def test_a_copy_holds_a_shared_bias_once_in_rows_of_whole_cache_lines():
    copy = copy_of(577)
    assert copy.strides == (0, 577 * 640, 640, 1)
    assert copy.bytes == 2 * 12 * 577 * 640


def test_a_bias_that_is_aligned_or_has_one_row_is_not_copied():
    assert copy_of(576) is None
    assert copy_of(577, "bk") is None


@pytest.mark.parametrize(("seq", "mask_axes"), [(49, "hqk"), (701, "bhqk")], ids=["fits L1", "is read once"])
def test_only_the_backward_pass_copies_a_bias_that(seq, mask_axes):
    assert copy_of(seq, mask_axes) is None
    assert copy_of(seq, mask_axes, backward=True) is not None


def test_a_copy_never_takes_more_than_a_quarter_of_a_gibibyte():
    assert copy_of(3001).bytes <= 2**28
    assert copy_of(4001) is None
