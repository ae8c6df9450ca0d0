import pytest

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.backward.work import divide
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.table import load_table

HOPPER = for_arch("sm_90")._replace(gpu="NVIDIA H200")
TRAINING = {"heads": 16, "kv_heads": 8, "dtype": "bf16", "causal": True, "backward": True}


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        ({"batch": 2, "seq": 4000, "dim": 256}, "cuda_sm90_wide_backward"),
        ({"batch": 1, "seq": 131072, "dim": 256, "window_left": 1023}, "cuda_sm90_backward"),
        ({"batch": 64, "seq": 8192, "dim": 256, "ragged": "packed"}, "cuda_sm90_backward"),
        ({"batch": 8, "seq": 8192, "dim": 512, "ragged": "packed"}, "cuda_sm90_wide_backward"),
        ({"batch": 256, "seq": 32768, "dim": 512, "ragged": "packed"}, "triton_backward"),
    ],
)
def test_calls_with_mostly_empty_panels_go_to_another_family(flags, family):
    pick, *_ = Chooser(load_table("shipped")).choose(Problem.of(**TRAINING | flags), True, HOPPER)
    assert pick.variant.family.name == family


def test_spare_packed_rows_get_no_room_for_each_share():
    problem = Problem.of(
        **TRAINING | {"batch": 1, "heads": 32, "kv_heads": 1, "seq": 256, "dim": 128, "ragged": "packed"}
    )
    family, call = built_in("cuda_sm90_backward"), Call.typical(problem)
    config = family.complete(family.default(problem, HOPPER))
    assert divide(problem.spec, call, config, HOPPER).shares_apart
    assert not divide(problem.spec, call._replace(kv_rows=65536), config, HOPPER).shares_apart
