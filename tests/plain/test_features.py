"""A feature is declared once, and no family serves one that it has not declared."""

import inspect
from pathlib import Path

import pytest

import tunekit
from tunekit.kernels.call import Call
from tunekit.kernels.parameters import parameters
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import for_arch
from tunekit.kernels.tensors import INPUTS, Operands
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem, Spec
from tunekit.runtime.attention import split_arguments
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.plan import result_layouts

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_family"
PLAIN, HOPPER = Spec(64, 64, "fp16"), for_arch("sm_90")


@pytest.mark.parametrize("flags", [{"sinks": True}, {"dropout": 0.1}, {"page": 16}, {"backward": True}], ids=str)
def test_a_family_of_the_first_version_is_not_asked_for_later_features(flags):
    family = resolve_family(EXAMPLE)
    assert family.why_unsupported(PLAIN, HOPPER) is None
    assert family.name in family.why_unsupported(Problem.of(seq=64, dim=64, **flags).spec, HOPPER)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_feature_that_no_family_has_declared_is_refused(name):
    class Later(Spec):
        features = frozenset({"rotary"})

    family = built_in(name)
    spec = Later(64, 64, "fp16", backward=family.operation == "backward")
    assert family.why_unsupported(spec, HOPPER) == f"{name} does not support rotary"


def test_a_kernels_parameters_are_those_that_its_features_read():
    problem = Problem.of(batch=2, heads=3, seq=5, kv_seq=7, dim=8, softcap=9, mask="bool", mask_axes="bk")
    plain, featured = parameters(PLAIN.features), parameters(problem.spec.features)
    assert [tensor.name for tensor in plain.tensors] == ["q", "k", "v", "out", "lse", "workspace"]
    names = [number.name for number in featured.numbers]
    values = dict(zip(names, featured.values(Call.typical(problem)), strict=True))
    added = {name: value for name, value in values.items() if name not in dict(plain.numbers)}
    assert added == {"mask_batch": 7, "mask_head": 0, "mask_row": 0, "mask_key": 1, "softcap": 9.0, "mask_planned": 0}
    assert (values["q_batch"], values["k_head"], values["kv_seq"]) == (3 * 5 * 8, 7 * 8, 7)


@pytest.mark.parametrize("function", [tunekit.attention, tunekit.attention_varlen], ids=lambda f: f.__name__)
def test_each_public_argument_reaches_the_field_of_its_name(function, monkeypatch):
    monkeypatch.setattr("tunekit.runtime.attention.serve", lambda tensors, settings: (tensors, settings))
    arguments = {name: name for name in inspect.signature(function).parameters if name != "out"}
    arguments |= {"max_seqlen_q": 1, "max_seqlen_k": 2} if "max_seqlen_q" in arguments else {}
    tensors, settings = function(**arguments)
    given = Operands(*tensors)
    assert (given, Settings(*settings)) == split_arguments((), arguments)
    assert given.sinks == "sinks" and set(given._fields) == set(INPUTS)


@pytest.mark.parametrize(
    ("axes", "batch", "kind", "strides"),
    [
        ("bhqk", 2, "unsummed", (240, 80, 16, 1)),
        ("hqk", 1, "unsummed", (0, 80, 16, 1)),
        ("hqk", 2, "summed", (0, 80, 16, 1)),
        ("bk", 2, "summed", (16, 0, 0, 1)),
        ("hq", 2, "keys_summed", (0, 40, 8, 0)),
    ],
)
def test_a_masks_gradient_has_its_shape_and_aligned_rows(axes, batch, kind, strides):
    flags = {"backward": True, "mask": "additive", "mask_axes": axes, "mask_gradient": True}
    problem = Problem.of(batch=batch, heads=3, seq=5, kv_seq=9, dim=8, **flags)
    call = Call.typical(problem)
    assert (problem.spec.mask_gradient, call.d_mask_strides) == (kind, strides)
    d_mask = result_layouts(problem.spec, call)[3].empty("cpu")
    assert d_mask.shape == problem.mask_shape and d_mask.untyped_storage().nbytes() % 16 == 0


def test_requests_give_the_sizes_and_the_work():
    problem = Problem.of(requests="2x4/10  1/7", page=16, heads=1, dim=8)
    assert (problem.batch, problem.seq, problem.kv_seq, problem.requests) == (3, 4, 10, "2x4/10 1x1/7")
    assert problem.lengths() == [(4, 10), (4, 10), (1, 7)] and problem.flops == 2 * (2 * 40 + 7) * 16
    assert Problem.of(**problem.flags()) == problem
    assert str(problem) == "--dim 8 --heads 1 --page 16 --requests '2x4/10 1x1/7'"
    assert Problem.of(requests="3x1/9", page=4, dim=8) == Problem.of(batch=3, seq=1, kv_seq=9, page=4, dim=8)


def test_a_huge_ragged_batch_is_described_without_listing_it():
    problem = Problem.of(batch=2_000_000_000, seq=1000, dim=64, ragged="packed")
    assert len(problem.groups) <= 4096 and sum(group.entries for group in problem.groups) == problem.batch
    assert problem.tokens[0] == pytest.approx(500 * problem.batch, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"deterministic": True}, "deterministic needs backward"),
        ({"latent": True}, "latent needs page"),
        ({"latent": True, "page": 16}, "latent needs a v_dim below dim"),
        ({"batch_invariant": True, "mask": "bool"}, "batch_invariant does not combine with mask"),
        ({"mask_gradient": True, "mask": "additive"}, "mask_gradient needs backward"),
        ({"mask_gradient": True, "backward": True, "mask": "bool"}, "mask_gradient needs an additive mask"),
        ({"mask_hidden": 0.5}, "mask_hidden needs mask"),
        ({"mask": "bool", "mask_axes": "bx"}, "some of the letters bhqk"),
        ({"kv_dtype": "e4m3"}, "kv_dtype needs page"),
        ({"page": 16, "backward": True}, "page does not combine with backward"),
        ({"dropout": 1.5}, "a number from 0 to 1"),
        ({"softcap": 10**400}, "a positive number"),
        ({"requests": "2x4"}, "COUNTxQUERIES/KEYS"),
        ({"requests": "2x4/9"}, "seq is 8, but requests makes it 4"),
    ],
)
def test_flags_that_have_no_meaning_name_the_cause(flags, cause):
    with pytest.raises(tunekit.TunekitError, match=cause):
        Problem.of(seq=8, dim=8, **flags)
