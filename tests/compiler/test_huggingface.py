"""Small models with random weights, against their own eager attention."""

import pytest
import torch

import tunekit
from tests.support.serving import servers, serving
from tunekit.runtime.integrations import huggingface

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"vocab_size": 50, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": DECODER | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 64},
    "bloom": {"vocab_size": 50, "hidden_size": 64, "n_layer": 1, "n_head": 2, "initializer_range": 0.2},
    "bert": SIZES | {"vocab_size": 50, "initializer_range": 0.1},
    "t5": {"vocab_size": 50, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2},
}


@pytest.fixture(params=servers(("cpu", None), ("cpu", "triton"), ("cuda", None), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def twins(kind, device="cpu", dtype=torch.float32):
    """One model with eager attention and with ours."""
    tunekit.register_transformers()
    models = []
    for implementation in ("eager", "tunekit"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
        maker = transformers.AutoModelForCausalLM if kind in ("llama", "gemma2") else transformers.AutoModel
        models.append(maker.from_config(config, attn_implementation=implementation).to(device, dtype).eval())
    return models


def prompts(padding, device="cpu", length=12):
    tokens = torch.randint(3, 50, (2, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[0, {"left": slice(4), "right": slice(-4, None), "none": slice(0)}[padding]] = 0
    return tokens.to(device), mask.to(device)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_left_padded_prefill_and_decoding_give_eagers_logits(server, kind, cache):
    exact = server == ("cpu", None)
    tokens, mask = prompts("left", server.device)
    logits = []
    for model in twins(kind, server.device, torch.float32 if exact else torch.float16):
        past = (
            transformers.StaticCache(model.config, 16)
            if cache == "static"
            else transformers.DynamicCache(config=model.config)
        )
        steps = [
            model(tokens[:, first:last], attention_mask=mask[:, :last], past_key_values=past).logits
            for first, last in [(0, 8), (8, 10), (10, 11), (11, 12)]
        ]
        logits.append(torch.cat(steps, 1)[mask.bool()])
    torch.testing.assert_close(logits[1], logits[0], atol=1e-4 if exact else 3e-2, rtol=0)
    assert exact or tunekit.stats()["kernels"]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate_gives_eagers_logits(kind, cache):
    tokens, mask = prompts("left")
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    eager, ours = (
        model.generate(tokens, attention_mask=mask, cache_implementation=cache, pad_token_id=0, **settings).logits
        for model in twins(kind)
    )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_sinks_chunks_biases_and_padding_are_honoured(kind):
    models = twins(kind)
    for padding in ("none", "left", "right"):
        tokens, mask = prompts(padding)
        extra = {"decoder_input_ids": tokens} if kind == "t5" else {}
        eager, ours = (model(tokens, attention_mask=mask, **extra)[0][mask.bool()] for model in models)
        torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("padding", "extra"), [("none", set()), ("right", {"kv_lengths"}), ("left", {"attn_mask"})], ids=str
)
@torch.no_grad()
def test_no_mask_grows_with_the_square_of_the_length(monkeypatch, padding, extra):
    seen = []

    def spy(*tensors, **arguments):
        seen.append(arguments)
        return tunekit.attention(*tensors, **arguments)

    monkeypatch.setattr(huggingface, "attention", spy)
    twins("gemma2")[1](*prompts(padding))
    assert [arguments.get("window_size") for arguments in seen] == [(4, 0), None]
    for arguments in seen:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        assert arguments["is_causal"] and set(tensors) == extra
        assert all(tensor.numel() <= 2 * 12 for tensor in tensors.values())


def test_a_mask_that_the_model_edits_is_used_as_edited():
    q, k, v = torch.randn(3, 1, 1, 6, 8)
    padding = torch.arange(6)[None] > 0
    mask = huggingface.make_mask(batch_size=1, q_length=6, kv_length=6, attention_mask=padding)
    mask[..., 2] = False
    wanted = torch.ones(6, 6, dtype=torch.bool).tril() & torch.tensor([0, 1, 0, 1, 1, 1]).bool()
    out, _ = huggingface.attention_forward(torch.nn.Identity(), q, k, v, mask)
    torch.testing.assert_close(out.transpose(1, 2), tunekit.attention(q, k, v, wanted))


def test_training_gives_eagers_gradients():
    tokens, mask = prompts("right")
    gradients = []
    for model in twins("gemma2"):
        model(tokens, attention_mask=mask).logits[mask.bool()].square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_a_model_compiles_to_one_graph():
    tokens, mask = prompts("left")
    eager, ours = twins("gemma2")
    logits = torch.compile(ours, fullgraph=True, backend="eager")(tokens, mask, use_cache=False).logits
    torch.testing.assert_close(logits[mask.bool()], eager(tokens, mask).logits[mask.bool()], atol=1e-4, rtol=0)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(tunekit.TunekitError, match="does not support output_attentions"):
        twins("llama")[1](*prompts("none"), output_attentions=True)
