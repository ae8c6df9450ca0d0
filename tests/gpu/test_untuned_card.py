"""What PyTorch keeps on an untuned card: a packed batch's backward pass, chunks of prompts, and some biases."""

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tests.support.contract import named
from tunekit.kernels.target import target_at
from tunekit.problem import Problem
from tunekit.table import Table
from tunekit.tuning.check.inputs import make_inputs

HANDED_OVER = "FlashAttention-2 has the faster backward pass for this packed batch"


@pytest.fixture(autouse=True)
def _untuned_ampere(monkeypatch):
    if torch.cuda.get_device_capability()[0] == 9:
        monkeypatch.setenv("TUNEKIT_POSE", "sm_80")
    elif torch.cuda.get_device_capability()[0] not in (8, 12):
        pytest.skip("needs a card on which SDPA lacks cuDNN, or one that can pose as such")
    target_at.cache_clear()
    tunekit.use_table(Table())
    tunekit.stats(reset=True)
    yield
    target_at.cache_clear()
    tunekit.use_table(Table())


def inputs(kind="normal", variations=(), **flags):
    usual = {"requests": "1x70/70 1x30/30 1x70/70 1x30/30", "ragged": "packed", "heads": 4, "kv_heads": 2, "dim": 64}
    return make_inputs(Problem.of(**usual | flags, backward=True), "cuda", kind, variations=variations)


def gradients(operands, settings, attend=tunekit.attention_varlen):
    leaves = [tensor.detach().requires_grad_() for tensor in operands[:3]]
    options = {name: getattr(settings, name) for name in ("is_causal", "window_size", "scale", "align")}
    options["return_lse"] = operands.d_lse is not None
    result = attend(*leaves, operands.q_lengths, operands.kv_lengths, *settings.max_seqlens, **options)
    return torch.autograd.grad(result, leaves, (operands.d_out, operands.d_lse)[: 1 + options["return_lse"]])


@pytest.mark.parametrize(
    ("flags", "by_flash"),
    [
        ({"causal": True, "requests": "2x150/333 1x90/20", "variations": ["gaps", "larger_scale"]}, True),
        ({"causal": True, "requests": "1x0/4 1x5/0 1x7/1 1x0/0 1x33/40", "variations": ["spare_rows"]}, True),
        ({"causal": True, "requests": "3x1/300", "variations": ["low_scores"]}, True),
        ({"causal": True, "requests": "300x13/19", "variations": ["broadcast"]}, True),
        ({"causal": True, "window_left": 9, "requests": "1x200/90 1x40/150", "kind": "peaked"}, True),
        ({"window_left": 20, "window_right": 5, "requests": "1x100/30 1x40/150"}, True),
        ({"window_left": 20, "requests": "1x100/30 1x40/150"}, True),
        ({"align": "top_left", "requests": "1x200/90 1x40/150", "dim": 88, "dtype": "bf16"}, True),
        ({"window_left": 20, "requests": "1x200/30"}, False),
        ({"causal": True, "align": "top_left", "requests": "1x40/150"}, False),
        ({"causal": True, "variations": ["negative_scale"]}, False),
        ({"causal": True, "variations": ["lse_gradient"]}, False),
    ],
    ids=named,
)
def test_it_takes_what_it_can_express_and_the_gradients_are_right(flags, by_flash):
    operands, settings = inputs(**flags)
    assert_right(gradients(operands, settings), operands, settings)
    assert tunekit.stats()["fallbacks"] == ({HANDED_OVER: 1} if by_flash else {})


@pytest.mark.parametrize(
    ("offsets", "right", "others"),
    [
        ([70, 70, 100, 170, 170], [*range(70, 170)], 0),
        ([0, 70, 9999, 170, 200], [*range(70), *range(170, 200)], torch.nan),
        ([0, 70, -5, 170, 200], [*range(70), *range(170, 200)], torch.nan),
        ([0, 70, 70, 170, 200], [*range(70), *range(170, 200)], torch.nan),
        ([0, 70, 100, 0, 0], [*range(100)], torch.nan),
        ([-1, 70, 100, 170, 200], [*range(70, 200)], torch.nan),
        ([100, 170, -1, 0, 70], [*range(100, 170)], torch.nan),
    ],
    ids=[
        "spare rows",
        "beyond the tensor",
        "negative",
        "too long",
        "padded with zeros",
        "negative first",
        "rising again",
    ],
)
def test_offsets_are_checked_and_rows_of_no_sequence_are_filled(offsets, right, others):
    operands, settings = inputs(causal=True)
    whole, offsets = gradients(operands, settings), torch.tensor(offsets, dtype=torch.int32, device="cuda")
    for found, sound in zip(
        gradients(operands._replace(q_lengths=offsets, kv_lengths=offsets), settings), whole, strict=True
    ):
        expected = torch.full_like(sound, others)
        expected[right] = sound[right]
        torch.testing.assert_close(found, expected, equal_nan=True)
    assert tunekit.stats()["fallbacks"] == {HANDED_OVER: 2}


def test_it_serves_a_compiled_graph_too():
    operands, settings = inputs(causal=True)
    compiled = torch.compile(tunekit.attention_varlen, backend="aot_eager", fullgraph=True)
    assert_right(gradients(operands, settings, compiled), operands, settings)
    assert tunekit.stats()["fallbacks"] == {HANDED_OVER: 1}


@pytest.mark.parametrize(
    ("variations", "compiled"), [((), False), (("broadcast",), False), (("gaps", "larger_scale"), False), ((), True)]
)
def test_it_takes_both_passes_of_a_chunk_of_a_prompt(variations, compiled):
    flags = {"seq": 70, "kv_seq": 333, "batch": 2, "heads": 6, "kv_heads": 2, "dim": 72, "layout": "blhd"}
    problem = Problem.of(**flags, causal=True, align="bottom_right", backward=True)
    operands, settings = make_inputs(problem, "cuda", variations=variations)
    attend = tunekit.attention
    if compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    leaves = [tensor.detach().requires_grad_() for tensor in operands[:3]]
    out = attend(*leaves, is_causal=True, scale=settings.scale, enable_gqa=True, align="bottom_right")
    assert compiled or "Flash" in out.grad_fn.name()
    assert_right(out.detach(), operands._replace(d_out=None, saved_out=None, saved_lse=None), settings)
    assert_right(torch.autograd.grad(out, leaves, operands.d_out), operands, settings)
    assert not tunekit.stats()["kernels"]


@pytest.mark.parametrize("patched", [False, True])
def test_a_patch_leaves_biased_training_to_sdpa_where_a_direct_call_gets_kernels(patched):
    problem = Problem.of(seq=100, dim=64, heads=2, dtype="bf16", mask="additive", mask_axes="hqk", backward=True)
    operands, settings = make_inputs(problem, "cuda")
    leaves = [tensor.detach().requires_grad_() for tensor in operands[:3]]
    attend = torch.nn.functional.scaled_dot_product_attention if patched else tunekit.attention
    with tunekit.patch():
        found = torch.autograd.grad(attend(*leaves, operands.mask), leaves, operands.d_out)
    assert bool(tunekit.stats()["kernels"]) != patched
    if not patched:
        assert_right(found, operands, settings)
