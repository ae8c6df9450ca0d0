import contextlib
import random

import pytest

from tunekit.kernels.build.binary import Binary, BuildError, RejectedError
from tunekit.kernels.build.cache import build, cache_path, cached
from tunekit.kernels.build.cubin import check_layout, parameter_sizes
from tunekit.kernels.call import Call
from tunekit.kernels.cuda.sm90.forward.family import FAMILY
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Launch
from tunekit.kernels.target import for_arch, target_at
from tunekit.problem import Problem
from tunekit.tuning.search.space import load_space

HOPPER = for_arch("sm_90")
PROBLEMS = [
    {"dim": 64},
    {"dim": 64, "causal": True, "dtype": "bf16", "kv_seq": 900, "align": "bottom_right"},
    {"dim": 72, "v_dim": 128, "window_left": 150, "window_right": 20, "alibi": True},
    {"dim": 40, "v_dim": 152, "ragged": "packed"},
    {"dim": 128, "ragged": "packed", "causal": True, "softcap": 20},
    {"dim": 128, "ragged": "padded", "qk_dtype": "int8", "seq": 3, "kv_seq": 2000},
    {"dim": 96, "causal": True, "qk_dtype": "int8", "seq": 1100},
    {"dim": 256, "v_dim": 320, "qk_dtype": "e4m3", "dtype": "bf16"},
]


@pytest.fixture
def hopper():
    if target_at(0).arch != "sm_90":
        pytest.skip("needs a Hopper GPU")


def default_variant(**knobs):
    problem = Problem.of(seq=1024, dim=64)
    return Variant(FAMILY, problem.spec, FAMILY.default(problem, HOPPER) | knobs, HOPPER), Call.typical(problem)


def any_valid_variant(problem, seed):
    """Redundant ones too: a table may hand any valid config to any call of its spec."""
    rng, values = random.Random(seed), load_space(FAMILY).values
    while True:
        config = {knob: rng.choice(choices) for knob, choices in values.items()}
        if not FAMILY.why_not(problem.spec, config, HOPPER):
            variant = Variant(FAMILY, problem.spec, config, HOPPER)
            with contextlib.suppress(RejectedError):  # the rules know only a lower bound on the registers
                build(variant)
                return variant


@pytest.mark.parametrize("overlap", ["none", "softmax"])
@pytest.mark.parametrize("rescale", ["lazy", "optimistic"])
def test_the_main_loop_neither_spills_nor_serialises_its_matmuls(overlap, rescale):
    variant, _ = default_variant(block_m=192, overlap=overlap, rescale=rescale)
    binary = build(variant)
    assert (binary.flaw, binary.registers) == (None, 128)


def test_run_time_knobs_share_a_binary_and_compiled_ones_do_not():
    plain = default_variant()[0].source_hash
    assert default_variant(tile_order="paired", early_launch=False)[0].source_hash == plain
    assert default_variant(stages=2)[0].source_hash != plain


@pytest.mark.parametrize(
    ("flags", "lead"),
    [
        ({"seq": 1024}, 128),
        ({"seq": 1025}, 64),
        ({"seq": 1100}, 0),
        ({"seq": 1024, "kv_heads": 3}, 32),  # in queries, each of four rows
        ({"seq": 60}, 0),
        ({"seq": 1024, "ragged": "padded"}, 0),
    ],
)
def test_a_causal_strip_starts_early_by_its_idle_warpgroups(flags, lead):
    problem = Problem.of(dim=64, causal=True, **flags)
    config = {**FAMILY.default(problem, HOPPER), "block_m": 192, "block_n": 64}
    variant = Variant(FAMILY, problem.spec, config, HOPPER)
    step = FAMILY.launch(variant, Binary({}, ""), Call.typical(problem)).steps[0]
    assert step.arguments[-1].values[-1] == lead


def test_a_launch_that_differs_from_the_cubin_is_refused():
    variant, call = default_variant()
    binary = build(variant)
    (step,) = FAMILY.launch(variant, binary, call).steps
    assert parameter_sizes(binary.cubins["attention"], "attention")[:4] == [128] * 4
    with pytest.raises(BuildError, match="but the launcher passes"):
        check_layout(binary, Launch([step._replace(arguments=step.arguments[1:])]))


def test_a_damaged_cached_binary_is_named_and_not_used(tmp_path, monkeypatch):
    variant, _ = default_variant()
    whole = build(variant).to_bytes()
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path))
    cache_path(variant).parent.mkdir()
    cache_path(variant).write_bytes(whole)
    assert cached(variant) == Binary.from_bytes(whole)
    cache_path(variant).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.warns(UserWarning, match=f"damaged binary .*{variant.source_hash}"):
        assert cached(variant) is None


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("flags", PROBLEMS, ids=str)
def test_any_valid_config_is_right(hopper, flags, seed):
    from tests.support.checks import assert_right
    from tunekit.runtime.inputs.operands import describe
    from tunekit.runtime.launch.launcher import make_plan
    from tunekit.tuning.check.inputs import make_inputs

    problem = Problem.of(**{"batch": 7, "heads": 12, "kv_heads": 2, "seq": 601} | flags)
    operands, settings = make_inputs(problem, "cuda", "peaked", seed)
    settings = settings._replace(return_lse=True)
    plan = make_plan(any_valid_variant(problem, seed), describe(operands, settings).call, operands.q.device)
    assert_right(plan(*operands), operands, settings)


@pytest.mark.gpu
@pytest.mark.parametrize("rescale", ["always", "lazy", "optimistic"])
def test_sums_from_the_matmul_do_not_fall_short_over_many_keys(hopper, rescale):
    from tunekit.runtime.inputs.operands import describe
    from tunekit.runtime.launch.launcher import make_plan
    from tunekit.tuning.check.inputs import make_inputs
    from tunekit.tuning.check.reference import reference

    operands, settings = make_inputs(Problem.of(batch=1, heads=1, seq=64, kv_seq=2**18, dim=64), "cuda")
    settings = settings._replace(return_lse=True)
    variant, _ = default_variant(sum_in_matmul=True, rescale=rescale)
    _, lse = make_plan(variant, describe(operands, settings).call, operands.q.device)(*operands)
    assert (lse - reference(operands, settings).lse).abs().max() < 2.5e-4


@pytest.mark.gpu
@pytest.mark.parametrize("split_keys", [0, 1])
@pytest.mark.parametrize("block_m", [128, 256])
@pytest.mark.parametrize("flags", [{}, {"ragged": "padded"}, {"ragged": "packed"}, {"window_left": 200}], ids=str)
def test_pairs_of_causal_tiles_cover_each_row_once(flags, block_m, split_keys):
    from tests.support.contract import Kernel

    kernel, rng = Kernel("cuda_sm90", "cuda"), random.Random(block_m)
    kernel.target = kernel.target._replace(l2_bytes=2**16)  # or these sizes would seldom be dealt in pairs
    knobs = {"block_m": block_m, "block_n": 64, "split_keys": split_keys, "pack_heads": True, "overlap": "none"}
    for _ in range(12):
        seq, kv_heads = rng.randint(1, 1500), rng.choice((1, 3, 7))
        sizes = {"seq": seq, "kv_seq": rng.choice((seq, rng.randint(1, 1500))), "batch": rng.randint(5, 41)}
        sizes |= {"heads": kv_heads * rng.choice((3, 4)), "kv_heads": kv_heads}
        inputs = kernel.inputs(causal=True, align=rng.choice(("top_left", "bottom_right")), **sizes, **flags)
        kernel.check(*inputs, **knobs, tile_order="paired")
