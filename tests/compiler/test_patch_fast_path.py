"""In inference, torch.nn's attention layers give under `patch()` what they give without it."""

import pytest
import torch
from torch import nn

import tunekit
from tests.support.serving import servers, serving

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Converting mask")
LENGTH, WIDTH = 24, 64


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def encoder(server):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True, device=server.device, dtype=torch.float16)
    nn.init.normal_(layer.self_attn.in_proj_weight, std=0.2)
    nn.init.normal_(layer.self_attn.in_proj_bias)
    return nn.TransformerEncoder(layer, 2).eval()


def masks(kind, device):
    places = torch.arange(LENGTH, device=device)
    padding = places >= torch.tensor([[20], [1], [7]], device=device)
    causal = places > places[:, None]
    return {
        "none": {},
        "nested": {"src_key_padding_mask": padding},
        "left padding": {"src_key_padding_mask": padding.flip(1)},
        "causal": {"mask": causal},
        "causal and padded": {"mask": causal, "src_key_padding_mask": padding},
    }[kind]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["none", "nested", "left padding", "causal", "causal and padded"])
def test_an_encoder(server, kind, mode):
    model, (x,) = encoder(server), server.tensors((3, LENGTH, WIDTH))
    with mode():
        theirs = model(x, **masks(kind, server.device))
        with tunekit.patch():
            ours = model(x, **masks(kind, server.device))
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=1e-2, check_stride=True)
    counts = tunekit.stats()
    assert sum(counts["kernels"].values()) == 2 and not counts["fallbacks"], counts


@torch.no_grad()
def test_other_calls_are_the_originals(server):
    model, (x,) = encoder(server), server.tensors((3, LENGTH, WIDTH))
    attention, padded = model.layers[0].self_attn, masks("nested", server.device)
    with tunekit.patch():
        with_weights = attention(x, x, x)
        in_fp32 = model.float()(x.float(), **padded)
    assert torch.equal(in_fp32, model(x.float(), **padded))
    assert all(map(torch.equal, with_weights, attention.half()(x, x, x)))
    reasons = {"torch.nn's fast path keeps the calls with need_weights=True": 1, "the tensors are torch.float32": 2}
    assert tunekit.stats() == {"kernels": {}, "fallbacks": reasons}
