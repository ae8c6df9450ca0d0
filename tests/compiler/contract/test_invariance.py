"""A token's bits, through the public functions: in any batch, chunk or page, and in training's forward pass.

The shipped table lends its configs, as it does to a user's calls, so different calls meet different binaries.
"""

import itertools

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tests.support.contract import named
from tunekit.kernels import registry
from tunekit.kernels.call import ceil_div
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.policy import KERNEL_DEVICES
from tunekit.select import choice
from tunekit.table import Table

HEADS = 4
ON_A_GPU = pytest.mark.gpu


@pytest.fixture
def device(request, monkeypatch):
    """The interpreter; a GPU with the families that it is given; or a GPU with Triton, as most cards have it."""
    if request.param == "interpreter":
        KERNEL_DEVICES.add("cpu")
    if request.param == "triton":
        for module in (choice, registry):
            monkeypatch.setattr(module, "invariant_family", lambda *_: registry.built_in("triton"))
    tunekit.use_table()
    yield "cpu" if request.param == "interpreter" else "cuda"
    KERNEL_DEVICES.discard("cpu")
    tunekit.use_table(Table())


class Model:
    """One layer's settings, and the ways to pose its calls. Each way gives a list of (output, LSE), token-major.

    A request is (first, end): those tokens of one long sequence, after all the tokens before them.
    """

    def __init__(self, device, dim, v_dim=None, dtype="bf16", cache=None, latent=False, causal=True, **features):
        self.device, self.latent, self.v_dim = device, latent, v_dim or dim
        self.tokens = 4700 if device == "cuda" else 150
        generator = torch.Generator(device).manual_seed(0)
        half, kv_heads = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype], 1 if latent else 2

        def draw(*shape):
            return torch.randn(shape, generator=generator, device=device)

        sharpness = 1 + 4 * draw(self.tokens, HEADS, 1).square()  # a few rows move their maximum often, most seldom
        self.q = (sharpness * draw(self.tokens, HEADS, dim)).to(half)
        self.k = draw(self.tokens, kv_heads, dim).to(torch.float8_e4m3fn if cache else half)
        self.v = self.k[..., :v_dim] if latent else draw(self.tokens, kv_heads, self.v_dim).to(self.k.dtype)
        self.options = {"is_causal": causal, "softcap": features.get("softcap"), "batch_invariant": True}
        if features.get("window"):  # it hides nothing from the first half of the tokens
            self.options["window_size"] = (self.tokens // 2 + 3, 0)
        if features.get("alibi"):
            self.options["alibi_slopes"] = draw(HEADS).abs() / self.tokens
        if features.get("sinks"):
            self.options["sinks"] = draw(HEADS) + 4
        self.options["return_lse"] = True

    def integers(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.integers([0, *itertools.accumulate(lengths)])

    def dense(self, request, batch=1, trains=False):
        first, end = request
        q, k, v = (x.transpose(0, 1).repeat(batch, 1, 1, 1) for x in (self.q[first:end], self.k[:end], self.v[:end]))
        q.requires_grad_(trains)
        out, lse = tunekit.attention(q, k, v, enable_gqa=True, align="bottom_right", **self.options)
        assert out.requires_grad == trains
        return [(out[-1].detach().transpose(0, 1), lse[-1].detach().T)]

    def padded(self, requests):
        queries = [self.q[first:end] for first, end in requests]
        q = torch.nn.utils.rnn.pad_sequence(queries, batch_first=True).transpose(1, 2)
        k, v = (x.transpose(0, 1).repeat(len(requests), 1, 1, 1) for x in (self.k, self.v))
        lengths = {"q_lengths": self.integers(map(len, queries)), "kv_lengths": self.integers(e for _, e in requests)}
        out, lse = tunekit.attention(q, k, v, enable_gqa=True, align="bottom_right", **lengths, **self.options)
        return [(out[i, :, : len(x)].transpose(0, 1), lse[i, :, : len(x)].T) for i, x in enumerate(queries)]

    def packed(self, requests):
        queries, keys = [end - first for first, end in requests], [end for _, end in requests]
        q = torch.cat([self.q[first:end] for first, end in requests])
        k, v = (torch.cat([x[:end] for end in keys]) for x in (self.k, self.v))
        bounds = self.offsets(queries), self.offsets(keys), max(queries), max(keys)
        out, lse = tunekit.attention_varlen(q, k, v, *bounds, **self.options)
        return list(zip(out.split(queries), lse.T.split(queries), strict=True))

    def paged(self, requests, page):
        """All requests share one copy of the sequence, whose pages lie in reverse."""
        pages = ceil_div(self.tokens, page)

        def pool(x):
            whole = torch.nn.functional.pad(x.view(torch.uint8), (0, 0, 0, 0, 0, pages * page - self.tokens))
            return whole.unflatten(0, (pages, page)).flip(0).view(x.dtype)

        k = pool(self.k)
        v = k[..., : self.v_dim] if self.latent else pool(self.v)
        table = self.integers(range(pages - 1, -1, -1)).repeat(len(requests), 1)
        queries, keys = [end - first for first, end in requests], self.integers(end for _, end in requests)
        q = torch.cat([self.q[first:end] for first, end in requests])
        bounds = {"cu_seqlens_q": self.offsets(queries), "max_seqlen_q": max(queries)}
        out, lse = tunekit.attention_paged(q, k, v, table, keys, **bounds, **self.options)
        return list(zip(out.split(queries), lse.T.split(queries), strict=True))

    def at(self, *shares):
        """Decode steps at these shares of the sequence."""
        return [(end - 1, end) for end in (max(1, int(share * self.tokens)) for share in shares)]

    def assert_right(self, whole):
        options, (out, lse) = self.options, whole
        q, k, v = (x.to(self.q.dtype).transpose(0, 1)[None] for x in (self.q, self.k, self.v))
        operands = Operands(q, k, v, alibi_slopes=options.get("alibi_slopes"), sinks=options.get("sinks"))
        settings = Settings(is_causal=options["is_causal"], scale=q.shape[-1] ** -0.5, softcap=options["softcap"])
        settings = settings._replace(window_size=options.get("window_size"))
        assert_right((out.transpose(0, 1)[None], lse.T[None]), operands, settings)


def differences(whole, way, requests, results):
    """A line for each request and result whose bits are not those of the whole prefill."""
    for (first, end), result in zip(requests, results, strict=True):
        for name, ours, theirs in zip(("out", "lse"), result, whole, strict=True):
            if len(places := (ours != theirs[first:end]).nonzero()):
                yield f"{way}, tokens {first} to {end}: {len(places)} of {name} differ, as {places[0].tolist()}"


def cases(*rows):
    """Each row has a model's flags, and the devices that it runs on."""
    return pytest.mark.parametrize(
        ("flags", "device"),
        [
            pytest.param(
                flags, device, id=f"{device}-{named(flags)}", marks=() if device == "interpreter" else ON_A_GPU
            )
            for flags, devices in rows
            for device in devices.split()
        ],
        indirect=["device"],
    )


def paged_ways(model):
    n = model.tokens
    chunks = [(0, n // 5), (n // 5, n // 2 + 9), (n // 2 + 9, n)]
    decodes = model.at(0, 0.1, 0.44, 0.87, 1)
    many = decodes * (14 if model.device == "cuda" else 1)
    mixed = [decodes[-1], (n - n // 9, n), (n - 4, n), decodes[1]]
    for name, requests, page in (
        ("chunks", chunks, 7),
        ("a decode step alone", decodes[-1:], 16),
        ("a short decode step alone", decodes[1:2], 256),
        ("many decode steps", many, 1),
        ("a mixed batch", mixed, 64),
    ):
        yield f"{name} in pages of {page}", requests, model.paged(requests, page)


@cases(
    ({"dim": 64, "dtype": "fp16"}, "interpreter card"),
    ({"dim": 128, "window": True, "sinks": True}, "interpreter card triton"),
    ({"dim": 256, "softcap": 5.0, "alibi": True}, "card"),
    ({"dim": 192, "v_dim": 128}, "card"),
    ({"dim": 512}, "card"),
)
def test_a_token_has_the_same_bits_however_it_is_posed(flags, device):
    model = Model(device, **flags)
    n, decodes = model.tokens, model.at(0.3, 1)
    (whole,) = model.dense((0, n))
    model.assert_right(whole)
    ragged = [(n // 3, n // 2), *decodes, (0, n // 7)]
    ways = [
        ("training", [(0, n)], model.dense((0, n), batch=2, trains=True)),
        ("a dense chunk", [(n // 3, n - 9)], model.dense((n // 3, n - 9))),
        *(("a dense decode step", [step], model.dense(step, batch=3)) for step in decodes),
        ("a packed batch", ragged, model.packed(ragged)),
        ("a paged prefill", [(0, n)], model.paged([(0, n)], 16)),
        *paged_ways(model),
    ]
    assert [line for way in ways for line in differences(whole, *way)] == []


@cases(({"dim": 72, "causal": False}, "interpreter card"))
def test_an_encoder_has_the_same_bits_padded_and_packed(flags, device):
    model = Model(device, **flags)
    n = model.tokens - 11
    (whole,) = model.dense((0, n))
    requests = [(0, n), (n // 2, n)]
    ways = [(way.__name__, requests, way(requests)) for way in (model.padded, model.packed)]
    assert [line for way in ways for line in differences(whole, *way)] == []


@cases(
    ({"dim": 128, "cache": "e4m3"}, "interpreter card"),
    ({"dim": 576, "v_dim": 512, "latent": True}, "card triton"),
    ({"dim": 80, "v_dim": 64, "latent": True}, "interpreter"),
)
def test_what_exists_only_in_pages_has_the_same_bits_in_any(flags, device):
    model = Model(device, **flags)
    (whole,) = model.paged([(0, model.tokens)], 16)
    model.assert_right(whole)
    assert [line for way in paged_ways(model) for line in differences(whole, *way)] == []
