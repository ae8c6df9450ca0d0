"""Small models with random weights, against their own eager attention."""

import sys

import pytest
import torch
from torch.nn.functional import pad

import tunekit
from tests.support.serving import servers, serving
from tunekit.integrations.huggingface import backend, masks
from tunekit.runtime.inputs.operands import Operands

transformers = pytest.importorskip("transformers")

from tests.support.token_batches import known_memory  # noqa: E402

SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"vocab_size": 50, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": DECODER | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 64},
    "bloom": {"vocab_size": 50, "hidden_size": 64, "n_layer": 1, "n_head": 2, "initializer_range": 0.2},
    "bert": SIZES | {"vocab_size": 50, "initializer_range": 0.1},
    "modernbert": SIZES | {"vocab_size": 50, "local_attention": 6, "pad_token_id": 0, "initializer_range": 0.1},
    "t5": {"vocab_size": 50, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2},
}


@pytest.fixture(params=servers(("cpu", None), ("cpu", "triton"), ("cuda", None), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


@pytest.fixture(autouse=True)
def registered():
    tunekit.register_transformers()


def twins(kind, device="cpu", dtype=torch.float32):
    """One model with eager attention and with ours."""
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


@pytest.fixture
def seen(monkeypatch):
    """The arguments of each call of `attention` and `attention_varlen`. No model may write its full mask."""
    calls = []

    def spying(function):
        return lambda *tensors, **arguments: calls.append(arguments) or function(*tensors, **arguments)

    monkeypatch.setattr(backend, "attention", spying(tunekit.attention))
    monkeypatch.setattr(backend, "attention_varlen", spying(tunekit.attention_varlen))
    monkeypatch.setattr(masks.LazyMask, "dense", lambda _: pytest.fail("the mask was written"))
    return calls


def tensors_in(arguments):
    return {name: tuple(value.shape) for name, value in arguments.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(("kind", "windows"), [("gemma2", [(4, 0), None]), ("modernbert", [None, (3, 3)])])
@pytest.mark.parametrize(
    ("padding", "extra"),
    [("none", {}), ("right", {"kv_lengths": (2,)}), ("left", {"attn_mask": (2, 1, 1, 12)})],
    ids=["none", "right", "left"],
)
@torch.no_grad()
def test_no_mask_grows_with_the_square_of_the_length(seen, kind, windows, padding, extra):
    twins(kind)[1](*prompts(padding))
    assert [arguments.get("window_size") for arguments in seen] == windows
    assert all(tensors_in(arguments) == extra for arguments in seen)


def test_a_static_caches_unused_slots_are_left_out_by_lengths(seen):
    tokens, mask = prompts("left")
    twins("llama")[1].generate(tokens, attention_mask=mask, cache_implementation="static", max_new_tokens=3)
    assert [arguments["kv_lengths"].tolist() for arguments in seen[::2]] == [[12, 12], [13, 13], [14, 14]]
    assert all(tensors_in(arguments)["attn_mask"][1:3] == (1, 1) for arguments in seen)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_packed_documents_need_no_mask(seen, kind):
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 0], [5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 8]])
    eager, ours = (model(prompts("none")[0], position_ids=positions, use_cache=False)[0] for model in twins(kind))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
    assert seen and not any("attn_mask" in arguments for arguments in seen)


DOCUMENTS = [[5, 9, 4, 7, 8, 3, 6, 11], [12], [20, 21, 9, 30]]


def flattened(device="cpu"):
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": x} for x in DOCUMENTS]
    )
    del batch["labels"]
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def each_alone(model):
    return torch.cat([model(torch.tensor([tokens], device=model.device))[0] for tokens in DOCUMENTS], 1)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "modernbert"])
def test_documents_with_offsets_are_kept_apart_with_no_mask(server, seen, kind):
    exact = server == ("cpu", None)
    eager, ours = twins(kind, server.device, torch.float32 if exact else torch.float16)
    results = []
    for model, out in ((eager, each_alone(eager)), (ours, ours(**flattened(server.device))[0])):
        results.append((out, torch.autograd.grad(out[..., 0].mean(), model.get_input_embeddings().weight)))
    torch.testing.assert_close(results[1], results[0], atol=1e-4 if exact else 3e-2, rtol=0)
    assert seen and not any("attn_mask" in arguments for arguments in seen)


@pytest.mark.parametrize("way", ["a static cache", "padding", "no longest", "compiled", "compiled with no cache"])
@torch.no_grad()
def test_documents_with_offsets_are_kept_apart_beside_any_mask(way):
    (eager, ours), batch = twins("gemma2"), flattened()
    if way == "a static cache":
        batch["past_key_values"] = transformers.StaticCache(ours.config, 16)
    elif way == "padding":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch |= {name: pad(batch[name], (0, 3)) for name in ("input_ids", "position_ids", "attention_mask")}
    elif way == "no longest":
        del batch["max_length_q"], batch["max_length_k"]
    else:
        ours = torch.compile(ours, fullgraph=True, backend="eager")
        batch["use_cache"] = way == "compiled"
    torch.testing.assert_close(ours(**batch)[0][:, :13], each_alone(eager), atol=1e-4, rtol=0)


@torch.no_grad()
def test_documents_with_only_positions_are_kept_apart_though_there_is_a_cache(seen):
    eager, ours = twins("gemma2")
    batch = {name: flattened()[name] for name in ("input_ids", "position_ids")}
    torch.testing.assert_close(ours(**batch, use_cache=True)[0], each_alone(eager), atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", [[0, 0, 0, 0, 0], [0, 1, 1, 0, 4], [0, 1, 7, 8, 9]])
@torch.no_grad()
def test_other_positions_make_no_documents(positions):
    tokens, positions = prompts("none", length=5)[0][:1], torch.tensor([positions])
    eager, ours = (model(tokens, position_ids=positions, use_cache=True)[0] for model in twins("llama"))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


def test_chunks_that_would_not_start_with_each_document_are_refused():
    with pytest.raises(tunekit.TunekitError, match="use use_cache=False"):
        twins("llama4_text")[1](**flattened())


def test_offsets_apply_to_the_rows_that_they_count():
    q, k, v = torch.randn(3, 1, 1, 6, 8)
    bias = torch.randn(1, 1, 4, 6)

    def attend(q_offsets, k_offsets):
        offsets = {"cu_seq_lens_q": torch.tensor(q_offsets), "cu_seq_lens_k": torch.tensor(k_offsets)}
        layer = torch.nn.Identity()
        return backend.attention_forward(layer, q[:, :, :4], k, v, None, position_bias=bias, **offsets)[0]

    same = torch.tensor([0, 1, 1, 1])[:, None] == torch.tensor([0, 0, 0, 0, 1, 1])
    apart = tunekit.attention(q[:, :, :4], k, v, bias.masked_fill(~same, -torch.inf))
    torch.testing.assert_close(attend([0, 1, 4], [0, 4, 6]).transpose(1, 2), apart)
    torch.testing.assert_close(attend([0, 1, 4], [0, 1, 4]).transpose(1, 2), tunekit.attention(q[:, :, :4], k, v, bias))


def test_a_copy_of_a_mask_is_still_unwritten(seen):
    q, k, v = torch.randn(3, 1, 1, 6, 8).double()
    mask = masks.make_mask(batch_size=1, q_length=6, kv_length=6).to(torch.float64).clone()
    out, _ = backend.attention_forward(torch.nn.Identity(), q, k, v, mask)
    torch.testing.assert_close(out.transpose(1, 2), tunekit.attention(q, k, v, is_causal=True))


def test_a_layer_that_is_called_with_no_mask_follows_its_flag():
    q, k, v = torch.randn(3, 1, 1, 6, 8)
    layer = twins("llama")[1].model.layers[0].self_attn
    for module, causal in ((layer, True), (torch.nn.Identity(), False)):
        out, _ = backend.attention_forward(module, q, k, v, None)
        torch.testing.assert_close(out.transpose(1, 2), tunekit.attention(q, k, v, is_causal=causal))


def test_sinks_may_differ_by_token():
    q, k, v = torch.randn(3, 2, 3, 6, 8)
    sinks = torch.randn(2, 3, 6, 1)
    out, _ = backend.attention_forward(torch.nn.Identity(), q, k, v, None, scaling=1.0, sinks=sinks)
    torch.testing.assert_close(out.transpose(1, 2), torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1] @ v)


def test_a_mask_that_the_model_edits_is_used_as_edited():
    q, k, v = torch.randn(3, 1, 1, 6, 8)
    padding = torch.arange(6)[None] > 0
    mask = masks.make_mask(batch_size=1, q_length=6, kv_length=6, attention_mask=padding)
    mask[..., 2] = -torch.inf
    wanted = torch.ones(6, 6, dtype=torch.bool).tril() & torch.tensor([0, 1, 0, 1, 1, 1]).bool()
    out, _ = backend.attention_forward(torch.nn.Identity(), q, k, v, mask)
    torch.testing.assert_close(out.transpose(1, 2)[:, :, 1:], tunekit.attention(q, k, v, wanted)[:, :, 1:])


def test_training_gives_eagers_gradients():
    tokens, mask = prompts("right")
    gradients = []
    for model in twins("gemma2"):
        model(tokens, attention_mask=mask).logits[mask.bool()].square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gemma2", "modernbert"])
@torch.no_grad()
def test_a_model_compiles_to_one_graph_with_no_full_mask(seen, kind):
    tokens, mask = prompts("left")
    eager, ours = twins(kind)
    out = torch.compile(ours, fullgraph=True, backend="eager")(tokens, mask)[0]
    torch.testing.assert_close(out[mask.bool()], eager(tokens, mask)[0][mask.bool()], atol=1e-4, rtol=0)
    assert [tensors_in(arguments) for arguments in seen] == [{"attn_mask": (2, 1, 1, 12)}] * 2


def test_a_compiled_model_plans_a_full_mask_once_for_all_layers(server):
    exact = server == ("cpu", None)
    eager, ours = twins("llama", server.device, torch.float32 if exact else torch.float16)
    tokens, graphs = prompts("none", server.device, 40)[0], []
    positions = torch.stack([torch.arange(40) % 17, torch.arange(40) % 33]).to(server.device)

    def keep_graph(graph, inputs):
        graphs.append(graph.graph)
        return graph

    torch.compiler.reset()
    results = []
    for model in (eager, torch.compile(ours, fullgraph=True, backend=keep_graph)):
        logits = model(tokens, position_ids=positions, use_cache=False).logits
        results.append((logits, torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)))
    torch.testing.assert_close(results[1], results[0], atol=1e-4 if exact else 3e-2, rtol=0)
    if server.family:
        server.assert_served()
        calls = [node for node in graphs[0].nodes if "tunekit.attention" in str(node.target)]
        first, second = (call.args[Operands._fields.index("mask_plan")] for call in calls)
        assert first is second is not None


@torch.no_grad()
def test_a_compiled_graph_sees_an_edit_of_its_mask():
    q, k, v = torch.randn(3, 1, 1, 6, 8)

    def attend():
        mask = masks.make_mask(batch_size=1, q_length=6, kv_length=6)
        mask[..., :3, :3] = 0
        return backend.attention_forward(layer, q, k, v, mask)[0]

    layer = torch.nn.Identity()
    torch.testing.assert_close(torch.compile(attend, fullgraph=True, backend="eager")(), attend())


def test_a_compiled_step_takes_the_masks_that_generate_makes_outside_it():
    tokens, mask = prompts("left")
    eager, ours = twins("llama")
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    eager, ours = (
        model.generate(tokens, attention_mask=mask, cache_implementation="static", pad_token_id=0, **settings).logits
        for model in (eager, ours)
    )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate_batch_gives_the_tokens_of_generate(server, kind):
    exact = server == ("cpu", None)
    eager, ours = twins(kind, server.device, torch.float32 if exact else torch.float16)
    requests = [prompts("none", length=length)[0][0].tolist() for length in (3, 21, 9)]
    generation = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    with known_memory():
        results = ours.generate_batch(requests, generation, batching, progress_bar=False)
    assert ours.config._attn_implementation == "tunekit"
    server.assert_served()
    for request, result in zip(requests, results.values(), strict=True):
        tokens = torch.tensor(request + result.generated_tokens, device=server.device)
        logits = eager(tokens[None]).logits[0, len(request) - 1 : -1]
        chosen = logits.gather(1, tokens[len(request) :, None])[:, 0]  # in 16 bits, a near tie may go either way
        assert len(chosen) == 4 and (logits.amax(1) - chosen).max() <= (0 if exact else 2e-2)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(tunekit.TunekitError, match="does not support output_attentions"):
        twins("llama")[1](*prompts("none"), output_attentions=True)


def test_a_model_with_its_own_attention_classes_is_told_what_to_use():
    config = transformers.SamVisionConfig(**SIZES)
    with pytest.raises(tunekit.TunekitError, match=r'use attn_implementation="sdpa" under tunekit\.patch_sdpa'):
        transformers.AutoModel.from_config(config, attn_implementation="tunekit")


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    with pytest.raises(tunekit.TunekitError, match=r"needs transformers 5\.17 or later"):
        tunekit.register_transformers()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(kernel_server, reentrant):
    tokens, mask = prompts("right", kernel_server.device)
    gradients = []
    for checkpointed in (False, True):
        model = twins("bert", kernel_server.device, torch.float16)[1].train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        model(tokens, attention_mask=mask).last_hidden_state[..., 0].sum().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)
    assert not tunekit.stats()["fallbacks"]
