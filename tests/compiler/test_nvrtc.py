"""The CUDA families with whichever NVRTC is installed. CI also runs this file with 12.8, where there is no torch."""

import pytest

from tunekit.kernels.build.cache import build
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.build.nvrtc import loaded_version
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem

PROBLEMS = {
    "prefill": Problem.of(seq=1024, dim=64, causal=True),
    "decode": Problem.of(batch=1, heads=32, kv_heads=8, seq=1, kv_seq=4096, dim=128, dtype="bf16", ragged="padded"),
    "masked": Problem.of(seq=512, dim=64, mask="bool"),
    "paged": Problem.of(batch=8, seq=1, kv_seq=2048, dim=64, page=16),
    "wide": Problem.of(seq=1024, dim=512, causal=True),
    "latent": Problem.of(heads=128, kv_heads=1, seq=1, kv_seq=2048, dim=576, v_dim=512, page=64, latent=True),
    "backward": Problem.of(seq=1024, dim=64, backward=True),
}
ARCHS = {"cuda_sm80": "sm_80"}  # the rest are Hopper's
CASES = [
    pytest.param(family, problem, target, id=f"{family.name}-{name}")
    for family in map(built_in, BUILT_IN)
    for target in [for_arch(ARCHS.get(family.name, "sm_90"))]
    for name, problem in PROBLEMS.items()
    if family.language == "cuda" and not family.why_unsupported(problem.spec, target)
]


def test_the_compiler_that_names_the_cache_is_the_one_that_loads():
    assert compiler_version("cuda").startswith("nvrtc {}.{}.".format(*loaded_version()))


@pytest.mark.parametrize(("family", "problem", "target"), CASES)
def test_the_default_builds_cleanly(family, problem, target, monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path))
    variant = Variant(family, problem.spec, family.default(problem, target), target)
    binary = build(variant)
    check_layout(binary, family.launch(variant, binary, Call.typical(problem)))
    assert (binary.flaw, binary.compiler) == (None, compiler_version("cuda"))
