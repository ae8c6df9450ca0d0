"""Training through a mask that needs a gradient, and dropout beside an additive mask."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import tunekit
from tests.support.programs import PROGRAMS, T5, Batch, built
from tests.support.serving import Everywhere, servers, serving
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.operators import attention_op
from tunekit.select.forms import passes

COMPILED = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    torch.compiler.reset()
    yield from serving(*request.param, monkeypatch)


def assert_only_kernels_trained():
    counts = tunekit.stats()
    assert {"_backward" in name for name in counts["kernels"]} == {False, True} and not counts["fallbacks"], counts


def gradients(out, leaves):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return [gradient.float() for gradient in torch.autograd.grad(out, leaves, upstream, materialize_grads=True)]


@pytest.mark.parametrize(
    ("shape", "dim", "wrap"),
    [
        ((1, 2, 9, 21), 32, None),
        ((9, 21), 28, None),
        ((3, 1, 1, 21), 32, None),
        ((3, 2, 9, 21), 32, None),
        ((2, 9, 21), 28, COMPILED),
    ],
    ids=["shared", "two axes", "by key", "whole", "compiled"],
)
@pytest.mark.parametrize("alone", [False, True])
def test_a_bias_gets_sdpas_gradient(server, shape, dim, wrap, alone):
    tensors = server.qkv(3, 2, 9, dim, keys=21) + server.tensors(shape, seed=1)
    exact = [tensor.float().requires_grad_() for tensor in tensors]
    leaves = [tensor.requires_grad_() for tensor in tensors[3 * alone :]]
    attend = wrap(tunekit.attention) if wrap else tunekit.attention
    wanted = gradients(sdpa(*exact), exact[3 * alone :])
    for ours, theirs in zip(gradients(attend(*tensors), leaves), wanted, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).abs().max() < 4e-3 * theirs.abs().max()
    assert_only_kernels_trained()


def test_the_operator_keeps_its_promises_with_a_learned_bias(server):
    tensors = [tensor.requires_grad_() for tensor in server.qkv(2, 2, 9, 32) + server.tensors((1, 2, 9, 9))]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_static")
    arguments = (*Operands(*tensors), *Settings(return_lse=True))
    results = torch.library.opcheck(attention_op, arguments, test_utils=checks, atol=1e-3, rtol=1e-2)
    assert set(results.values()) == {"SUCCESS"}


class LacksOneBackwardPass(Everywhere):
    def __init__(self, server, learned):
        super().__init__(server.family, target_of(torch.device(server.device)))
        self.learned = learned

    def get(self, problem, gpu):
        return None if problem.backward and problem.mask_gradient == self.learned else super().get(problem, gpu)


@pytest.mark.parametrize("lacks_learned", [None, True, False])
def test_both_runs_of_a_checkpoint_drop_the_same_weights(server, lacks_learned):
    """With V the identity, the output is the weights, and with dO the identity so is dV, transposed."""

    def attend(v, table):
        return tunekit.attention(q / 4, k, v, table * 2, dropout_p=0.25)

    if lacks_learned is not None:
        tunekit.use_table(LacksOneBackwardPass(server, lacks_learned))
    q, k, _ = server.qkv(2, 1, 32, 32)
    identity = torch.eye(32).to(q).expand_as(q)
    v, table = identity.clone().requires_grad_(), q.new_zeros(32, 32, requires_grad=True)
    out = checkpoint(attend, v, table, use_reentrant=True)
    out.backward(identity)
    assert (out == 0).any() and torch.equal(out == 0, v.grad.mT == 0) and table.grad.any()
    assert bool(tunekit.stats()["kernels"]) == (lacks_learned is None)


def test_a_bundle_holds_both_backward_passes_of_dropout_with_a_bias():
    frozen = Problem.of(seq=8, dim=8, backward=True, mask="additive", dropout=0.1)
    assert passes(frozen) == [frozen, frozen.forward, replace(frozen, mask_gradient=True)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", [T5, PROGRAMS["swin"], PROGRAMS["encoder"]], ids=["t5", "swin", "encoder"])
def test_a_patched_model_trains_on_kernels_with_sdpas_gradients(server, program):
    def all_gradients(model):
        weights = list(model.parameters())
        out = program.call(model, Batch(2, 24, "right", server.device, weights[0].dtype))
        return dict(zip(dict(model.named_parameters()), gradients(out, weights), strict=True))

    model = built(program).to(server.device).train()
    exact, half = all_gradients(model), copy.deepcopy(model).half()
    theirs = all_gradients(half)
    with tunekit.patch_sdpa():
        ours = all_gradients(half)
    assert_only_kernels_trained()
    for name, right in exact.items():
        assert (ours[name] - right).norm() <= 3 * (theirs[name] - right).norm() + 1e-3 * right.norm(), name


def test_a_padded_encoder_with_dropout_trains_on_kernels(server):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 32, batch_first=True).to(server.device, torch.float16)
    (x,) = server.tensors((2, 8, 64))
    with tunekit.patch_sdpa():
        layer(x, src_key_padding_mask=x[..., 0] > 1).sum().backward()
    assert_only_kernels_trained()
