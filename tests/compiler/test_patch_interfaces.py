"""`varlen_attn` and an installed flash-attn give under `patch()` what they give without it."""

import contextlib
from functools import partial

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import tunekit
from tests.support.serving import assert_attention, servers, serving
from tunekit.shapes import read_shapes
from tunekit.table import Table

pytestmark = pytest.mark.usefixtures("on_the_cpu")
NO_PATCH = contextlib.nullcontext


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def packed(server, q_offsets=(0, 30, 100), k_offsets=None, dtype=torch.int32):
    """The arguments after Q, K and V."""
    queries = torch.tensor(q_offsets, dtype=dtype, device=server.device)
    keys = queries if k_offsets is None else queries.new_tensor(k_offsets)
    return queries, keys, int(queries.diff().max()), int(keys.diff().max())


def by_varlen_attn(offsets, **options):
    return lambda q, k, v: varlen_attn(q, k, v, *offsets, return_aux=AuxRequest(lse=True), **options)


def both_passes(attend, qkv, forward=NO_PATCH, backward=NO_PATCH):
    leaves = [x.detach().requires_grad_() for x in qkv]
    with forward():
        out, lse = attend(*leaves)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    with backward():
        return out, lse, *torch.autograd.grad(out, leaves, d_out)


def assert_served_alike(attend, qkv, forward=tunekit.patch, backward=tunekit.patch):
    ours, theirs = both_passes(attend, qkv, forward, backward), both_passes(attend, qkv)
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=5e-3, check_stride=True)
    counts = tunekit.stats(reset=True)
    assert sum(counts["kernels"].values()) == [forward, backward].count(tunekit.patch), counts
    assert not counts["fallbacks"]


@pytest.mark.parametrize("window", [(-1, -1), (20, 0), (9, 5)], ids=["full", "causal band", "band"])
def test_varlen_attn(server, window):
    assert_served_alike(
        by_varlen_attn(packed(server), window_size=window, scale=0.1), server.tensors(*[(100, 2, 64)] * 3)
    )


def test_either_backward_pass_follows_either_forward_pass_with_rows_that_see_no_key(server):
    attend = by_varlen_attn(packed(server, k_offsets=(0, 50, 90)), window_size=(-1, 0))
    qkv = server.tensors((100, 2, 64), (90, 2, 64), (90, 2, 64))
    assert_served_alike(attend, qkv)
    assert_served_alike(attend, qkv, forward=NO_PATCH)
    assert_served_alike(attend, qkv, backward=NO_PATCH)


def test_a_repeated_call_with_other_offsets_for_the_keys_is_judged_anew(server):
    qkv = server.tensors(*[(100, 2, 64)] * 3)
    for _ in range(2):
        assert_served_alike(by_varlen_attn(packed(server), window_size=(9, 5)), qkv)
    with tunekit.patch():
        by_varlen_attn(packed(server, k_offsets=(0, 70, 100)), window_size=(9, 5))(*qkv)
    assert not tunekit.stats()["kernels"]


def test_inputs_that_are_stacked_or_head_major(server):
    stack, head_major = server.tensors((100, 3, 2, 64), (3, 2, 100, 64))
    for qkv in (stack.unbind(1), head_major.transpose(1, 2).unbind()):
        assert_served_alike(by_varlen_attn(packed(server)), qkv)


def test_an_upstream_gradient_at_any_address(server):
    *qkv, wide = server.tensors(*[(100, 2, 64)] * 3, (100, 2, 72))
    out, _ = by_varlen_attn(packed(server))(*[x.requires_grad_() for x in qkv])
    for d_out in (wide[..., :64], wide[..., 1:65]):
        theirs = torch.autograd.grad(out, qkv, d_out.contiguous(), retain_graph=True)
        with tunekit.patch():
            ours = torch.autograd.grad(out, qkv, d_out, retain_graph=True)
        torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=5e-3)
    assert sum(tunekit.stats()["kernels"].values()) == 2


@pytest.mark.parametrize("keys", [70, 40])
def test_flash_attn_func(server, flash_attn, keys):
    qkv = server.tensors((2, 50, 4, 64), (2, keys, 2, 64), (2, keys, 2, 64))
    assert_served_alike(partial(flash_attn.flash_attn_func, causal=True), qkv)


def test_flash_attn_varlen_func(server, flash_attn):
    offsets, qkv = packed(server), server.tensors((100, 4, 64), (100, 2, 64), (100, 2, 64))
    assert_served_alike(lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, *offsets, window_size=(9, 5)), qkv)


def test_softcap(server, flash_attn):
    qkv = server.qkv(1, 2, 40, 64)
    with tunekit.patch():
        out, lse = flash_attn.flash_attn_func(*[x.transpose(1, 2) for x in qkv], softcap=0.5)
    assert_attention((out.transpose(1, 2), lse), *qkv, softcap=0.5)


def test_other_calls_are_the_originals(server, flash_attn):
    q, k = server.tensors((1, 40, 2, 64), (1, 8, 2, 64))
    for cause, options in {
        "dropout_p": {"dropout_p": 0.5},
        "alibi_slopes": {"slopes": torch.ones(2, device=server.device)},
        "a two-sided window over fewer keys than queries": {"window_size": (4, 9)},
    }.items():
        outputs = []
        for patch in (NO_PATCH, tunekit.patch):
            torch.manual_seed(0)
            with patch():
                outputs.append(flash_attn.flash_attn_func(q, k, k, **options)[0])
        assert torch.equal(*outputs)
        assert tunekit.stats(reset=True) == {
            "kernels": {},
            "fallbacks": {f"flash-attn keeps the calls with {cause}": 1},
        }


@pytest.mark.parametrize(("dim", "dtype"), [(20, torch.int32), (64, torch.int64)], ids=["head", "offsets"])
def test_errors_are_the_originals(server, dim, dtype):
    attend, messages = by_varlen_attn(packed(server, dtype=dtype)), set()
    for patch in (NO_PATCH, tunekit.patch):
        with patch(), pytest.raises(RuntimeError) as raised:
            attend(*server.tensors(*[(100, 2, dim)] * 3))
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_patch_sdpa_and_an_empty_table_leave_varlen_attn_alone(server):
    attend, qkv = by_varlen_attn(packed(server)), server.tensors(*[(100, 2, 64)] * 3)
    with tunekit.patch():
        tunekit.use_table(Table())
        attend(*qkv)
    with tunekit.patch_sdpa():
        attend(*qkv)
    reason = "varlen_attn keeps the calls with no entry of the table near them"
    assert tunekit.stats() == {"kernels": {}, "fallbacks": {reason: 1}}


def test_both_passes_are_recorded(server, tmp_path):
    with tunekit.patch(), tunekit.record(tmp_path / "shapes.csv"):
        both_passes(by_varlen_attn(packed(server)), server.tensors(*[(100, 2, 64)] * 3))
    problems = [shape.problem for shape in read_shapes(tmp_path / "shapes.csv")]
    assert sorted((each.backward, each.ragged) for each in problems) == [(False, "packed"), (True, "packed")]


def test_in_batch_invariant_mode_no_forward_call_is_the_originals(server, flash_attn, monkeypatch):
    offsets, qkv = packed(server), server.tensors(*[(100, 2, 64)] * 3)
    tunekit.use_table(Table())
    monkeypatch.setenv("TUNEKIT_BATCH_INVARIANT", "1")
    with tunekit.patch():
        assert torch.equal(varlen_attn(*qkv, *offsets), tunekit.attention_varlen(*qkv, *offsets))
        with pytest.raises(tunekit.TunekitError, match=r"batch-invariant.*dropout_p"):
            flash_attn.flash_attn_func(*[x[None] for x in qkv], dropout_p=0.5)
