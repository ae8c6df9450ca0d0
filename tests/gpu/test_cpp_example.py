import subprocess

import pytest
import torch

from tests.support.cpp import build_example, needs_nvcc, variant_of
from tunekit.kernels.registry import built_in
from tunekit.problem import Problem
from tunekit.runtime.launch.driver import target_of

# batch, heads, kv_heads, seq, kv_seq: several tiles; decoding; no keys
SIZES = [(3, 4, 2, 200, 777), (2, 8, 1, 1, 5000), (2, 3, 3, 5, 0)]


@needs_nvcc
@pytest.mark.parametrize("family", ["cuda_sm90", "cuda_sm80"])
@pytest.mark.parametrize(
    ("flags", "knobs"),
    [
        pytest.param({}, {"split_keys": 0}, id="dense"),
        pytest.param(
            {"causal": True, "ragged": "padded", "dtype": "bf16"}, {"split_keys": 1, "pack_heads": True}, id="split"
        ),
    ],
)
def test_a_cpp_program_matches_the_reference(tmp_path, family, flags, knobs):
    target = target_of(torch.device("cuda"))
    if reason := built_in(family).why_unsupported(Problem.of(seq=1, dim=64, **flags).spec, target):
        pytest.skip(reason)
    program = build_example(variant_of(family, target, flags, **knobs), tmp_path)

    split = False
    for sizes in SIZES:
        result = subprocess.run([program, *map(str, sizes)], capture_output=True, text=True, timeout=60)
        rows = sizes[0] * sizes[1] * sizes[3]
        assert result.returncode == 0, (sizes, result.stdout, result.stderr)
        assert result.stdout.startswith(f"{rows} of {rows} rows match")
        split |= "with 0 bytes" not in result.stdout
    assert split == bool(knobs["split_keys"])
