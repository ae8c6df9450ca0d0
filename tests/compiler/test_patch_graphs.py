"""Compiled graphs and checkpoints under a patch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tunekit
from tests.support.serving import servers, serving
from tunekit.bounded import Bounded
from tunekit.integrations.patch import state

CLOSE = {"atol": 2e-2, "rtol": 2e-2}


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(state, "dropout_may_be_replayed", False)
    tunekit.patch_sdpa().undo()  # with it go the overrides that an earlier test's dropout has left
    yield from serving(*request.param, monkeypatch)


def kernel_calls():
    return sum(tunekit.stats(reset=True)["kernels"].values())


def attend(q, k, v, dropout_p=0.0):
    return sdpa(q, k, v, dropout_p=dropout_p)


def test_a_query_that_is_written_in_strided_halves_compiles(server):
    def rotated(x):
        q = torch.empty_like(x)
        q[..., 0::2], q[..., 1::2] = x[..., 1::2], x[..., 0::2]
        return sdpa(q.transpose(1, 2), x.transpose(1, 2), x.transpose(1, 2))

    (x,) = server.tensors((1, 16, 2, 64))
    wanted = rotated(x)
    with tunekit.patch_sdpa():
        torch.testing.assert_close(torch.compile(rotated, backend="aot_eager")(x), wanted, **CLOSE)
    assert kernel_calls() == 1


def test_a_graph_is_compiled_once_and_served_while_a_patch_lasts(server):
    compiled, tensors = torch.compile(attend, backend="aot_eager"), server.qkv(1, 2, 16, 64)
    wanted = compiled(*tensors)
    with torch.compiler.set_stance("fail_on_recompile"):
        with tunekit.patch_sdpa():
            torch.testing.assert_close(compiled(*tensors), wanted, **CLOSE)
        assert torch.equal(compiled(*tensors), wanted)
    assert kernel_calls() == 1


def test_a_graph_from_the_disk_cache_is_served_in_another_thread(server, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    tensors = server.qkv(1, 2, 16, 64)
    wanted = torch.compile(attend)(*tensors)
    torch.compiler.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    with tunekit.patch_sdpa(), ThreadPoolExecutor() as pool:
        torch.testing.assert_close(pool.submit(torch.compile(attend), *tensors).result(), wanted, **CLOSE)
    assert kernel_calls() == 1 and counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


def test_dynamo_leaves_the_patch_alone_where_it_runs_a_function_eagerly(server):
    eager = torch.compiler.disable(attend, recursive=False)
    counter, tensors = CompileCounter(), server.qkv(1, 2, 16, 64)
    with tunekit.patch_sdpa():
        torch.compile(lambda *tensors: eager(*tensors), backend=counter)(*tensors)
    assert kernel_calls() == 1 and counter.frame_count == 0


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_selective_checkpoint_saves_the_kernels_results(server, backend):
    kinds = ("flash_attention", "flash_attention_for_cpu", "cudnn_attention", "efficient_attention")
    saved = [getattr(torch.ops.aten, f"_scaled_dot_product_{kind}").default for kind in kinds]
    contexts = partial(create_selective_checkpoint_contexts, saved)
    tensors = [tensor.requires_grad_() for tensor in server.qkv(1, 2, 16, 64)]

    def loss(*tensors):
        return checkpoint(lambda *x: attend(*x).square(), *tensors, use_reentrant=False, context_fn=contexts).sum()

    wanted = torch.autograd.grad(loss(*tensors), tensors)
    with tunekit.patch_sdpa():
        found = torch.autograd.grad((torch.compile(loss, backend=backend) if backend else loss)(*tensors), tensors)
    torch.testing.assert_close(found, wanted, **CLOSE)
    assert kernel_calls() == 2  # each pass once


def test_the_fallback_is_pytorchs_in_both_passes(server):
    tensors = [tensor.requires_grad_() for tensor in server.qkv(1, 2, 16, 64)]
    with tunekit.patch_sdpa():
        torch.compile(attend, backend="aot_eager")(*tensors).sum().backward()
        assert kernel_calls() == 2
        tunekit.attention(*tensors, table=tunekit.Table()).sum().backward()
    assert list(tunekit.stats()["fallbacks"].values()) == [2] and kernel_calls() == 0


def checkpointed_dropout(server, patched_pass, how):
    """The loss, and what V's gradient makes of it. The output is linear in V, so they agree if the dropout does."""
    q, k, v = (tensor.requires_grad_() for tensor in server.qkv(1, 2, 16, 64))
    block = partial(checkpoint, attend, use_reentrant=how == "reentrant")
    if how == "compiled":
        block = torch.compile(block, backend="aot_eager")
    with tunekit.patch_sdpa() if patched_pass == "forward" else contextlib.nullcontext():
        out = block(q, k, v, 0.5)
    with tunekit.patch_sdpa() if patched_pass == "backward" else contextlib.nullcontext():
        out.backward(out.detach())
    return float(out.detach().double().square().sum()), float((v.grad.double() * v.detach()).sum())


@pytest.mark.parametrize("how", ["reentrant", "compared", "compiled"])
@pytest.mark.parametrize("patched_pass", ["forward", "backward"])
def test_a_checkpoint_drops_the_same_weights_again_when_a_patch_has_begun_or_ended(server, patched_pass, how):
    loss, from_gradient = checkpointed_dropout(server, patched_pass, how)
    assert from_gradient == pytest.approx(loss, 5e-3)
    fused = server.device == "cuda" or how != "compiled"  # on a CPU, a graph holds the formula of dropout
    assert kernel_calls() == (3 if fused and patched_pass == "forward" else 0)


def test_a_checkpoint_of_frozen_attention_drops_the_same_weights_after_the_patch_has_ended(server):
    """Such a call saves nothing, so comparing the saved tensors of both runs does not tell who served it."""
    tensors, gain = server.qkv(1, 2, 16, 64), torch.ones((), device=server.device, requires_grad=True)
    with tunekit.patch_sdpa():
        out = checkpoint(lambda gain: attend(*tensors, 0.5).float() * gain, gain, use_reentrant=False)
    out.backward(out.detach())
    torch.testing.assert_close(gain.grad, out.square().sum())


def test_a_checkpoint_drops_the_same_weights_again_after_any_number_of_other_calls(server, monkeypatch):
    monkeypatch.setattr(state, "_draws", Bounded(0))
    with tunekit.patch_sdpa():
        loss, from_gradient = checkpointed_dropout(server, "both", "reentrant")
    assert from_gradient == pytest.approx(loss, 5e-3) and kernel_calls() == 3
