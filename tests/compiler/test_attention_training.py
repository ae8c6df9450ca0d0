"""Gradients and dropout through `attention`, under each of the ways in which PyTorch runs a backward pass."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tunekit
from tunekit.kernels.build.binary import BuildError
from tunekit.runtime import planning
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.operators import attention_op
from tunekit.table import Table


def leaves(tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def gradients(function, tensors):
    """Of a loss that weighs each element of the result differently."""
    out = function(*tensors)
    weights = torch.arange(out.numel(), device=out.device).sin().view(out.shape)
    return torch.autograd.grad((out * weights).sum(), [tensor for tensor in tensors if tensor.requires_grad])


def assert_gradients(function, tensors, reference=None):
    """They are those of `reference`, by default the same function, in float64 on the CPU."""
    exact = [tensor.detach().cpu().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    for ours, theirs in zip(gradients(function, tensors), gradients(reference or function, exact), strict=True):
        assert (ours.cpu() - theirs).abs().max() <= 4e-3 * theirs.abs().max()


def assert_kernels_trained(server):
    if server.family:
        counts = tunekit.stats()
        assert {"_backward" in name for name in counts["kernels"]} == {False, True}, counts


@pytest.mark.parametrize("dims", [(64, 64), (36, 20)], ids=str)
@pytest.mark.parametrize("needed", ["qkv", "v"])
def test_grouped_and_broadcast_heads_get_sdpas_gradients(server, dims, needed):
    dim, v_dim = dims
    tensors = server.tensors((2, 6, 20, dim), (1, 2, 33, dim), (1, 2, 33, v_dim))
    leaves(tensor for name, tensor in zip("qkv", tensors, strict=True) if name in needed)
    arguments = {"is_causal": True, "enable_gqa": True}
    assert_gradients(partial(tunekit.attention, **arguments), tensors, partial(sdpa, **arguments))
    assert_kernels_trained(server)


def test_the_lse_has_a_gradient(server):
    def exact(q, k, v):
        return (q @ k.mT / 8).logsumexp(-1) + 0 * v.sum()

    tensors = leaves(server.qkv(1, 2, 20, 64))
    dq, dk, _ = gradients(exact, leaves([tensor.detach().double() for tensor in tensors]))
    ours = gradients(lambda *qkv: tunekit.attention(*qkv, return_lse=True)[1] + 0 * qkv[2].sum(), tensors)
    torch.testing.assert_close(ours[:2], (dq.half(), dk.half()), atol=2e-3, rtol=1e-2)
    assert not ours[2].any()
    assert_kernels_trained(server)


def test_any_layout_of_the_outputs_gradient_gives_the_same(server):
    tensors = leaves(server.qkv(1, 2, 24, 64))
    out = tunekit.attention(*tensors, deterministic=True)
    (wide,) = server.tensors((1, 2, 24, 65))
    for d_out in (wide[..., 1:], wide[..., :1].expand_as(out), wide[..., 1:].mT.contiguous().mT):
        strided, dense = (torch.autograd.grad(out, tensors, d, retain_graph=True) for d in (d_out, d_out.contiguous()))
        torch.testing.assert_close(strided, dense)


def test_a_sink_has_a_gradient(server):
    q, k, v = server.qkv(2, 1, 5, 64, keys=4)
    sinks = torch.tensor([math.log(4)], device=server.device, requires_grad=True)
    out = tunekit.attention(q * 0, k, v * 0 + 1, sinks=sinks)
    out.sum().backward()
    assert (out == 0.5).all() and sinks.grad.item() == pytest.approx(-0.25 * 10 * 64, rel=1e-3)


def test_a_packed_batch_with_sinks_and_stray_rows_has_gradients(server):
    def function(q, k, v, sinks):
        offsets = torch.tensor([0, 9, 9, 33], dtype=torch.int32, device=q.device)
        return tunekit.attention_varlen(q, k, v, offsets, offsets, 24, 24, is_causal=True, sinks=sinks)[:33]

    tensors = server.tensors(*[(40, 2, 64)] * 3) + server.tensors((2,), dtype=torch.float32)
    assert_gradients(function, leaves(tensors))
    assert_kernels_trained(server)


def test_alibi_slopes_get_their_gradient_from_pytorch(server):
    tensors = leaves(server.qkv(2, 2, 16, 64) + server.tensors((2,), dtype=torch.float32))
    assert_gradients(lambda q, k, v, slopes: tunekit.attention(q, k, v, alibi_slopes=slopes / 8), tensors)
    counts = tunekit.stats()
    assert not counts["kernels"] and sum(counts["fallbacks"].values()) == 4  # both passes, here and in float64


def test_autograds_errors_are_sdpas(kernel_server):
    q, k, v = leaves(kernel_server.qkv(1, 1, 16, 64))
    edited = q * 1
    out = tunekit.attention(edited, k, v)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        (dq.sum() + q.sum()).backward(retain_graph=True)
    edited.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_backward_pass_runs_batched_and_under_a_mode(kernel_server):
    q, k, v = leaves(kernel_server.qkv(1, 1, 16, 64))
    out = tunekit.attention(q, k, v)
    (d_outs,) = kernel_server.tensors((2, *out.shape))
    one_by_one = torch.stack([torch.autograd.grad(out, q, d_out, retain_graph=True)[0] for d_out in d_outs])
    (batched,) = torch.autograd.grad(out, q, d_outs, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(batched, one_by_one)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.autograd.grad(out, q, d_outs[0])[0], one_by_one[0])


def test_autocast_gives_gradients_of_the_inputs_dtype(kernel_server):
    def function(*tensors):
        with torch.autocast(kernel_server.device, torch.float16):
            return tunekit.attention(*tensors)

    assert_gradients(function, leaves(kernel_server.qkv(1, 2, 16, 64, dtype=torch.float32)), sdpa)
    assert_kernels_trained(kernel_server)


def test_a_deterministic_call_gets_kernels_with_no_entry(kernel_server):
    tensors = leaves(kernel_server.qkv(1, 1, 16, 64))
    assert tunekit.explain(*tensors, table=Table()).backend == "torch"
    assert tunekit.explain(*tensors, table=Table(), deterministic=True).backend == "tunekit"


@pytest.mark.parametrize("refused", ["forward", "backward"])
@pytest.mark.parametrize("compiled", [False, True])
def test_pytorch_serves_both_passes_if_either_binary_cannot_be_loaded(kernel_server, monkeypatch, refused, compiled):
    def make_plan(variant, *rest, real=planning.make_plan):
        if variant.spec.operation == refused:
            raise BuildError("the driver is too old")
        return real(variant, *rest)

    monkeypatch.setattr(planning, "make_plan", make_plan)
    torch.compiler.reset()
    attend = torch.compile(tunekit.attention, fullgraph=True, backend="aot_eager") if compiled else tunekit.attention
    with pytest.warns(UserWarning, match="the driver is too old"):
        assert_gradients(attend, leaves(kernel_server.qkv(1, 1, 16, 64)), sdpa)
    assert not tunekit.stats()["kernels"]


def test_torchs_switch_asks_for_the_deterministic_kernel(kernel_server, monkeypatch):
    specs, make_plan = [], planning.make_plan
    monkeypatch.setattr(planning, "make_plan", lambda v, *rest: specs.append(v.spec) or make_plan(v, *rest))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    for deterministic in (None, False):
        gradients(partial(tunekit.attention, deterministic=deterministic), leaves(kernel_server.qkv(1, 1, 16, 64)))
    assert [spec.deterministic for spec in specs if spec.backward][1::2] == [True, False]  # the others load ahead


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function_trains_on_kernels(kernel_server, backend):
    def function(q, k, v, sinks):
        return tunekit.attention(q, k, v, is_causal=True, sinks=sinks)

    torch.compiler.reset()
    tensors = kernel_server.qkv(2, 3, 20, 36) + kernel_server.tensors((3,), dtype=torch.float32)
    assert_gradients(torch.compile(function, fullgraph=True, dynamic=True, backend=backend), leaves(tensors), function)
    assert_kernels_trained(kernel_server)


def test_the_operator_keeps_its_promises_with_gradients(kernel_server):
    arguments = (*Operands(*leaves(kernel_server.qkv(1, 2, 9, 64))), *Settings(return_lse=True, deterministic=True))
    assert set(torch.library.opcheck(attention_op, arguments).values()) == {"SUCCESS"}


def dropped_weights(server, wrap=lambda function: function, seed=0):
    """With V the identity, the output is the weights, and with dO the identity so is dV, transposed."""
    q, k, _ = server.qkv(1, 2, 64, 64)
    identity = torch.eye(64, device=server.device, dtype=q.dtype).expand_as(q)
    v = identity.clone().requires_grad_()
    torch.manual_seed(seed)
    out = wrap(partial(tunekit.attention, dropout_p=0.25))(q / 4, k, v)
    out.backward(identity)
    assert torch.equal(out == 0, v.grad.mT == 0)
    return out == 0


def test_dropout_follows_torchs_seed_at_the_asked_rate(kernel_server):
    first, again, other = (dropped_weights(kernel_server, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_kernels_trained(kernel_server)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_drops_the_same_weights(kernel_server, reentrant):
    checkpointed = dropped_weights(kernel_server, lambda f: partial(checkpoint, f, use_reentrant=reentrant))
    assert torch.equal(checkpointed, dropped_weights(kernel_server))


def test_compiled_dropout_drops_the_same_weights_in_both_passes(kernel_server):
    torch.compiler.reset()
    assert dropped_weights(kernel_server, partial(torch.compile, fullgraph=True, backend="aot_eager")).any()
    assert_kernels_trained(kernel_server)


def test_a_replayed_training_step_drops_fresh_weights(gpu_server):
    q, k, _ = gpu_server.qkv(1, 2, 64, 64)
    identity = torch.eye(64, device="cuda", dtype=q.dtype).repeat(1, 2, 1, 1)

    def step():
        v = identity.clone().requires_grad_()
        out = tunekit.attention(q / 4, k, v, dropout_p=0.25)
        return out.detach(), torch.autograd.grad(out, v, identity)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, dv = step()
    patterns = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(out == 0, dv.mT == 0)
        patterns.append(out == 0)
    assert not torch.equal(*patterns)


@pytest.mark.parametrize("kv_heads", [16, 4])
def test_training_takes_no_more_memory_than_sdpas(gpu_server, kv_heads):
    tensors = leaves(gpu_server.tensors((2, 16, 4096, 128), *[(2, kv_heads, 4096, 128)] * 2))
    (d_out,) = gpu_server.tensors(tensors[0].shape)

    def peak(attend):
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(attend(*tensors, is_causal=True, enable_gqa=True), tensors, d_out)
        return torch.cuda.max_memory_allocated()

    assert peak(tunekit.attention) <= 1.01 * peak(sdpa)
