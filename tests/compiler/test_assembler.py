"""Triton's kernels are assembled by a ptxas whose cubins are right, and load wherever torch does."""

import re
import subprocess
from types import SimpleNamespace

import pytest
from triton import knobs

from tunekit.kernels.build import compilers
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.cache import build, cache_path
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.kernels.triton import private
from tunekit.problem import Problem


@pytest.fixture
def use_cuda(monkeypatch):
    installed = compilers._version

    def forget():
        compilers.is_cuda_12.cache_clear()
        compilers.compiler_version.cache_clear()

    def use(release):
        monkeypatch.setattr(compilers, "_version", lambda name: release if name == "cuda-bindings" else installed(name))
        forget()

    yield use
    forget()


def carry(monkeypatch, usual, for_blackwell):
    monkeypatch.setattr(private, "get_ptxas", lambda arch: SimpleNamespace(version=(usual, for_blackwell)[arch >= 100]))


def small_variant(arch):
    family, problem, target = built_in("triton"), Problem.of(seq=16, dim=16), for_arch(arch)
    return Variant(family, problem.spec, family.default(problem, target), target)


@pytest.mark.parametrize(
    ("carried", "cuda", "chosen"),
    [
        (("12.8", "12.9"), "12.9.4", ["12.8", "12.9", "12.9"]),  # Triton 3.6
        (("12.8", "12.9"), "13.0.3", ["12.8", "12.9", "12.9"]),
        (("12.9", "13.3"), "12.9.4", ["12.9", "12.9", "12.9"]),  # Triton 3.8
        (("12.9", "13.3"), "13.0.3", ["12.9", "12.9", "13.3"]),
        (("12.8", "13.1"), "13.0.3", ["12.8", "13.1", "13.1"]),
    ],
)
def test_the_release_for_ampere_hopper_and_blackwell(monkeypatch, use_cuda, carried, cuda, chosen):
    carry(monkeypatch, *carried)
    use_cuda(cuda)
    assert [private.get_ptxas(private.assembler_for(each)).version for each in (80, 90, 100)] == chosen


def test_a_faulty_release_is_not_used_for_want_of_another(monkeypatch, use_cuda):
    carry(monkeypatch, "12.8", "13.1")
    use_cuda("12.9.4")
    with pytest.raises(BuildError, match="TRITON_PTXAS_PATH"):
        private.assembler_for(90)


@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_cuda_12_gets_cubins_of_its_own(monkeypatch, use_cuda, arch):
    variant = small_variant(arch)
    use_cuda("13.0.3")
    of_cuda_13 = cache_path(variant)
    use_cuda("12.9.4")
    assert cache_path(variant) != of_cuda_13

    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **more: commands.append(command) or run(command, **more))
    assert build(variant).cubins
    (ptxas,) = {command[0] for command in commands if "-o" in command}
    assert "release 12.9" in subprocess.check_output([ptxas, "--version"], text=True)


@pytest.mark.parametrize("family", ["cuda_sm80_decode", "cuda_sm90_paged"])
def test_a_hinted_copy_names_an_aligned_pair_of_uniform_registers(family, tmp_path):
    """ptxas 13.0 can name an odd one, which the card refuses as an illegal instruction."""
    problem, target = Problem.of(batch=4, seq=1, kv_seq=512, dim=128, page=1), for_arch("sm_90")
    binary = build(Variant(built_in(family), problem.spec, built_in(family).default(problem, target), target))
    (tmp_path / "kernel.cubin").write_bytes(binary.cubins["attention"])
    listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", tmp_path / "kernel.cubin"], text=True)
    registers = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", listing)
    assert registers
    assert all(int(number) % 2 == 0 for number in registers)
