"""With no GPU, each family's default compiles, fits, and takes the parameters that its launch passes."""

import re
import subprocess
from pathlib import Path

import pytest

from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in, supporting
from tunekit.kernels.target import ARCHITECTURES, for_arch
from tunekit.kernels.triton.private import cuobjdump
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


@pytest.mark.parametrize("name", ["cuda_sm90", "cuda_sm80"])
def test_no_comparison_is_fused_into_a_clamp(name, tmp_path):
    """ptxas gets that instruction's predicate wrong: see `clamp` in the templates."""
    problem, target = Problem.of(seq=260, dim=64, causal=True, mask="additive"), for_arch("sm_90")
    family = built_in(name)
    binary = build(Variant(family, problem.spec, family.default(problem, target), target))
    (tmp_path / "kernel.cubin").write_bytes(binary.cubins["attention"])
    disassembler = Path(cuobjdump()).with_name("nvdisasm")
    code = subprocess.run([disassembler, tmp_path / "kernel.cubin"], capture_output=True, text=True, check=True).stdout
    assert "MNMX" in code
    assert not re.search(r"MNMX\S*\.RELU R\d+, P\d", code)
