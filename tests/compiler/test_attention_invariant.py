"""How a call asks for batch invariance, and that it raises where no kernel can keep the promise."""

import itertools
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tunekit
from tunekit.flash_attn import flash_attn_with_kvcache
from tunekit.kernels.registry import invariant_family
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.select.forms import passes
from tunekit.shapes import read_shapes
from tunekit.table import Table, serving_table

REFUSAL = "no kernel can make this call batch-invariant"


def invariant_flags(tmp_path, call):
    with tunekit.record(tmp_path / "shapes.csv"):
        call()
    return {shape.problem.batch_invariant for shape in read_shapes(tmp_path / "shapes.csv")}


@pytest.mark.parametrize(
    ("variable", "asked", "expected"), [("1", None, True), ("0", None, False), ("1", False, False), ("", True, True)]
)
def test_none_follows_the_environment(invariant_server, tmp_path, monkeypatch, variable, asked, expected):
    monkeypatch.setenv("TUNEKIT_BATCH_INVARIANT", variable)
    q, k, v = invariant_server.qkv(1, 1, 8, 16)
    assert invariant_flags(tmp_path, lambda: tunekit.attention(q, k, v, batch_invariant=asked)) == {expected}


def test_the_variable_also_holds_for_calls_that_were_made_before(invariant_server, monkeypatch):
    q, k, v = invariant_server.qkv(1, 1, 140, 16)
    tunekit.attention(q, k, v)
    monkeypatch.setenv("TUNEKIT_BATCH_INVARIANT", "1")
    for rows in (140, 139):
        inputs = [x[:, :, :rows] for x in (q, k, v)]
        assert torch.equal(tunekit.attention(*inputs), tunekit.attention(*inputs, batch_invariant=True))


def test_a_misspelt_variable_is_no_silent_no(invariant_server, monkeypatch):
    monkeypatch.setenv("TUNEKIT_BATCH_INVARIANT", "ture")
    with pytest.raises(tunekit.TunekitError, match="TUNEKIT_BATCH_INVARIANT must be 1 or 0"):
        tunekit.attention(*invariant_server.qkv(1, 1, 8, 16))


@pytest.mark.parametrize(("num_splits", "expected"), [(1, True), (0, False), (4, False)])
def test_one_split_asks_flash_attn_for_it(invariant_server, tmp_path, num_splits, expected):
    q, k, v = invariant_server.tensors((2, 1, 2, 16), (2, 9, 1, 16), (2, 9, 1, 16))
    assert invariant_flags(tmp_path, lambda: flash_attn_with_kvcache(q, k, v, num_splits=num_splits)) == {expected}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q: {"attn_mask": q.new_ones(8, 8, dtype=torch.bool)}, "mask"),
        (lambda q: {"dropout_p": 0.1}, "dropout"),
        (lambda q: dict.fromkeys(("query", "key", "value"), q.float()), "float32"),
        (lambda q: dict.fromkeys(("query", "key", "value"), q.repeat(1, 1, 1, 40)), "head dim"),
    ],
    ids=["mask", "dropout", "fp32", "wide"],
)
def test_it_raises_where_pytorch_would_serve(invariant_server, change, cause):
    q, k, v = invariant_server.qkv(1, 1, 8, 16)
    arguments = {"query": q, "key": k, "value": v, "batch_invariant": True} | change(q)
    with pytest.raises(tunekit.TunekitError, match=f"{REFUSAL}.*{cause}"):
        tunekit.attention(**arguments)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=f"{REFUSAL}.*{cause}"):
        torch.compile(tunekit.attention, backend="eager", fullgraph=True)(**arguments)


def test_an_empty_batch_has_no_bits_to_keep(invariant_server):
    assert tunekit.attention(*invariant_server.qkv(0, 1, 8, 16), batch_invariant=True).shape == (0, 1, 8, 16)


def test_a_compiled_graph_has_the_bits_of_an_eager_call_and_trains(invariant_server, monkeypatch):
    q, k, v = invariant_server.qkv(1, 1, 140, 16)
    expected = tunekit.attention(q, k, v, batch_invariant=True)
    torch.compiler.reset()
    compiled = torch.compile(tunekit.attention, backend="aot_eager", fullgraph=True)
    compiled(q.requires_grad_(), k, v)
    monkeypatch.setenv("TUNEKIT_BATCH_INVARIANT", "1")
    out = compiled(q, k, v)
    out.sum().backward()
    assert torch.equal(out, expected) and q.grad.isfinite().all()
    invariant_server.assert_served()


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE], ids=str)
def test_selective_checkpointing_keeps_the_bits_and_the_gradients(invariant_server, policy):
    q, k, v = invariant_server.qkv(1, 1, 70, 16)
    attend = partial(tunekit.attention, batch_invariant=True, deterministic=True)
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    outs = attend(q.requires_grad_(), k, v), checkpoint(attend, q, k, v, use_reentrant=False, context_fn=contexts)
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out.sum(), q)[0] for out in outs))
    invariant_server.assert_served()


def test_the_patch_keeps_the_promise_or_raises(invariant_server, monkeypatch):
    q, k, v = invariant_server.qkv(1, 1, 140, 16)
    expected = tunekit.attention(q, k, v, batch_invariant=True)
    monkeypatch.setenv("TUNEKIT_BATCH_INVARIANT", "1")
    with tunekit.patch_sdpa():
        assert torch.equal(scaled_dot_product_attention(q, k, v), expected)
        with pytest.raises(tunekit.TunekitError, match=REFUSAL):
            scaled_dot_product_attention(q.float(), k.float(), v.float())
        with pytest.raises(tunekit.TunekitError, match=REFUSAL):
            scaled_dot_product_attention(q, k, v, q.new_zeros(140))


@pytest.mark.parametrize(("arch", "language"), [("sm_80", "triton"), ("sm_90", "cuda"), ("sm_120", "triton")])
@pytest.mark.parametrize("table", [Table, lambda: serving_table(None)], ids=["empty", "shipped"])
def test_a_card_offers_one_arithmetic_for_all_ways_of_batching(arch, language, table):
    chooser, target = Chooser(table()), for_arch(arch)
    for flags in ({}, {"seq": 1}, {"ragged": "packed"}, {"page": 16}, {"page": 1, "seq": 1, "window_left": 99}):
        usual = {"seq": 700, "kv_seq": 5000, "dim": 128, "causal": True, "align": "bottom_right"}
        problem = Problem.of(**usual | flags, batch_invariant=True)
        variants = [pick.variant for pick in chooser.picks(problem, False, target)]
        assert {variant.family for variant in variants} == {invariant_family(problem.spec, target)}
        assert all(variant.family.language == language and variant.spec.batch_invariant for variant in variants)


def test_a_training_row_warms_up_an_invariant_forward_pass_and_a_plain_backward_one(invariant_server, tmp_path):
    (tmp_path / "shapes.csv").write_text("seq,dim,backward,batch_invariant\n64,16,1,1\n")
    (explanation,) = tunekit.warmup(tmp_path / "shapes.csv", device=invariant_server.device)
    assert explanation.backend == "tunekit"
    (shape,) = read_shapes(tmp_path / "shapes.csv")
    assert [(each.backward, each.batch_invariant) for each in passes(shape.problem)] == [(True, False), (False, True)]


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_the_knobs_that_are_fixed_leave_a_config_for_any_heads(arch):
    target = for_arch(arch)
    heads = [(16, 16), (128, 128), (192, 128), (64, 256), (256, 256), (512, 512)]
    batches = [{}, {"softcap": 9.0, "window_left": 9}, {"page": 1}, {"page": 16, "kv_dtype": "e4m3"}]
    for (dim, v_dim), seq, flags in itertools.product(heads, (1, 5000), batches):
        problem = Problem.of(seq=seq, kv_seq=5000, dim=dim, v_dim=v_dim, batch_invariant=True, **flags)
        family = invariant_family(problem.spec, target)
        assert family.why_not(problem.spec, family.default(problem, target), target) is None, problem


def test_a_shared_prefix_changes_no_kernel(invariant_server):
    q, k, v = invariant_server.tensors((40, 1, 2, 16), (4, 512, 1, 16), (4, 512, 1, 16))
    table = torch.arange(4, dtype=torch.int32, device=q.device).repeat(40, 1)
    arguments = q, k, v, table, torch.full_like(table[:, 0], 2000)
    plain, hinted = (tunekit.explain(*arguments, shared_prefix=keys, batch_invariant=True) for keys in (0, 1536))
    assert plain == hinted


def test_explain_names_the_kernel_that_serves_under_a_dispatch_mode(invariant_server):
    qkv = invariant_server.qkv(1, 2, 8, 64)
    plain = tunekit.explain(*qkv, batch_invariant=True)
    with FlopCounterMode(display=False):
        assert tunekit.explain(*qkv, batch_invariant=True) == plain
        assert tunekit.explain(*qkv).backend == "torch"


def test_a_call_on_fake_tensors_is_traced_as_the_operator(invariant_server):
    qkv, attend = invariant_server.qkv(1, 2, 8, 64), partial(tunekit.attention, batch_invariant=True)
    with FakeTensorMode() as mode:
        fakes = list(map(mode.from_tensor, qkv))
        assert attend(*fakes).shape == qkv[0].shape
    assert attend(*fakes).shape == qkv[0].shape
    assert tunekit.explain(*fakes, batch_invariant=True).backend == "tunekit"
    graph = make_fx(lambda q, k, v: attend(q, k, v), tracing_mode="fake")(*qkv)
    assert "tunekit.attention" in graph.code
    assert torch.equal(graph(*qkv), attend(*qkv))
