"""What Triton's interpreter cannot show: faults of its compiler."""

import pytest

from tests.support.contract import Kernel


@pytest.mark.parametrize("separate_loops", [True, False])
@pytest.mark.parametrize(("dim", "v_dim", "v_splits"), [(72, 8, 1), (128, 32, 1), (64, 64, 2), (32, 128, 1)])
def test_tiles_of_two_swizzles_may_share_an_address(dim, v_dim, v_splits, separate_loops):
    """With one stage, V takes K's place in shared memory. ptxas 12.8 then lost the base of V's descriptors."""
    kernel = Kernel("triton", "cuda")
    knobs = {"block_m": 128, "block_n": 64, "warps": 4, "stages": 1, "separate_loops": separate_loops}
    kernel.check(*kernel.inputs(heads=2, seq=333, dim=dim, v_dim=v_dim), v_splits=v_splits, **knobs)
