"""PyTorch's ways: gradients, autocast, transforms, threads, and what a remembered call must not be mistaken for."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.flop_counter import FlopCounterMode

import tunekit
from tests.support.serving import assert_attention, attend_and_check


@pytest.mark.parametrize("which", range(4))
def test_any_input_gets_its_gradient(server, which):
    tensors = [*server.qkv(1, 2, 16, 64), server.tensors((16, 16))[0]][: max(which + 1, 3)]
    tensors[which].requires_grad_()
    with torch.no_grad():
        attend_and_check(*tensors)
    (gradient,) = torch.autograd.grad(tunekit.attention(*tensors).square().sum(), tensors[which])
    (wanted,) = torch.autograd.grad(sdpa(*(x.double() for x in tensors)).square().sum(), tensors[which])
    torch.testing.assert_close(gradient, wanted, atol=2e-2, rtol=1e-2)


def test_dropout_is_applied(server):
    q, k, _ = server.qkv(1, 2, 64, 64)
    identity = torch.eye(64, dtype=q.dtype, device=q.device).repeat(1, 2, 1, 1)
    for extra in ({}, {"softcap": 20.0}):
        weights = tunekit.attention(q, k, identity, **extra)
        dropped = tunekit.attention(q, k, identity, dropout_p=0.5, **extra)
        assert 0.4 < (dropped == 0).float().mean() < 0.6
        torch.testing.assert_close(dropped, torch.where(dropped == 0, 0, 2 * weights), atol=1e-3, rtol=1e-2)


def test_autocast_decides_the_dtype(server):
    q, k, v = server.qkv(1, 2, 16, 64, dtype=torch.bfloat16)
    attend_and_check(q, k, v)
    with torch.autocast(server.device, torch.bfloat16):
        outs = [tunekit.attention(q.float(), k.float(), v), tunekit.attention(q, k, v)]
    with torch.autocast(server.device, torch.float16):
        half = tunekit.attention(q, k, v)
    for out in outs:
        assert_attention(out, q, k, v)
    assert_attention(half, q.half(), k.half(), v.half())
    server.assert_served()


def test_inference_mode(server):
    q, k, v = server.qkv(1, 2, 16, 64)
    with torch.inference_mode():
        out = attend_and_check(q.clone(), k, v)
    assert out.is_inference()
    assert not attend_and_check(q, k, v).is_inference()
    server.assert_served()


def test_threads_get_their_own_results(server):
    inputs = [server.qkv(1, 1, 16 + seed % 3, 64, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda tensors: tunekit.attention(*tensors), inputs))
    for out, tensors in zip(outs, inputs, strict=True):
        assert_attention(out, *tensors)
    assert sum(sum(counts.values()) for counts in tunekit.stats().values()) == 12
    server.assert_served()


@pytest.fixture
def remembered(kernel_server):
    """Tensors whose call a kernel has served, so that the next one like it takes the short way."""
    tensors = kernel_server.qkv(1, 2, 16, 64)
    attend_and_check(*tensors)
    kernel_server.assert_served()
    return tensors


def test_forward_mode_ad_gets_its_tangent(remembered):
    q, k, v = remembered
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(tunekit.attention(q, k, forward_ad.make_dual(v, k))).tangent
    assert_attention(tangent, q, k, k)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_batches_the_call(remembered):
    q, k, v = remembered
    outs = torch.vmap(lambda query: tunekit.attention(query, k, v))(torch.stack([q, -q]))
    assert_attention(outs[1], -q, k, v)


def test_subclasses_and_dispatch_modes_see_the_operators(remembered):
    class Marked(torch.Tensor):
        pass

    q, k, v = remembered
    assert type(tunekit.attention(q, k, v.as_subclass(Marked))) is Marked
    with FlopCounterMode(display=False):
        tunekit.attention(q, k, v)
    assert set(tunekit.stats()["fallbacks"].values()) == {1}
    assert sum(tunekit.stats()["kernels"].values()) == 1


def test_fake_and_meta_tensors_give_shapes(remembered):
    with FakeTensorMode() as mode:
        assert tunekit.attention(*map(mode.from_tensor, remembered), softcap=5.0).shape == (1, 2, 16, 64)
    assert tunekit.attention(*(tensor.to("meta") for tensor in remembered)).is_meta


def test_nested_tensors_go_to_pytorch(kernel_server):
    parts = kernel_server.tensors((3, 2, 64), (5, 2, 64))
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    torch.testing.assert_close(tunekit.attention(x, x, x).values(), sdpa(x, x, x).values())
    with pytest.raises(tunekit.TunekitError, match="attention_varlen"):
        tunekit.attention(x, x, x, softcap=5.0)


def test_a_remembered_call_is_not_mistaken_for_another(remembered):
    q, k, v = remembered
    attend_and_check(q, k, k)
    attend_and_check(q, k, v[..., :32])
    attend_and_check(q, k, v, scale=0.5)
    attend_and_check(q, k, v, is_causal=True)
    attend_and_check(q.bfloat16(), k.bfloat16(), v.bfloat16())
    assert_attention(tunekit.attention(q, k, torch._neg_view(v)), q, k, -v)
    unstored = torch._efficientzerotensor(v.shape, dtype=v.dtype, device=v.device)
    assert tunekit.explain(q, k, unstored).backend == "torch"
    scale = torch.tensor(0.5)
    for value in (0.5, 0.25):
        assert_attention(tunekit.attention(q, k, v, scale=scale.fill_(value)), q, k, v, scale=value)
    with pytest.raises(tunekit.TunekitError, match="one dtype"):
        tunekit.attention(q, k, v.bfloat16())
