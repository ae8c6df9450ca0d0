"""Under a patch, a training program may do between the two passes what SDPA lets it do."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import tunekit
from tests.support.serving import servers, serving
from tunekit.shapes import read_shapes

FUSED, UNFUSED = (1, 2, 16, 32), (1, 1, 2, 16, 32)  # only the math back end takes five axes


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def assert_alike(program, kernel_calls):
    """The second run takes the route that the first has left."""
    wanted = program()
    with tunekit.patch_sdpa():
        for _ in range(2):
            torch.testing.assert_close(program(), wanted, atol=3e-2, rtol=2e-2)
            counts = tunekit.stats(reset=True)
            assert sum(counts["kernels"].values()) == kernel_calls and not counts["fallbacks"]


def padding(server):
    return torch.arange(16, device=server.device)[None] < 12


@pytest.mark.parametrize("shape", [FUSED, UNFUSED])
def test_a_boolean_mask_may_be_written_to(server, shape):
    def pointer_network():
        tensors, unvisited, loss = [x.requires_grad_() for x in server.qkv(*shape)], padding(server), 0
        for visited in range(2):
            loss = loss + sdpa(*tensors, unvisited.expand(16, -1)).square().sum()
            unvisited[:, visited] = False
        return torch.autograd.grad(loss, tensors)

    assert_alike(pointer_network, kernel_calls=4)


def test_where_sdpa_takes_its_math_back_end_the_inputs_and_the_output_may_be_written_to(server):
    def program():
        leaves = [x.requires_grad_() for x in server.qkv(*UNFUSED)]
        tensors = [*(leaf.clone() for leaf in leaves), *server.tensors((16, 16))]
        out = sdpa(*tensors)
        for tensor in (*tensors, out):
            tensor += 1
        return torch.autograd.grad(out.square().sum(), leaves)

    assert_alike(program, kernel_calls=2)


@pytest.mark.parametrize("kind", ["causal", "masked", "checkpointed"])
def test_where_sdpa_takes_its_math_back_end_there_is_a_second_derivative(server, kind):
    options = {"attn_mask": padding(server)} if kind == "masked" else {"is_causal": True}

    def gradient_penalty():
        x, v = server.tensors(UNFUSED, UNFUSED)
        x.requires_grad_()

        def attend(x):
            return sdpa(x, x, v, scale=0.05, **options)

        out = checkpoint(attend, x, use_reentrant=False) if kind == "checkpointed" else attend(x)
        (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    assert_alike(gradient_penalty, kernel_calls=2 if kind == "checkpointed" else 1)


def test_a_call_that_is_served_on_copies_is_recorded_once(server, tmp_path):
    tensors = [x.requires_grad_() for x in server.qkv(*FUSED)]
    with tunekit.patch_sdpa(), tunekit.record(tmp_path / "shapes.csv"):
        sdpa(*tensors, padding(server))
    assert [shape.calls for shape in read_shapes(tmp_path / "shapes.csv")] == [1, 1]
