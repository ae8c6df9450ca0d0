"""With no GPU, each family's default compiles, fits, and takes the parameters that its launch passes."""

import pytest

from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import supporting
from tunekit.kernels.target import ARCHITECTURES
from tunekit.problem import Problem

PROBLEM = Problem.of(seq=1024, dim=64, causal=True)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        pytest.param(family, target, id=f"{family.name}-{target.arch}")
        for target in ARCHITECTURES.values()
        for family in supporting(PROBLEM.spec, target)
    ],
)
def test_the_default_compiles_for_each_architecture(family, target):
    variant = Variant(family, PROBLEM.spec, family.default(PROBLEM, target), target)
    binary = build(variant)
    launch = family.launch(variant, binary, Call.typical(PROBLEM))
    check_layout(binary, launch)
    assert binary.flaw is None and 0 < binary.registers <= 255
    assert all(step.shared_bytes <= target.shared_per_block for step in launch.steps)
