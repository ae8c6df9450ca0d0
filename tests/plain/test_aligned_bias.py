"""Which biases the Hopper kernels copy into aligned rows."""

from types import SimpleNamespace

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.sm90.aligned_bias import launch_with_copy, needs_copy
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Launch
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem


def biased(seq, **flags):
    problem = Problem.of(**{"batch": 8, "heads": 12, "mask_axes": "hqk"} | flags, seq=seq, dim=64, mask="additive")
    return problem.spec, Call.typical(problem)


def copy_of(seq):
    strides_given = []

    def launch_nothing(variant, binary, call):
        strides_given.append(call.mask_strides)
        return Launch([])

    spec, call = biased(seq)
    variant = Variant(SimpleNamespace(launch=launch_nothing), spec, {}, for_arch("sm_90"))
    launch = launch_with_copy(variant, None, call)
    return None if launch is None else SimpleNamespace(strides=strides_given[0], bytes=launch.workspace_bytes)


def test_a_copy_holds_a_shared_bias_once_in_rows_of_whole_cache_lines():
    copy = copy_of(577)
    assert copy.strides == (0, 577 * 640, 640, 1)
    assert copy.bytes == 2 * 12 * 577 * 640


def test_a_copy_never_takes_more_than_a_quarter_of_a_gibibyte():
    assert copy_of(3001).bytes <= 2**28
    assert copy_of(4001) is None


def test_a_bias_that_is_aligned_or_has_one_row_needs_no_copy():
    assert needs_copy(*biased(577))
    assert not needs_copy(*biased(576))
    assert not needs_copy(*biased(577, mask_axes="bk"))


def test_only_the_backward_pass_copies_a_bias_that_fits_l1():
    assert not needs_copy(*biased(49))
    assert needs_copy(*biased(49, backward=True))


def test_warps_that_can_are_left_a_bias_that_few_heads_share():
    assert needs_copy(*biased(701, batch=2), warps_can_copy=False)
    assert not needs_copy(*biased(701, batch=2), warps_can_copy=True)
    assert not needs_copy(*biased(701, mask_axes="bhqk"), warps_can_copy=True)
    assert needs_copy(*biased(701), warps_can_copy=True)
