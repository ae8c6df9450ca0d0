"""What every family promises with no compiler and no GPU."""

import itertools

import pytest

from tunekit.kernels.family import API_VERSION
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import ARCHITECTURES, INTERPRETER
from tunekit.problem import Problem
from tunekit.tuning.search.space import load_space

DIMS = [(8, 8), (40, 40), (64, 64), (72, 72), (128, 128), (192, 128), (256, 256), (264, 264), (16, 512), (512, 512)]
SIZES = [
    {"seq": 4096},
    {"seq": 77, "batch": 1, "heads": 1},
    {"seq": 1, "kv_seq": 32768, "batch": 1, "heads": 32, "kv_heads": 8},
]
FEATURES = [
    {},
    {"causal": True, "dtype": "bf16"},
    {"ragged": "packed", "window_left": 100, "alibi": True, "softcap": 30.0},
    {"qk_dtype": "int8", "ragged": "padded"},
    {"qk_dtype": "e4m3", "causal": True},
    {"qk_dtype": "e4m3", "mask": "additive"},
    {"mask": "additive"},
    {"mask": "bool"},
    {"page": 16, "causal": True},
    {"page": 1, "window_left": 100, "sinks": True},
    {"page": 16, "causal": True, "kv_dtype": "e4m3"},
    {"page": 256, "dtype": "bf16", "softcap": 30.0},
]
PROBLEMS = [
    Problem.of(dim=dim, v_dim=v_dim, **sizes, **features)
    for (dim, v_dim), sizes, features in itertools.product(DIMS, SIZES, FEATURES)
    if dim % 16 == 0 or features.keys().isdisjoint({"qk_dtype", "kv_dtype"})
]
PROBLEMS += [
    Problem.of(dim=v_dim + 64, v_dim=v_dim, latent=True, **sizes, **features)
    for v_dim, sizes, features in itertools.product((256, 512), SIZES, FEATURES)
    if "page" in features and "kv_dtype" not in features
]
BACKWARD_PROBLEMS = [
    Problem.of(**problem.flags() | {"backward": True, "deterministic": deterministic})
    for problem, deterministic in itertools.product(PROBLEMS, (False, True))
    if not problem.qk_dtype and not problem.paged
]
TARGETS = [*ARCHITECTURES.values(), INTERPRETER]


@pytest.fixture(params=BUILT_IN)
def family(request):
    return built_in(request.param)


def test_a_family_states_its_name_and_version(family):
    assert built_in(family.name) is family and family.api_version == API_VERSION


def test_the_search_space_gives_legal_values_for_known_knobs(family):
    knobs, values = {knob.name: knob for knob in family.knobs}, load_space(family).values
    assert values
    for name, choices in values.items():
        assert choices and set(choices) <= set(knobs[name].values)


def test_the_default_is_valid_wherever_the_family_serves(family):
    served = 0
    for problem, target in itertools.product(PROBLEMS + BACKWARD_PROBLEMS, TARGETS):
        if not family.why_unsupported(problem.spec, target):
            config = family.default(problem, target)
            assert family.complete(config) == config
            assert family.why_not(problem.spec, config, target) is None, f"{problem} on {target.arch}"
            served += 1
    assert served > (10 if hasattr(family, "head_dims") else 100)


def test_triton_serves_every_problem_everywhere():
    for problem, target in itertools.product(PROBLEMS, TARGETS):
        assert built_in("triton").why_unsupported(problem.spec, target) is None
    for problem, target in itertools.product(BACKWARD_PROBLEMS, TARGETS):
        assert built_in("triton_backward").why_unsupported(problem.spec, target) is None


def test_a_knob_has_one_type_in_all_families():
    kinds = {(knob.name, type(knob.values[0])) for name in BUILT_IN for knob in built_in(name).knobs}
    assert len(kinds) == len(dict(kinds))
