"""Triton's compiler and interpreter, as tunekit drives them."""

import contextlib
import inspect
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton
import triton.language as tl

from tests.support.contract import Kernel
from tunekit.kernels.build.binary import RejectedError
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Pointer
from tunekit.kernels.target import ARCHITECTURES, INTERPRETER
from tunekit.kernels.triton.forward import FAMILY
from tunekit.problem import Problem
from tunekit.tuning.search.candidates import Candidates
from tunekit.tuning.search.space import load_space

SMALL = {"block_m": 16, "block_n": 16, "stages": 2}


def compiled(arch, knobs, **flags):
    problem, target = Problem.of(**flags), ARCHITECTURES[arch]
    variant = Variant(FAMILY, problem.spec, {**FAMILY.default(problem, target), **knobs}, target)
    assert FAMILY.why_not(variant.spec, variant.config, target) is None
    binary = build(variant)
    launch = FAMILY.launch(variant, binary, Call.typical(problem))
    check_layout(binary, launch)
    return binary, launch


def test_with_one_loop_a_bias_takes_no_shared_memory_from_the_stages():
    knobs = {"block_m": 64, "block_n": 64, "warps": 4, "stages": 3, "separate_loops": False}
    binary, _ = compiled("sm_86", knobs, seq=1024, dim=128, mask="additive")
    assert binary.shared_bytes <= ARCHITECTURES["sm_86"].shared_per_block


def test_descriptors_get_scratch_memory_beyond_the_partial_results():
    knobs = {**SMALL, "loads": "descriptor", "split_keys": 1}
    features = {"qk_dtype": "int8", "ragged": "packed", "window_left": 99, "alibi": True, "softcap": 30.0}
    binary, launch = compiled("sm_90", knobs, batch=1, heads=3, seq=1, kv_seq=512, dim=32, **features)
    attention, merge, _ = launch.steps
    scratch, profile = attention.arguments[-2:]
    assert scratch.tensor == "workspace" and scratch.offset % 128 == 0
    assert scratch.offset >= attention.grid[0] * (32 + 4) * 4
    assert launch.workspace_bytes == scratch.offset + attention.grid[0] * 2 * 128  # a descriptor for K, one for V
    assert [profile, *merge.arguments[-2:]] == [Pointer(None)] * 3
    assert (attention.threads, attention.shared_bytes) == (128, binary.shared_bytes)


def test_the_largest_spec_fits_the_smallest_card():
    binary, _ = compiled("sm_86", {}, seq=16, dim=512, mask="additive", qk_dtype="e4m3")
    assert 0 < binary.shared_bytes <= 99 * 1024


def test_too_much_shared_memory_is_a_rejection():
    with pytest.raises(RejectedError, match=r"needs \d+ bytes of shared memory; sm_86 has 101376"):
        compiled(
            "sm_86", {"block_m": 64, "block_n": 64, "stages": 2, "separate_loops": False}, seq=64, dim=512, v_dim=16
        )


def test_loads_are_pipelined():
    """Without the alignment hints Triton keeps no stages, and the kernel is right but several times slower."""
    binary, _ = compiled("sm_80", {}, seq=1024, dim=64, causal=True)
    assert binary.shared_bytes >= 2 * 64 * (64 + 64) * 2


def test_compiling_and_interpreting_share_a_process():
    def language():
        owners = (tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, triton.JITFunction)
        members = {(owner, name): inspect.getattr_static(owner, name) for owner in owners for name in dir(owner)}
        return {key: member for key, member in members.items() if callable(member) or isinstance(member, property)}

    kernel, before = Kernel("triton", "cpu"), language()
    with ThreadPoolExecutor() as pool:
        building = pool.submit(compiled, "sm_80", SMALL, seq=16, dim=16)
        kernel.check(*kernel.inputs(seq=130))
        while not building.done():
            kernel.check(*kernel.inputs(seq=3))
    assert building.result()[0].cubins
    assert language() == before


def test_the_interpreter_searches_only_a_few_tile_sizes():
    problem = Problem.of(batch=1, heads=1, seq=1024, dim=64)
    configs, default = list(Candidates(load_space(FAMILY), problem, INTERPRETER)), FAMILY.default(problem, INTERPRETER)
    assert default in configs and 4 <= len(configs) <= 8
    assert {name for config in configs for name in config if config[name] != default[name]} == {"block_m", "block_n"}


def test_a_grid_has_one_axis():
    problem = Problem.of(batch=65536, heads=8, seq=4, dim=64)
    variant = Variant(FAMILY, problem.spec, FAMILY.default(problem, INTERPRETER), INTERPRETER)
    (step,) = FAMILY.launch(variant, build(variant), Call.typical(problem)).steps
    assert step.grid[0] == math.prod(step.grid) == 65536 * 8


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_configs_drawn_from_the_space(seed):
    kernel = Kernel("triton", "cuda")
    flags = {"heads": 4, "kv_heads": 2, "seq": 333, "kv_seq": 592, "dim": (64, 72, 128)[seed % 3]}
    flags |= {"causal": seed % 2 == 0, "align": "bottom_right", "mask": "bool" if seed >= 8 else None}
    candidates = Candidates(load_space(FAMILY), Problem.of(batch=1, **flags), kernel.target)
    for config in candidates.sample(8, random.Random(seed)):
        with contextlib.suppress(RejectedError):  # only the compiler can tell that it does not fit
            kernel.check(*kernel.inputs("peaked", **flags), **config)
            return
    pytest.fail("none of the configs fits the card")
