"""The operators of SDPA's fused back ends, under a patch. With no GPU, the interpreter stands behind the CUDA ones."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import save_on_cpu

import tunekit
from tests.support.serving import servers, serving
from tunekit.integrations.patch import leaves
from tunekit.runtime.torch_private.sdpa_leaves import CUDNN, EFFICIENT, FLASH
from tunekit.select.choice import Chooser
from tunekit.select.prediction import Pick

aten = torch.ops.aten
CLOSE = {"atol": 2e-2, "rtol": 2e-2}
LEAVES = {
    "flash": lambda q, k, v, mask, p, causal: aten._scaled_dot_product_flash_attention(q, k, v, p, causal),
    "cudnn": lambda q, k, v, mask, p, causal: aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, p, causal),
    "efficient": lambda q, k, v, mask, p, causal: aten._scaled_dot_product_efficient_attention(
        q, k, v, mask, True, p, causal
    ),
}


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    if request.param[0] == "cuda":
        yield from serving(*request.param, monkeypatch)
        return

    def pytorchs_kernel(*args, **kwargs):
        raise NotImplementedError("PyTorch's kernel")

    library, on_cpu = torch.library.Library("aten", "IMPL"), []
    for leaf in (FLASH, CUDNN, EFFICIENT):
        library.impl(leaf.operator, pytorchs_kernel, "CPU")
        library.impl(f"{leaf.operator}_backward", pytorchs_kernel, "CPU")
        on_cpu.append(leaves.PatchedLeaf(leaf, "CPU"))
    monkeypatch.setattr(leaves, "PATCHED", leaves.PATCHED + on_cpu)
    yield from serving(*request.param, monkeypatch)
    for patched in on_cpu:
        patched.forward_override.set(installed=False)
        patched.backward_override.set(installed=False)
    library._destroy()


def kernel_calls():
    return sum(tunekit.stats(reset=True)["kernels"].values())


def inputs(server, order="blh", rows=20, v_dim=32):
    sizes = {"b": 2, "h": 2, "l": rows}
    stored = server.tensors(*[(*(sizes[axis] for axis in order), dim) for dim in (32, 32, v_dim)])
    return [tensor.permute(*map(order.index, "bhl"), 3).requires_grad_() for tensor in stored]


def padding(q):
    """It hides every key from the last row, and is laid out as SDPA hands it to the efficient back end."""
    batch, heads, rows, _ = q.shape
    mask = q.new_zeros(batch, 1, rows, 24)
    mask[0, ..., 13:] = mask[..., -1, :] = -math.inf
    return mask[..., :rows].expand(-1, heads, -1, -1)


def formula(q, k, v, mask, causal):
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[-1]) + (0 if mask is None else mask)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    sees_a_key = (scores > -math.inf).any(-1, keepdim=True)
    weights = scores.masked_fill(~sees_a_key, 0).softmax(-1) * sees_a_key
    return (weights @ v.double()).to(q.dtype), scores.logsumexp(-1).float()


def both_passes(leaf, q, k, v, mask, causal):
    results = leaf(q, k, v, mask, 0.0, causal)
    return *results, *torch.autograd.grad(results[0].square().sum(), (q, k, v))


CASES = [(leaf, "causal") for leaf in LEAVES]
CASES += [(leaf, kind) for leaf in ("cudnn", "efficient") for kind in ("masked", "narrow v")]


@pytest.mark.parametrize("order", ["bhl", "blh", "lbh"])
@pytest.mark.parametrize(("leaf", "kind"), CASES)
def test_results_are_right_and_as_the_meta_functions_promise(server, leaf, kind, order):
    q, k, v = inputs(server, order, v_dim=16 if kind == "narrow v" else 32)
    mask, causal = padding(q) if kind == "masked" else None, kind == "causal"
    with tunekit.patch_sdpa():
        found = both_passes(LEAVES[leaf], q, k, v, mask, causal)
    assert kernel_calls() == 2

    with FakeTensorMode() as mode:
        fakes = [None if tensor is None else mode.from_tensor(tensor) for tensor in (q, k, v, mask)]
        promised = both_passes(LEAVES[leaf], *fakes, causal)
    for ours, theirs in zip(found, promised, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
            assert ours.data_ptr() % 16 == 0
        else:
            assert ours == theirs

    out, lse = formula(q, k, v, mask, causal)
    wanted = out, lse, *torch.autograd.grad(out.square().sum(), (q, k, v))
    torch.testing.assert_close((found[0], found[1].flatten(2)[..., :20], *found[-3:]), wanted, **CLOSE)


def assert_one_dropout_in_both_passes(out, v):
    """The output is linear in V, so V times its gradient sums to the loss only if both passes drop alike."""
    (d_v,) = torch.autograd.grad(out, v, out.detach())
    assert float((d_v.double() * v.detach()).sum()) == pytest.approx(float(out.detach().double().square().sum()), 5e-3)


@pytest.mark.parametrize("leaf", LEAVES)
def test_the_backward_pass_drops_the_kernels_weights_after_the_patch_has_ended(server, leaf):
    q, k, v = inputs(server)
    with tunekit.patch_sdpa():
        out, other = (LEAVES[leaf](q, k, v, None, 0.5, False)[0] for _ in range(2))
    assert_one_dropout_in_both_passes(out, v)
    assert kernel_calls() == 3 and not torch.equal(out, other)


@pytest.mark.parametrize("leaf", ["cudnn", "efficient"])
def test_dropout_with_a_mask_is_served(server, leaf):
    q, k, v = inputs(server)
    with tunekit.patch_sdpa():
        assert_one_dropout_in_both_passes(LEAVES[leaf](q, k, v, padding(q), 0.5, False)[0], v)
    assert kernel_calls() == 2


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_learned_bias_gets_its_gradient_in_a_compiled_graph(server, dropout_p):
    torch.compiler.reset()
    q, k, v = inputs(server)
    q = q.detach()[:1].repeat(2, 1, 1, 1)
    bias = server.tensors((1, 2, 20, 24))[0].requires_grad_()

    def attend(q, k, v, bias):
        return LEAVES["efficient"](q, k, v, bias[..., :20].expand(2, -1, -1, -1), dropout_p, False)[0]

    with tunekit.patch_sdpa():
        out = torch.compile(attend, fullgraph=True)(q, k, v, bias)
        d_k, d_bias = torch.autograd.grad(out.square().sum(), (k, bias))
    assert kernel_calls() == 2
    # dK = scale * dS^T Q, whatever was dropped. The entries have one Q, and the bias has the sum of their dS.
    torch.testing.assert_close(d_bias[0, ..., :20].mT @ q[0] / math.sqrt(32), d_k.sum(0), **CLOSE)


@pytest.mark.parametrize("server", servers(("cpu", "triton")), indirect=True)
def test_no_kernel_makes_a_backward_pass_without_the_lse(server):
    q, k, v = inputs(server)
    with tunekit.patch_sdpa():
        LEAVES["efficient"](q, k, v, None, 0.0, False)  # from here on, backward passes are overridden too
        out = aten._scaled_dot_product_efficient_attention(q, k, v, padding(q).requires_grad_(), False)[0]
        with pytest.raises(NotImplementedError, match="PyTorch's kernel"):
            out.sum().backward()


@pytest.mark.parametrize("leaf", LEAVES)
def test_inductors_checks_of_the_results_hold(server, leaf):
    torch.compiler.reset()
    q, k, v = inputs(server, "bhl")
    attend = torch.compile(lambda *tensors: LEAVES[leaf](*tensors, None, 0.5, True)[0], fullgraph=True)
    with tunekit.patch_sdpa():
        assert_one_dropout_in_both_passes(attend(q, k, v), v)
    assert kernel_calls() == 2


gpu_only = pytest.mark.parametrize("server", servers(("cuda", "cuda_sm90")), indirect=True)


@gpu_only
@pytest.mark.parametrize("leaf", LEAVES)
def test_each_dropout_keeps_its_backward_pass_where_saved_tensors_are_offloaded(server, leaf):
    q, k, v = inputs(server, rows=64)
    with save_on_cpu(pin_memory=True):
        theirs = LEAVES[leaf](q, k, v, None, 0.5, False)[0]
        with tunekit.patch_sdpa():
            ours = LEAVES[leaf](q, k, v, None, 0.5, False)[0]
    with tunekit.patch_sdpa():
        assert_one_dropout_in_both_passes(theirs, v)
    assert_one_dropout_in_both_passes(ours, v)
    assert kernel_calls() == 2


@gpu_only
@pytest.mark.parametrize("leaf", LEAVES)
def test_inductors_cuda_graphs_drop_new_weights_and_the_same_in_both_passes(server, leaf):
    torch.compiler.reset()
    (q, k, v), seen = inputs(server, rows=64), set()
    attend = torch.compile(lambda *tensors: LEAVES[leaf](*tensors, None, 0.5, True)[0], mode="reduce-overhead")
    with tunekit.patch_sdpa():
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            out = attend(q, k, v)
            seen.add(float(out.detach().float().sum()))
            assert_one_dropout_in_both_passes(out, v)
    assert len(seen) == 5 and 2 <= kernel_calls() < 10  # replays are not counted


@gpu_only
def test_pytorch_makes_the_backward_pass_of_a_flash_call_where_it_is_faster(server, monkeypatch):
    q, k, v = inputs(server)
    choose, leave = Chooser.choose, (Pick(None, "SDPA is faster"), None)
    monkeypatch.setattr(Chooser, "choose", lambda self, p, *args: leave if p.backward else choose(self, p, *args))
    torch.compiler.reset()
    attend = torch.compile(lambda *tensors: LEAVES["flash"](*tensors, None, 0.0, True)[0], backend="aot_eager")
    wanted = torch.autograd.grad(formula(q, k, v, None, True)[0].square().sum(), (q, k, v))
    with tunekit.patch_sdpa():
        torch.testing.assert_close(torch.autograd.grad(attend(q, k, v).square().sum(), (q, k, v)), wanted, **CLOSE)
    assert list(tunekit.stats()["fallbacks"].values()) == [1] and kernel_calls() == 1
