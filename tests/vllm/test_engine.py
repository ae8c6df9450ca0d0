"""The engine itself, on a GPU, against vLLM's own backends."""

import copy
import gc
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import tunekit
from tests.support.vllm_models import VOCABULARY, saved
from tunekit.kernels.build import nvrtc
from tunekit.table import Table

pytestmark = pytest.mark.gpu

# Prompts are cut into chunks and share steps with decodes. Requests end one by one, so most graphs are padded.
LENGTHS = (1500, 5, 700, 64, 1, 333, 17)
MOST_BATCHED = 512
FULL_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2, 8, MOST_BATCHED]}
E4M3 = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}


def requests():
    """Each request may draw only one token, so that engines which round differently still go the same way."""
    rng = random.Random(0)
    prompts = [{"prompt_token_ids": rng.choices(range(VOCABULARY), k=length)} for length in LENGTHS]
    common = {"temperature": 0, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True, "detokenize": False}
    return prompts, [SamplingParams(max_tokens=4 + 2 * n, allowed_token_ids=[9 + n], **common) for n in range(7)]


def logprobs(engine, prompts, sampling):
    positions = []
    for result in engine.generate(prompts, sampling, use_tqdm=False):
        positions += [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return torch.tensor([next(iter(tokens.values())).logprob for tokens in positions])


def started(arguments, backend, **more):
    small = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02, "max_num_seqs": 8}
    small |= {"dtype": "bfloat16", "max_num_batched_tokens": MOST_BATCHED, "compilation_config": FULL_GRAPHS}
    small |= {"kernel_config": {"enable_jit_warmup": False}}
    # vLLM would take longer to compile its kernels for top-k and top-p than these tests do to run.
    with mock.patch.object(SamplingParams, "for_sampler_warmup", lambda: SamplingParams(temperature=0)):
        return LLM(**copy.deepcopy(arguments | small | more), attention_backend=backend)


@pytest.fixture
def results_of(monkeypatch):
    """Starts an engine, and gives what `ask` gets from it. Nothing may be compiled once it is ready."""

    def run(arguments, backend, ask, **more):
        engine = started(arguments, backend, **more)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(nvrtc, "compile_source", lambda variant, *_: pytest.fail(f"{variant} was not built"))
                return ask(engine)
        finally:
            engine.llm_engine.engine_core.shutdown()
            del engine
            gc.collect()
            cleanup_dist_env_and_memory()

    monkeypatch.delenv("TUNEKIT_BUILD_CORES")
    tunekit.use_table(Table())  # each family's defaults, which are few binaries
    tunekit.stats(reset=True)
    yield run
    assert tunekit.stats()["kernels"] and not tunekit.stats()["fallbacks"]


@pytest.mark.parametrize(
    ("model", "peer", "more", "tolerance"),
    [
        pytest.param("llama", None, {}, 0.03, id="llama"),
        pytest.param("llama", None, E4M3, 0.15, id="e4m3"),  # FlashAttention rounds Q to 8 bits too
        pytest.param("gemma", None, {}, 0.03, id="window-softcap"),
        pytest.param("bloom", "TRITON_ATTN", {}, 0.03, id="alibi"),
        pytest.param("deepseek", None, {}, 0.03, id="latent"),
    ],
)
def test_logprobs_are_those_of_vllms_own_backend(model, peer, more, tolerance, results_of, tmp_path):
    arguments = saved(model, tmp_path)
    ours, theirs = (
        results_of(arguments, backend, lambda engine: logprobs(engine, *requests()), **more)
        for backend in ("TUNEKIT", peer)
    )
    errors = (ours - theirs).abs()
    print(f"errors: mean {errors.mean():.4f}, largest {errors.max():.4f}; the logprobs spread by {theirs.std():.2f}")
    assert errors.mean() < tolerance and errors.max() < 10 * tolerance


def test_a_compiled_model_with_the_shipped_table_finds_every_binary_built(results_of, tmp_path):
    arguments = saved("llama", tmp_path)
    eager = results_of(arguments, "TUNEKIT", lambda engine: logprobs(engine, *requests()), enforce_eager=True)
    tunekit.use_table()
    # As by default: compiled, with graphs of pieces for mixed steps, and a cache of which only a part is mapped.
    usual = {"compilation_config": {"cudagraph_capture_sizes": [2, 8, 64]}}
    usual |= {"kv_cache_memory_bytes": None, "enable_extensible_kv_cache": True, "gpu_memory_utilization": 0.1}
    compiled = results_of(arguments, "TUNEKIT", lambda engine: logprobs(engine, *requests()), **usual)
    assert (compiled - eager).abs().mean() < 0.03


def test_an_encoders_embeddings_are_those_of_the_default_backend(results_of, tmp_path):
    def embeddings(engine):
        results = engine.embed(requests()[0], use_tqdm=False)
        return torch.tensor([result.outputs.embedding for result in results])

    arguments = saved("bert", tmp_path)
    whole_prompts = {"max_num_batched_tokens": 4096, "enforce_eager": True}
    ours, theirs = (results_of(arguments, backend, embeddings, **whole_prompts) for backend in ("TUNEKIT", None))
    print(f"errors: {(ours - theirs).norm(dim=1)}")
    assert (ours - theirs).norm(dim=1).max() < 0.03  # of unit vectors


def alone_and_together(model, folder):
    tunekit.use_table(Table())
    engine = started(saved(model, folder), "TUNEKIT")
    prompts, sampling = requests()
    alone = [logprobs(engine, prompt, each) for prompt, each in zip(prompts, sampling, strict=True)]
    return torch.cat(alone).tolist(), logprobs(engine, prompts, sampling).tolist()


@pytest.mark.parametrize("model", ["llama", "deepseek"])
def test_batch_invariant_logprobs_are_equal_alone_and_in_a_batch(model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")  # it replaces PyTorch's operators for the rest of a process
    monkeypatch.delenv("TUNEKIT_BUILD_CORES")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        alone, together = process.submit(alone_and_together, model, tmp_path).result()
    assert alone == together
