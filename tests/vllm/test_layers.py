"""vLLM's own layers on the backend: in Triton's interpreter, or on the GPU where there is one."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import vllm
from vllm.model_executor.layers.attention import Attention, CrossAttention, EncoderOnlyAttention, MLAAttention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import registry
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import KVCacheLayout

import tunekit
from tests.support.serving import assert_attention
from tests.support.vllm_layers import DEVICE, DTYPE, LAYER, Runner, making_a_model, random_rows
from tunekit.integrations.vllm import register, steps
from tunekit.integrations.vllm.backend import Backend
from tunekit.kernels.target import ARCHITECTURES
from tunekit.runtime import builds
from tunekit.runtime.policy import KERNEL_DEVICES
from tunekit.table import Table

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.2
LENGTHS = (41, 20, 3)
# Two prompts; then a chunk, a decode and a prompt; then decodes.
STEPS = ([(0, 19), (0, 18)], [(19, 40), (18, 19), (0, 2)], [(40, 41), (19, 20), (2, 3)])


@pytest.fixture(autouse=True)
def _default_kernels():
    """An empty table gives each family's default config, so that a GPU compiles little."""
    KERNEL_DEVICES.add("cpu")
    tunekit.use_table(Table())
    tunekit.stats(reset=True)
    steps._builds_up_to.cache_clear()
    yield
    KERNEL_DEVICES.discard("cpu")
    assert not tunekit.stats()["fallbacks"]


def layer_of(config, kind=Attention, **options):
    with torch.device(DEVICE):
        return kind(HEADS, DIM, SCALE, num_kv_heads=KV_HEADS, cache_config=config.cache_config, prefix=LAYER, **options)


def qkv(lengths=LENGTHS):
    return [random_rows(lengths, heads * DIM, seed=seed) for seed, heads in enumerate((HEADS, KV_HEADS, KV_HEADS))]


def joined(outputs_by_step):
    """Each request's rows from all the steps."""
    requests = range(max(map(len, outputs_by_step)))
    return [torch.cat([outputs[n] for outputs in outputs_by_step if n < len(outputs)]) for n in requests]


def assert_requests(outputs, inputs, **options):
    for tensors in zip(outputs, *inputs, strict=True):
        by_head = [rows.unflatten(1, (-1, DIM)).transpose(0, 1)[None] for rows in tensors]
        assert_attention(*by_head, scale=SCALE, align="bottom_right", **options)


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_padded_steps_of_prompts_chunks_and_decodes_in_every_cache_layout(layout, tmp_path):
    with making_a_model("llama", tmp_path) as config:
        runner, inputs = Runner(config, layer_of(config), 2 * DIM, layout), qkv()
        outputs = joined([runner.step(inputs, spans, padding=3) for spans in STEPS])
    assert_requests(outputs, inputs, is_causal=True)


def test_a_window_a_softcap_alibi_and_sinks_that_are_loaded_after_the_layer_is_made(tmp_path):
    slopes = [0.5, 0.1, 0.02, 0.0]
    sinks = torch.zeros(HEADS, dtype=DTYPE, device=DEVICE)
    with making_a_model("llama", tmp_path) as config:
        layer = layer_of(config, per_layer_sliding_window=9, logits_soft_cap=2.0, alibi_slopes=slopes, sinks=sinks)
        runner, inputs = Runner(config, layer, 2 * DIM), qkv()
        sinks += torch.arange(HEADS, device=DEVICE)
        outputs = joined([runner.step(inputs, spans) for spans in STEPS])
    tensors = {"alibi_slopes": torch.tensor(slopes, device=DEVICE), "sinks": sinks.float()}
    assert_requests(outputs, inputs, is_causal=True, window_size=(8, 0), softcap=2.0, **tensors)


@pytest.mark.parametrize("scales", [(0.5, 2.0), ([0.5, 0.25], [2.0, 4.0])], ids=["one", "by-head"])
def test_an_e4m3_cache_with_its_scales(scales, tmp_path):
    with making_a_model("llama", tmp_path, kv_cache_dtype="fp8") as config:
        layer = layer_of(config)
        layer._k_scale, layer._v_scale = (torch.tensor(each, dtype=torch.float32, device=DEVICE) for each in scales)
        q, k, v = qkv()

        def as_stored(rows, scale):
            by_column = scale.expand(KV_HEADS).repeat_interleave(DIM)
            return [((each / by_column).to(torch.float8_e4m3fn).float() * by_column).to(DTYPE) for each in rows]

        runner = Runner(config, layer, 2 * DIM)
        outputs = joined([runner.step((q, k, v), spans, padding=1) for spans in STEPS])
    assert_requests(outputs, (q, as_stored(k, layer._k_scale), as_stored(v, layer._v_scale)), is_causal=True)


@pytest.mark.parametrize("kind", [EncoderOnlyAttention, Attention])
@pytest.mark.parametrize("window", [None, 9])
def test_attention_that_is_not_causal_looks_both_ways(kind, window, tmp_path):
    with making_a_model("llama", tmp_path, attention_config={"use_non_causal": kind is Attention}) as config:
        runner, inputs = Runner(config, layer_of(config, kind, per_layer_sliding_window=window), 2 * DIM), qkv()
        outputs = runner.step(inputs, [(0, length) for length in LENGTHS], padding=2, causal=False)
    assert_requests(outputs, inputs, window_size=window and (8, 8))


def test_cross_attention_stores_the_encoders_keys_and_finds_them_in_a_later_step(tmp_path):
    with making_a_model("llama", tmp_path) as config:
        runner = Runner(config, layer_of(config, CrossAttention), 2 * DIM)
        (q, _, _), (_, k, v) = qkv((3, 3, 3)), qkv()
        encoder = runner.batch([(0, length) for length in LENGTHS], sum(LENGTHS), causal=False)
        of_encoder = {"encoder_seq_lens": encoder.seq_lens, "block_table_tensor": encoder.block_table_tensor}
        of_encoder["encoder_seq_lens_cpu"] = encoder.seq_lens.cpu().numpy()
        outputs = []
        for start, end, new in ((0, 2, (torch.cat(k), torch.cat(v))), (2, 3, (None, None))):
            batch = runner.batch([(start, end)] * 3, 3 * (end - start), causal=True).replace(**of_encoder)
            outputs.append(runner.run(batch, torch.cat([rows[start:end] for rows in q]), *new).chunk(3))
    assert_requests(joined(outputs), (q, k, v))


def test_vllms_batch_invariance_gives_the_same_bits_whole_and_in_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with making_a_model("llama", tmp_path) as config:
        runner, inputs = Runner(config, layer_of(config), 2 * DIM), qkv()
        in_steps = joined([runner.step(inputs, spans, padding=3) for spans in STEPS])
        whole = runner.step(inputs, [(0, length) for length in LENGTHS])
        q, k, v = (rows[0].unflatten(1, (-1, DIM)).transpose(0, 1)[None] for rows in inputs)
        trainers = tunekit.attention(q, k, v, is_causal=True, scale=SCALE, enable_gqa=True, batch_invariant=True)
    assert torch.equal(torch.cat(in_steps), torch.cat(whole))
    assert torch.equal(trainers[0].transpose(0, 1).flatten(1), whole[0])


@pytest.mark.parametrize("invariant", [False, True])
def test_latent_attention_decodes_from_the_cache_and_expands_it_for_prompts(invariant, tmp_path, monkeypatch):
    heads, rank, plain, rotary, v_dim, scale = 2, 256, 128, 64, 128, 0.07
    lengths = (12, 180)
    latent_steps = ([(0, 9), (0, 2)], [(9, 10), (2, 40)], [(10, 11), (40, 179)], [(11, 12), (179, 180)])
    q = random_rows(lengths, heads, plain + rotary)
    latent, positions = random_rows(lengths, rank, seed=1), random_rows(lengths, 1, rotary, seed=2)
    (weight,) = random_rows([heads * (plain + v_dim)], rank, seed=3)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    with making_a_model("deepseek", tmp_path) as config:
        expansion = Expansion(weight / rank**0.5)
        with torch.device(DEVICE):
            layer = MLAAttention(
                heads,
                scale,
                plain,
                rotary,
                v_dim,
                None,
                rank,
                expansion,
                cache_config=config.cache_config,
                prefix=LAYER,
            )
        layer.process_weights_after_loading()
        runner, outputs = Runner(config, layer, rank + rotary), []
        for spans in latent_steps:
            padding = 2 * (spans is latent_steps[-1])
            shape = (sum(end - start for start, end in spans) + padding, heads * v_dim)
            outputs.append(runner.step((q, latent, positions), spans, padding=padding, output_shape=shape))

    for n, output in enumerate(joined(outputs)):
        k, v = (latent[n].float() @ expansion.weight.float().T).unflatten(1, (heads, -1)).split([plain, v_dim], -1)
        k = torch.cat([k, positions[n].expand(-1, heads, -1)], dim=-1)
        by_head = [rows.float().transpose(0, 1) for rows in (q[n], k, v)]
        wanted = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=scale)
        torch.testing.assert_close(output.float(), wanted.transpose(0, 1).flatten(1), atol=0.01, rtol=0.01)
    # One call for each step, and two for the 139 tokens and their context.
    assert sum(tunekit.stats()["kernels"].values()) == len(latent_steps) + (0 if invariant else 2)


class Expansion(torch.nn.Module):
    """As vLLM's linear layers, which need a process group."""

    quant_method = None

    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, latent):
        return latent @ self.weight.T, None


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"head_size": 520}, "head_size"),
        ({"head_size": 100}, "head_size"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "multiple of 16"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "bfloat16"}, "a model of that dtype"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_dcp": True}, "DCP"),
        ({"device_capability": DeviceCapability(7, 5)}, "compute capability"),
    ],
)
def test_vllm_is_told_what_is_not_supported(asked, reason):
    usual = AttentionSelectorConfig(128, DTYPE, "auto", 16)._asdict() | {"device_capability": DeviceCapability(8, 0)}
    assert not Backend.validate_configuration(**usual)
    (given,) = Backend.validate_configuration(**usual | asked)
    assert reason in given


def test_a_layer_that_no_kernel_serves_is_refused_as_it_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "target_of", lambda device: ARCHITECTURES["sm_80"]._replace(arch="sm_75"))
    with making_a_model("llama", tmp_path) as config, pytest.raises(tunekit.TunekitError, match="no kernel serves"):
        layer_of(config)


def test_the_entry_point_registers_the_name_and_may_be_loaded_twice():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = vllm.plugins.DEFAULT_PLUGINS_GROUP
    assert EntryPoint("tunekit", project["entry-points"][group]["tunekit"], group).load() is register
    register()
    register()
    assert registry.AttentionBackendEnum["TUNEKIT"].get_class() is Backend


def test_another_release_of_vllm_is_left_alone(monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 11, 0))
    monkeypatch.setattr("tunekit.integrations.vllm.NAME", "NOT_YET_THERE")
    register()
    assert "NOT_YET_THERE" not in registry.AttentionBackendEnum.__members__
