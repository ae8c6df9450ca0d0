"""What is cuda_sm80's own: its knobs, rules, defaults and pipelines. The contract suite covers its features."""

import itertools

import pytest

from tests.support.contract import Kernel, named
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout, sections_of
from tunekit.kernels.call import Call
from tunekit.kernels.cuda.sm80.forward.family import FAMILY
from tunekit.kernels.family import Variant
from tunekit.kernels.target import ARCHITECTURES, INTERPRETER
from tunekit.problem import Problem
from tunekit.tuning.search.candidates import Candidates
from tunekit.tuning.search.space import load_space

A10, H100 = ARCHITECTURES["sm_86"], ARCHITECTURES["sm_90"]
SMALL = {"block_m": 64, "block_n": 32, "warps": 4, "stages": 2}
OF_A_BIAS = {"bias_stages", "plan_bias"}
OTHER_VALUES = {
    "block_m": 128,
    "block_n": 64,
    "warps": 2,
    "stages": 3,
    "share_kv": True,
    "prefetch": False,
    "async_copy": False,
    "q_in_registers": False,
    "k_fragments": "all",
    "stop_at_diagonal": False,
    "mask_edges_only": False,
    "longest_first": False,
    "rescale": "optimistic",
    "pack_heads": True,
    "split_keys": 1,
    "v_splits": 2,
}


def variant_of(knobs, target=A10, **flags):
    problem = Problem.of(**{"seq": 1024, "dim": 64} | flags)
    return Variant(FAMILY, problem.spec, {**FAMILY.default(problem, target), **knobs}, target)


def machine_code(knobs, **flags):
    """Only the instructions: whole cubins differ whenever their sources do."""
    cubin = build(variant_of(SMALL | knobs, causal=True, **flags)).cubins["attention"]
    return sections_of(cubin)[".text.attention"]


@pytest.mark.parametrize("name", [knob.name for knob in FAMILY.knobs if knob.name not in OF_A_BIAS])
def test_each_knob_changes_the_machine_code(name):
    assert machine_code({name: OTHER_VALUES[name]}) != machine_code({})


def test_a_buffer_for_the_bias_changes_the_machine_code():
    assert machine_code({"bias_stages": 0}, mask="additive") != machine_code({"bias_stages": 1}, mask="additive")


def test_even_shared_stages_are_the_same_code_as_half_as_many_unshared():
    assert machine_code({"stages": 4, "share_kv": True}) == machine_code({"stages": 2})


def test_causal_knobs_share_one_binary_where_they_cannot_matter():
    off = dict.fromkeys(("stop_at_diagonal", "mask_edges_only", "longest_first"), False)
    assert variant_of(off).source_hash == variant_of({}).source_hash
    window = {"causal": True, "window_left": 100}
    assert variant_of({"stop_at_diagonal": False}, **window).source_hash == variant_of({}, **window).source_hash


@pytest.mark.parametrize(("share_kv", "kilobytes"), [(False, 96), (True, 48)])
def test_sharing_halves_the_memory_of_k_and_v(share_kv, kilobytes):
    knobs = {"block_m": 64, "block_n": 128, "stages": 3, "share_kv": share_kv}
    assert variant_of(knobs).constants["shared_bytes"] == kilobytes * 1024


def test_a_shared_size_that_is_not_the_kernels_does_not_compile():
    variant = variant_of(SMALL)
    variant.constants["shared_bytes"] -= 16
    with pytest.raises(BuildError, match="static assertion"):
        build(variant)


@pytest.mark.parametrize(
    ("flags", "knobs", "reason"),
    [
        ({}, {"block_m": 64, "warps": 8}, "16 rows for each warp"),
        ({"v_dim": 16}, {"v_splits": 3}, "no columns"),
        ({"dim": 256}, {"block_m": 256, "warps": 4}, "registers"),
        ({}, {"block_n": 128, "stages": 4}, "needs 128 KB of shared memory; a block has 99 KB"),
        ({"qk_dtype": "int8"}, {}, "does not support qk_dtype"),
    ],
)
def test_what_cannot_work_has_a_reason(flags, knobs, reason):
    variant = variant_of(knobs, **flags)
    assert reason in FAMILY.why_not(variant.spec, variant.config, A10)


@pytest.mark.parametrize("target", [INTERPRETER, A10._replace(arch="sm_75")], ids=lambda target: target.arch)
def test_it_needs_ampere(target):
    assert "sm_80 or later" in next(FAMILY.unsupported(Problem.of(seq=8, dim=64).spec, target))


@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_default_fits_every_head_dim_and_is_a_candidate(target):
    for dim, seq, kv_heads in itertools.product(range(8, 513, 8), (1, 50, 4096), (2, 12)):
        for v_dim in (8, dim, 512):
            problem = Problem.of(seq=seq, kv_seq=4096, dim=dim, v_dim=v_dim, kv_heads=kv_heads, batch=2)
            config = FAMILY.default(problem, target)
            assert FAMILY.why_not(problem.spec, config, target) is None, problem
            assert not list(FAMILY.redundancies(problem, config, target)), problem


@pytest.mark.parametrize(
    "flags",
    [
        {"dim": 72},
        {"dim": 128, "dtype": "bf16", "causal": True},
        {"dim": 512},
        {"dim": 128, "seq": 1, "kv_seq": 8192, "kv_heads": 3, "ragged": "padded"},
        {"dim": 40, "window_left": 99, "alibi": True, "softcap": 30, "ragged": "packed"},
    ],
    ids=named,
)
def test_defaults_for_a_small_card_compile_without_spilling(flags):
    variant = variant_of({}, **flags)
    binary = build(variant)
    check_layout(binary, FAMILY.launch(variant, binary, Call.typical(Problem.of(**{"seq": 1024} | flags))))
    assert binary.flaw is None


def test_the_search_tries_every_value_that_can_matter_and_stays_small():
    space = load_space(FAMILY)
    configs = list(Candidates(space, Problem.of(seq=1024, dim=64, causal=True), H100))
    assert len(configs) < 600
    assert {(32, 128), (64, 64), (128, 128), (256, 64)} <= {(each["block_m"], each["block_n"]) for each in configs}
    configs += Candidates(space, Problem.of(seq=32, dim=64), H100)
    for name in space.values.keys() - {"pack_heads", "split_keys", "v_splits", *OF_A_BIAS}:
        assert {config[name] for config in configs} == set(space.values[name])


@pytest.mark.gpu
@pytest.mark.parametrize("async_copy", [True, False])
@pytest.mark.parametrize("prefetch", [True, False])
@pytest.mark.parametrize(("stages", "share_kv"), [(1, True), (1, False), (3, True), (2, False), (3, False), (4, False)])
def test_every_pipeline_is_right(stages, share_kv, prefetch, async_copy):
    kernel = Kernel("cuda_sm80", "cuda")
    knobs = SMALL | {"stages": stages, "share_kv": share_kv, "prefetch": prefetch, "async_copy": async_copy}
    for keys in (20, 333):
        inputs = kernel.inputs("peaked", seq=150, kv_seq=keys, dim=72, v_dim=96, causal=True, align="bottom_right")
        kernel.check(*inputs, **knobs | {"split_keys": 0})


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHER_VALUES)
def test_each_knob_leaves_the_result_right(name):
    kernel = Kernel("cuda_sm80", "cuda")
    inputs = kernel.inputs("peaked", seq=600, heads=3, kv_heads=1, causal=True)
    kernel.check(*inputs, **SMALL | {"split_keys": 0, name: OTHER_VALUES[name]})
