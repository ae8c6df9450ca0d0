"""torch.compile."""

import pytest
import torch

import tunekit
from tests.support.serving import Everywhere, assert_attention
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.operators import attention_op
from tunekit.table import Table


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, graphs):
    """Through AOTAutograd, which is where fake and real strides meet; `graphs` collects what was traced."""

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def layer(q, k, v):
    out = tunekit.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def test_one_graph_serves_every_length(server):
    graphs = []
    function = compiled(layer, graphs)
    for length, stance in ((17, "default"), (40, "fail_on_recompile")):
        tensors = server.tensors((3, length, 4, 64), (3, length, 2, 64), (3, length, 2, 64))
        with torch.compiler.set_stance(stance):
            assert torch.equal(function(*tensors), layer(*tensors))
    assert ("torch.ops.tunekit" in graphs[0]) == (server != ("cpu", None))
    server.assert_served()


@pytest.mark.gpu
def test_inductor_agrees_with_eager():
    q, k, v = torch.randn(3, 2, 130, 4, 64, dtype=torch.float16, device="cuda")
    function = torch.compile(layer, fullgraph=True, dynamic=True)
    for table in (Table(), Everywhere("triton", target_of(q.device))):
        tunekit.use_table(table)
        assert torch.equal(function(q, k, v), layer(q, k, v))
    tunekit.use_table(Table())


@pytest.mark.parametrize(("dim", "return_lse"), [(64, False), (63, True)])
def test_the_operator_keeps_its_promises(server, dim, return_lse):
    q, k, v = (tensor.transpose(1, 2) for tensor in server.qkv(2, 9, 2, dim))
    settings = Settings(is_causal=True, enable_gqa=True, return_lse=return_lse)
    assert set(torch.library.opcheck(attention_op, (*Operands(q, k, v), *settings)).values()) == {"SUCCESS"}


def test_features_and_packed_batches_compile(kernel_server):
    def function(q, k, v, offsets, slopes):
        longest = q.shape[0]
        arguments = {"window_size": (5, 0), "softcap": 9.0, "alibi_slopes": slopes, "return_lse": True, "scale": 0.2}
        return tunekit.attention_varlen(q, k, v, offsets, offsets, longest, longest, **arguments)

    offsets = torch.tensor([0, 7, 20], dtype=torch.int32, device=kernel_server.device)
    tensors = (*kernel_server.qkv(20, 2, 64), offsets, offsets[1:] / 64)
    torch.testing.assert_close(compiled(function, [])(*tensors), function(*tensors), atol=0, rtol=0)
    kernel_server.assert_served()


def test_the_longest_sequence_may_be_found_inside_the_graph(kernel_server):
    def function(x, offsets):
        longest = offsets.diff().max().item()
        return tunekit.attention_varlen(x, x, x, offsets, offsets, longest, longest)

    graph, (x,) = compiled(function, []), kernel_server.tensors((20, 2, 64))
    for middle, stance in ((7, "default"), (2, "fail_on_recompile")):
        offsets = torch.tensor([0, middle, 20], dtype=torch.int32, device=x.device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(graph(x, offsets), function(x, offsets))
    kernel_server.assert_served()


def test_a_graph_uses_the_table_that_it_is_given(kernel_server):
    q, k, v = kernel_server.qkv(1, 1, 16, 64)
    function = compiled(lambda table: tunekit.attention(q, k, v, table=table), [])
    for table in (Table(), Table(), Everywhere("triton", target_of(q.device))):
        assert_attention(function(table), q, k, v)
    assert [sum(counts.values()) for counts in tunekit.stats().values()] == [1, 2]


@pytest.mark.parametrize("arguments", [{"is_causal": True}, {"window_size": (3, 3), "softcap": 5.0}])
def test_gradients_pass_through_a_graph(kernel_server, arguments):
    def loss(q, k, v):
        return tunekit.attention(q, k, v, **arguments).square().sum()

    tensors = [tensor.requires_grad_() for tensor in kernel_server.qkv(2, 3, 16, 64)]
    gradients = torch.autograd.grad(compiled(loss, [])(*tensors), tensors)
    torch.testing.assert_close(gradients, torch.autograd.grad(loss(*tensors), tensors), atol=1e-2, rtol=1e-2)


def test_a_patched_model_compiles(kernel_server):
    graphs, tensors = [], kernel_server.qkv(1, 2, 16, 64)
    with tunekit.patch_sdpa():
        out = compiled(lambda *x: torch.nn.functional.scaled_dot_product_attention(*x), graphs)(*tensors)
    assert_attention(out, *tensors)
    kernel_server.assert_served()
