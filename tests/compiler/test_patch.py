"""Under `patch_sdpa` and `record`, PyTorch behaves as it does without."""

import contextlib
import functools
import re
import threading
import warnings

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as alias
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tunekit
from tests.support.serving import servers, serving

CLOSE = {"atol": 2e-2, "rtol": 2e-2}


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


@pytest.fixture(params=["patch", "record"])
def taken_over(request, tmp_path):
    @contextlib.contextmanager
    def recording():
        with warnings.catch_warnings(action="ignore"), tunekit.record(tmp_path / "shapes.csv"):
            yield

    return tunekit.patch_sdpa if request.param == "patch" else recording


def kernel_calls():
    return sum(tunekit.stats(reset=True)["kernels"].values())


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask=None):
        return functional.scaled_dot_product_attention(q, k, v, mask)


def masked(server, length):
    mask = torch.rand(length, length, generator=torch.Generator().manual_seed(0)) < 0.8
    return *server.qkv(1, 2, length, 64), mask.to(server.device)


def test_every_name_for_sdpa_is_served_until_the_last_patch_ends(server):
    tensors, held = server.qkv(1, 2, 16, 64), functools.partial(alias, is_causal=False)
    wanted = alias(*tensors)
    first, second = tunekit.patch_sdpa(), tunekit.patch_sdpa()
    first.undo()
    with second, torch.device(server.device):  # which is a function mode
        for function in (alias, held, Attend()):
            torch.testing.assert_close(function(*tensors), wanted, **CLOSE)
    assert kernel_calls() == 3
    assert torch.equal(alias(*tensors), wanted) and tunekit.stats() == {"kernels": {}, "fallbacks": {}}


def test_what_no_kernel_serves_is_one_call_of_sdpa(server):
    q, k, v, mask = masked(server, 16)
    tensors = q.float().requires_grad_(), k.float(), v.float(), mask

    def operators():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out = alias(*tensors)
        return out, [event.name for event in profile.events() if event.name.startswith("aten::")]

    wanted, plain = operators()
    with tunekit.patch_sdpa():
        alias(*tensors)
        out, patched = operators()
    out.sum().backward()
    assert torch.equal(out, wanted) and patched == plain
    assert list(tunekit.stats()["fallbacks"].values()) == [3]


def test_tunekits_own_fallback_is_not_patched(server):
    with tunekit.patch_sdpa():
        tunekit.attention(*server.qkv(1, 2, 16, 64), table=tunekit.Table())
    assert list(tunekit.stats()["fallbacks"].values()) == [1] and kernel_calls() == 0


def test_a_repeated_call_follows_a_change_of_table_scale_or_address(server):
    q, k, v = server.qkv(1, 2, 16, 64)
    shifted = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    wanted = alias(q, k, v, scale=0.3)
    with tunekit.patch_sdpa():
        alias(q, k, v, scale=0.1)
        for query in (q, q, shifted):
            torch.testing.assert_close(alias(query, k, v, scale=0.3), wanted, **CLOSE)
        tunekit.use_table(tunekit.Table())
        assert torch.equal(alias(q, k, v, scale=0.3), wanted)
    assert kernel_calls() == 4


def test_a_causal_bias_keeps_its_meaning(server, taken_over):
    tensors, bias = server.qkv(1, 2, 3, 64, keys=32), causal_lower_right(3, 32)
    wanted = alias(*tensors, torch.ones(3, 32, dtype=torch.bool, device=server.device).tril(29))
    with taken_over():
        for function in (alias, Attend()):
            torch.testing.assert_close(function(*tensors, bias), wanted, **CLOSE)


@pytest.mark.parametrize("known_by", ["lookup", "earlier name", "later name"])
def test_subclasses_and_modes_get_their_calls(server, taken_over, known_by):
    q, k, v = server.qkv(1, 2, 16, 64)
    with taken_over():
        saved = {"earlier name": alias, "later name": functional.scaled_dot_product_attention}

        def is_sdpa(func):
            return func is saved.get(known_by, functional.scaled_dot_product_attention)

        class Overriding(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return "subclass" if is_sdpa(func) else super().__torch_function__(func, types, args, kwargs)

        class Mode(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return "mode" if is_sdpa(func) else func(*args, **kwargs or {})

        for function in (alias, Attend()):
            function(q, k, v)
            assert function(q, k.as_subclass(Overriding), v) == "subclass"
            with Mode():
                assert function(q, k, v) == "mode"


def test_dispatch_modes_and_transforms_see_pytorchs_operators(server, taken_over):
    q, k, v = server.qkv(2, 2, 16, 64)

    def observed():
        with FlopCounterMode(display=False) as counter:
            alias(q, k, v)
        with warnings.catch_warnings(action="ignore"):
            per_sample = torch.vmap(torch.func.grad(lambda *x: alias(*x).square().sum()))(q[None], k[None], v[None])
        return counter.get_flop_counts(), per_sample

    wanted_flops, wanted = observed()
    with taken_over():
        flops, per_sample = observed()
    assert flops == wanted_flops
    torch.testing.assert_close(per_sample, wanted, **CLOSE)


@pytest.mark.filterwarnings("ignore")
def test_scripts_and_symbolic_traces_work(server, taken_over):
    tensors = server.qkv(1, 2, 16, 64)

    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v)

    wanted = attend(*tensors)
    with taken_over():
        for graph in (torch.jit.script(attend), torch.fx.symbolic_trace(attend), torch.jit.trace(attend, tensors)):
            torch.testing.assert_close(graph(*tensors), wanted, **CLOSE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_only_pytorchs_operators_and_any_length(server, taken_over, strict):
    length = torch.export.Dim("length", min=2, max=512)

    def exported():
        shapes = ({2: length}, {2: length}, {2: length}, {0: length, 1: length})
        program = torch.export.export(Attend(), masked(server, 20), dynamic_shapes=shapes, strict=strict)
        return program, [str(node.target) for node in program.graph.nodes]

    with taken_over():
        program, operators = exported()
        assert "tunekit" not in str(program.run_decompositions({}).graph)
    assert operators == exported()[1]
    torch.testing.assert_close(program.module()(*masked(server, 32)), alias(*masked(server, 32)), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_marked_length_stays_dynamic(server, dtype):
    torch.compiler.reset()
    compiled = torch.compile(Attend(), backend="aot_eager", fullgraph=True)
    for length in (20, 28):
        *tensors, mask = masked(server, length)
        tensors = [tensor.to(dtype) for tensor in tensors]
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 2)
        torch._dynamo.mark_dynamic(mask, [0, 1])
        with tunekit.patch_sdpa(), torch.compiler.set_stance("default" if length == 20 else "fail_on_recompile"):
            out = compiled(*tensors, mask)
        torch.testing.assert_close(out, alias(*tensors, mask), **CLOSE)
    assert kernel_calls() == (2 if dtype == torch.float16 else 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_that_was_compiled_before_the_patch_is_served(server, mode):
    torch.compiler.reset()
    compiled, tensors = torch.compile(Attend(), backend="aot_eager", fullgraph=True), server.qkv(1, 2, 16, 64)
    with mode():
        wanted = compiled(*tensors)
        with tunekit.patch_sdpa():
            torch.testing.assert_close(compiled(*tensors), wanted, **CLOSE)
    assert kernel_calls() == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_are_sdpas(server, backend):
    torch.compiler.reset()
    tensors = [tensor.requires_grad_() for tensor in server.qkv(1, 2, 16, 64)]
    wanted = torch.autograd.grad(alias(*tensors).square().sum(), tensors)
    with tunekit.patch_sdpa():
        out = (torch.compile(Attend(), backend=backend) if backend else alias)(*tensors)
        torch.testing.assert_close(torch.autograd.grad(out.square().sum(), tensors), wanted, **CLOSE)


def test_a_selective_checkpoint_may_save_everything(server, taken_over):
    q, k, v, mask = masked(server, 16)
    q.requires_grad_()

    def block(q):
        with torch.no_grad():
            frozen = alias(q, k, v, mask)
        return alias(q, k, frozen, mask).square()

    def gradient():
        def contexts():
            save = checkpoint.CheckpointPolicy.MUST_SAVE
            return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: save)

        out = checkpoint.checkpoint(block, q, use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(out.sum(), q)

    wanted = gradient()
    with taken_over():
        torch.testing.assert_close(gradient(), wanted, **CLOSE)


def test_the_math_back_end_still_gives_second_derivatives(server):
    q, k, v = server.qkv(1, 2, 16, 64)
    q.requires_grad_()

    def second():
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(alias(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.sum(), q)[0]

    wanted = second()
    with tunekit.patch_sdpa():
        assert torch.equal(second(), wanted)


@pytest.mark.parametrize("v_dim", [64, 32])
@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("order", ["bhl", "blh", "lbh", "hbl"])
def test_the_output_is_laid_out_as_sdpas(server, order, mask, v_dim):
    sizes = {"b": 2, "h": 3, "l": 16}
    stored = server.tensors(*[(*(sizes[axis] for axis in order), dim) for dim in (64, 64, v_dim)])
    tensors = [tensor.permute(*map(order.index, "bhl"), 3) for tensor in stored]
    tensors += [masked(server, 16)[3]] * mask
    wanted = alias(*tensors)
    with tunekit.patch_sdpa():
        first, out = alias(*tensors), alias(*tensors)
    assert first.stride() == out.stride() == wanted.stride() and kernel_calls() == 2
    torch.testing.assert_close(out, wanted, **CLOSE)


def outcome(function, *args, **kwargs):
    """The result's strides, or the error."""
    try:
        return function(*args, **kwargs).stride()
    except RuntimeError as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dim", [64, 20])
@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("token_major", [False, True])
def test_a_repeated_call_has_the_strides_and_errors_of_the_back_ends_that_are_allowed(server, token_major, mask, dim):
    tensors = [x.transpose(1, 2) for x in server.qkv(2, 16, 3, dim)] if token_major else server.qkv(2, 3, 16, dim)
    tensors += [masked(server, 16)[3]] * mask
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    choices = [[backend] for backend in fused] + [[backend, SDPBackend.MATH] for backend in fused]
    choices += [fused, fused[::-1], [*fused[1:], fused[0]], [SDPBackend.MATH, *fused]]

    def outcomes():
        found = [outcome(alias, *tensors)]
        for backends in choices:
            with sdpa_kernel(backends, set_priority=True):
                found.append(outcome(alias, *tensors))
        return found

    wanted = outcomes()
    with tunekit.patch_sdpa():
        assert outcomes() == outcomes() == wanted
    assert kernel_calls() == 2 * sum(isinstance(found[0], int) for found in wanted)


@pytest.mark.parametrize("fault", ["dtype", "head dim", "mask"])
def test_a_refused_call_raises_sdpas_own_error(server, fault):
    def refusal(length):
        """Each has its own length: torch 2.11 crashes when it is given a second time a call that cuDNN has refused."""
        q, k, v = server.qkv(1, 2, length, 64)
        calls = {"dtype": (q, k.float(), v), "head dim": (q, k[..., :32], v), "mask": (q, k, v, q[0, 0, :5, :7].bool())}
        kind, message = outcome(alias, *calls[fault])
        return kind, re.sub(r"\d+", "", message)

    wanted = refusal(16)
    with tunekit.patch_sdpa():
        assert refusal(24) == wanted


def test_patches_may_come_and_go_while_another_thread_attends():
    x, stop, results = torch.randn(1, 1, 4, 8), threading.Event(), []
    wanted = alias(x, x, x)

    def attend():
        while not stop.is_set():
            results.append(torch.equal(alias(x, x, x), wanted))

    thread = threading.Thread(target=attend)
    thread.start()
    while len(results) < 500 and thread.is_alive():
        with tunekit.patch_sdpa():
            alias(x, x, x)
    stop.set()
    thread.join()
    assert len(results) >= 500 and all(results)
