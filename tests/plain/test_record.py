"""Patching SDPA, and recording a model's problems."""

import contextlib
import sys
import types

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import tunekit
from tunekit.problem import Problem
from tunekit.shapes import read_shapes

ORIGINAL = torch._C._nn.scaled_dot_product_attention
X = torch.randn(2, 4, 32, 16).bfloat16()


def calls():
    return sum(tunekit.stats(reset=True)["fallbacks"].values())


def test_a_patch_reaches_modules_and_imported_names_until_it_ends():
    layer, x = torch.nn.MultiheadAttention(16, 2), torch.randn(5, 1, 16)
    wanted = layer(x, x, x, need_weights=False)[0]
    calls()
    with pytest.raises(KeyError), tunekit.patch_sdpa():
        torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], wanted)
        scaled_dot_product_attention(query=X, key=X, value=X)
        raise KeyError
    assert calls() == 2
    scaled_dot_product_attention(X, X, X)
    assert calls() == 0


def test_an_inner_patch_leaves_the_outer_in_force():
    outer = tunekit.patch_sdpa()
    try:
        with tunekit.patch_sdpa():
            pass
        calls()
        scaled_dot_product_attention(X, X, X)
    finally:
        outer.undo()
    scaled_dot_product_attention(X, X, X)
    assert calls() == 1


def test_a_module_that_chose_tunekit_keeps_it_after_a_patch(monkeypatch):
    module = types.ModuleType("drop_in")
    module.scaled_dot_product_attention = tunekit.attention
    monkeypatch.setitem(sys.modules, "drop_in", module)
    tunekit.patch_sdpa().undo()
    assert module.scaled_dot_product_attention is tunekit.attention


@pytest.mark.parametrize("patching", ["never", "before", "inside"])
def test_each_call_is_recorded_once(tmp_path, patching):
    def patch(when):
        return tunekit.patch_sdpa() if patching == when else contextlib.nullcontext()

    wanted = tunekit.attention(X, X, X)
    with patch("before"), tunekit.record(tmp_path / "shapes.csv"), patch("inside"):
        for _ in range(3):
            assert torch.equal(functional.scaled_dot_product_attention(X, X, X), wanted)
            tunekit.attention(X, X, X)
        tunekit.attention(X[..., :12], X[:, :2, :, :12], X[:, :2], window_size=(7, 0), softcap=30.0, enable_gqa=True)
    sizes = {"batch": 2, "heads": 4, "seq": 32, "dim": 16, "dtype": "bf16"}
    assert [(shape.problem, shape.calls) for shape in read_shapes(tmp_path / "shapes.csv")] == [
        (Problem.of(**sizes), 6),
        (Problem.of(**sizes, kv_heads=2, causal=True, window_left=7, softcap=30), 1),
    ]


def test_a_generation_loop_gives_a_handful_of_rows_that_serve_all_of_it(tmp_path):
    cache = torch.empty(1, 8, 2000, 64, dtype=torch.float16, device="meta")
    lengths = range(1, 2000, 13)
    with tunekit.record(tmp_path / "shapes.csv"):
        for keys in lengths:
            scaled_dot_product_attention(cache[:, :, :1], cache[:, :, :keys], cache[:, :, :keys])
    shapes = read_shapes(tmp_path / "shapes.csv")
    assert len(shapes) <= 5 and sum(shape.calls for shape in shapes) == len(lengths)
    card = {"gpu": "H100", "arch": "sm_90", "sms": 132, "family": "triton", "config": {}, "time_us": 1.0}
    table = tunekit.Table(tunekit.Entry(problem=shape.problem, **card) for shape in shapes)
    assert all(table.lookup(gpu="H100", batch=1, heads=8, seq=1, kv_seq=keys, dim=64) for keys in lengths)


def test_fp32_calls_are_recorded_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="recorded as fp16"), tunekit.record(tmp_path / "shapes.csv"):
        scaled_dot_product_attention(X.float(), X.float(), X.float(), is_causal=True)
    (shape,) = read_shapes(tmp_path / "shapes.csv")
    assert shape.problem == Problem.of(batch=2, heads=4, seq=32, dim=16, causal=True)


def test_nothing_is_lost_to_a_bad_path_or_an_empty_run(tmp_path):
    with pytest.raises(tunekit.TunekitError, match="cannot write"), tunekit.record(tmp_path / "no" / "shapes.csv"):
        pytest.fail("the model ran")
    (tmp_path / "shapes.csv").write_text("earlier")
    with pytest.warns(UserWarning, match="no attention call"), tunekit.record(tmp_path / "shapes.csv"):
        pass
    assert (tmp_path / "shapes.csv").read_text() == "earlier"


def test_a_causal_bias_given_to_tunekit_is_recorded_as_causal(tmp_path):
    q, bias = X[:, :, :3], causal_lower_right(3, 32)
    wanted = ORIGINAL(q, X, X, bias)
    with tunekit.record(tmp_path / "shapes.csv"):
        torch.testing.assert_close(tunekit.attention(q, X, X, bias), wanted)
        torch.testing.assert_close(tunekit.attention(q, X, X, attn_mask=bias), wanted)
    (shape,) = read_shapes(tmp_path / "shapes.csv")
    assert (shape.problem.causal, shape.problem.align, shape.calls) == (True, "bottom_right", 2)


def test_tracers_pass_through_a_recording_unnoted(tmp_path):
    def layer(x):
        return scaled_dot_product_attention(x, x, x)

    with tunekit.record(tmp_path / "shapes.csv"):
        wanted = layer(X)
        graphs = make_fx(layer)(X), torch.fx.symbolic_trace(layer)
    assert all(torch.equal(graph(X), wanted) for graph in graphs)
    assert [shape.calls for shape in read_shapes(tmp_path / "shapes.csv")] == [1]


def recorded(tmp_path, run):
    with tunekit.record(tmp_path / "shapes.csv"):
        run()
    return read_shapes(tmp_path / "shapes.csv")


def test_close_lengths_share_a_row_and_distant_ones_do_not(tmp_path):
    cache = torch.empty(1, 8, 2048, 64, dtype=torch.float16, device="meta")

    def run():
        for keys in (1001, 1002, 1003, 2048):
            scaled_dot_product_attention(cache[:, :, :1], cache[:, :, :keys], cache[:, :, :keys])

    assert [(shape.problem.kv_seq, shape.calls) for shape in recorded(tmp_path, run)] == [(1002, 3), (2048, 1)]


@pytest.mark.parametrize(
    ("mask", "wanted"),
    [
        (torch.arange(32) < torch.tensor([8, 32]).view(2, 1, 1, 1), ("bool", "bk", 0.38)),
        ((torch.arange(32) < 8).expand(2, 4, 32, 32), ("bool", "k", 0.75)),
        (torch.full((32, 32), -torch.inf).triu(1).bfloat16(), ("additive", "qk", 0.48)),
        (torch.randn(1, 4, 32, 32).bfloat16(), ("additive", "hqk", None)),
    ],
    ids=["padding", "expanded", "causal", "bias"],
)
def test_a_mask_keeps_its_axes_and_the_share_that_it_hides(tmp_path, mask, wanted):
    (shape,) = recorded(tmp_path, lambda: scaled_dot_product_attention(X, X, X, mask))
    assert (shape.problem.mask, shape.problem.mask_axes, shape.problem.mask_hidden) == wanted


def test_a_call_that_needs_gradients_adds_its_backward_pass(tmp_path):
    q = X.clone().requires_grad_()

    def run():
        scaled_dot_product_attention(q, X, X, dropout_p=0.1).sum().backward()
        with torch.no_grad():
            scaled_dot_product_attention(q, X, X, dropout_p=0.1)

    rows = {(shape.problem.backward, shape.problem.dropout, shape.calls) for shape in recorded(tmp_path, run)}
    assert rows == {(False, 0.1, 2), (True, 0.1, 1)}


def test_a_learned_bias_is_recorded_with_its_gradient(tmp_path):
    bias = torch.randn(4, 32, 32).bfloat16().requires_grad_()
    shapes = recorded(tmp_path, lambda: scaled_dot_product_attention(X, X, X, bias))
    rows = {(shape.problem.backward, shape.problem.mask_gradient, shape.problem.mask_axes) for shape in shapes}
    assert rows == {(False, False, "hqk"), (True, True, "hqk")}


def test_a_paged_call_keeps_its_page_size(tmp_path):
    q, cache = torch.randn(3, 1, 4, 16).half(), torch.randn(6, 16, 2, 16).half()
    table, lengths = torch.arange(6).view(3, 2).int(), torch.tensor([5, 32, 20]).int()
    (shape,) = recorded(tmp_path, lambda: tunekit.attention_paged(q, cache, cache, table, lengths))
    assert shape.problem == Problem.of(batch=3, heads=4, kv_heads=2, seq=1, kv_seq=32, dim=16, page=16)
