"""Whole transformers models, with attn_implementation="sdpa" and with "tunekit".

    python benchmarks/models.py [--only WORD ...] [--rounds 4] [--json FILE]

The models have their real depths, widths and vocabularies, in bf16, with random weights. Times are of the whole step,
host time included. A training step is the forward pass, the loss and the backward pass, with no optimiser.
The fine-tuning rows are the models of fine_tuning.py, which stay on "sdpa" and take `tunekit.patch()`.
The largest row takes about 50 GB of GPU memory.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fine_tuning
import torch
import transformers
from fine_tuning import DEVICE
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

import tunekit

SDPA, TUNEKIT = "sdpa", "tunekit"
DOCUMENTS = (256, 512, 768, 1024, 1024, 1280, 1536, 1792)  # 8,192 tokens
NEW_TOKENS = 8
NEW_LENGTHS = itertools.count(1000, 2 * NEW_TOKENS)

Model = Any  # of transformers, which is not type-checked
Inputs = dict[str, torch.Tensor]
Row = dict[str, Any]


class Workload(NamedTuple):
    model: Model  # None where the patch is what changes
    step: Callable[[], torch.Tensor]  # returns something that both implementations should agree on
    repeats: int = 1  # of each round


def llama_8b() -> tuple[object, Any]:
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    return transformers.LlamaConfig(max_position_embeddings=131072, **sizes), AutoModelForCausalLM


def llama_1b() -> tuple[object, Any]:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    words = {"vocab_size": 128256, "tie_word_embeddings": True}
    return transformers.LlamaConfig(max_position_embeddings=131072, **sizes, **words), AutoModelForCausalLM


def gemma_4b() -> tuple[object, Any]:
    """Five layers in six have a window."""
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    return transformers.Gemma3TextConfig(**sizes), AutoModel


def gpt2() -> tuple[object, Any]:
    return transformers.GPT2Config(), AutoModelForCausalLM


def bert() -> tuple[object, Any]:
    return transformers.BertConfig(), AutoModelForMaskedLM


def modernbert() -> tuple[object, Any]:
    return transformers.ModernBertConfig(), AutoModel


def swin() -> tuple[object, Any]:
    return transformers.SwinConfig(), AutoModel


Architecture = Callable[[], tuple[object, Any]]  # gives a config, and the class that builds a model from it


@functools.lru_cache(maxsize=1)
def built(architecture: Architecture) -> Model:
    config, maker = architecture()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return maker.from_config(config, dtype=torch.bfloat16, attn_implementation=SDPA)


def tokens(batch: int, length: int) -> Inputs:
    return {"input_ids": torch.randint(5, 1000, (batch, length), device=DEVICE)}


def padded(batch: int, length: int, side: str = "right") -> Inputs:
    """Lengths that fall evenly from the whole length to a quarter of it."""
    lengths = torch.linspace(length, length // 4, batch, device=DEVICE).long()
    mask = (torch.arange(length, device=DEVICE) < lengths[:, None]).long()
    return tokens(batch, length) | {"attention_mask": mask if side == "right" else mask.flip(1)}


def packed() -> Inputs:
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in DOCUMENTS])
    return tokens(1, len(positions)) | {"position_ids": positions[None]}


def images(count: int) -> Inputs:
    return {"pixel_values": torch.randn(count, 3, 224, 224, device=DEVICE, dtype=torch.bfloat16)}


def inference(architecture: Architecture, inputs: Inputs, compiled: bool = False, **options: object) -> Workload:
    """Up to the last hidden states."""
    model = built(architecture).eval()
    forward = torch.compile(model.base_model) if compiled else model.base_model

    @torch.no_grad()
    def step() -> Any:
        return forward(**inputs, **options).last_hidden_state[0]  # the first sequence has no padding

    return Workload(model, step)


def generation(architecture: Architecture, prompts: Iterator[Inputs]) -> Workload:
    model = built(architecture).eval()
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}

    def step() -> Any:
        return model.generate(**next(prompts), **settings, output_logits=True, return_dict_in_generate=True).logits[0]

    return Workload(model, step, repeats=4)  # it waits for the host, whose speed varies far more than the GPU's


def prompts_of_new_lengths() -> Iterator[Inputs]:
    """Each comes twice, once for each implementation."""
    for length in NEW_LENGTHS:
        yield from [padded(1, length)] * 2


def training(architecture: Architecture, inputs: Inputs, **options: object) -> Workload:
    model, labels = built(architecture).train(), inputs["input_ids"]
    if "attention_mask" in inputs:
        labels = labels.where(inputs["attention_mask"].bool(), -100)

    def step() -> Any:
        model(**inputs, labels=labels, **options).loss.backward()
        gradient = model.get_input_embeddings().weight.grad
        model.zero_grad()
        return gradient

    return Workload(model, step)


def under_the_patch(name: str, batch_size: int) -> Workload:
    task = fine_tuning.TASKS[name]
    model, batch = fine_tuning.built(task), task.draw(batch_size)

    def step() -> Any:
        fine_tuning.both_passes(task, model, batch)
        gradient = next(model.parameters()).grad
        model.zero_grad()
        return gradient

    return Workload(None, step)


# A model's rows follow each other, so that it is built once.
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "Llama 3 8B, prefill, 4 x 2,048": lambda: inference(llama_8b, tokens(4, 2048)),
    "Llama 3 8B, prefill, 4 x 2,048, left-padded": lambda: inference(llama_8b, padded(4, 2048, "left")),
    "Llama 3 8B, prefill, 8 documents in 8,192": lambda: inference(llama_8b, packed(), use_cache=False),
    "Llama 3 8B, generating at known lengths": lambda: generation(llama_8b, itertools.repeat(padded(1, 900))),
    "Llama 3 8B, generating at new lengths": lambda: generation(llama_8b, prompts_of_new_lengths()),
    "Llama 3.2 1B, prefill, 1 x 32,768": lambda: inference(llama_1b, tokens(1, 32768)),
    "Llama 3.2 1B, training, 4 x 2,048": lambda: training(llama_1b, tokens(4, 2048), use_cache=False),
    "Llama 3.2 1B, training, 1 x 8,192": lambda: training(llama_1b, tokens(1, 8192), use_cache=False),
    "Llama 3.2 1B, training, 4 x 2,048, padded": lambda: training(llama_1b, padded(4, 2048), use_cache=False),
    "Llama 3.2 1B, training, 8 documents in 8,192": lambda: training(llama_1b, packed(), use_cache=False),
    "Gemma 3 4B, prefill, 1 x 8,192": lambda: inference(gemma_4b, tokens(1, 8192)),
    "GPT-2, training, 16 x 1,024": lambda: training(gpt2, tokens(16, 1024), use_cache=False),
    "BERT-base, inference, 128 x 512": lambda: inference(bert, tokens(128, 512)),
    "BERT-base, inference, 128 x 512, padded, compiled": lambda: inference(bert, padded(128, 512), compiled=True),
    "BERT-base, training, 64 x 512, padded": lambda: training(bert, padded(64, 512)),
    "ModernBERT-base, inference, 8 x 4,096, padded": lambda: inference(modernbert, padded(8, 4096)),
    "Swin-T, inference, 128 images": lambda: inference(swin, images(128)),
    "T5-base, fine-tuning, 32 x 512, padded": lambda: under_the_patch("t5", 32),
    "Swin-T, fine-tuning, 128 images": lambda: under_the_patch("swin", 128),
    "nn.TransformerEncoder, fine-tuning, 64 x 512, padded": lambda: under_the_patch("encoder", 64),
}


def timed(workload: Workload, implementation: str) -> tuple[float, torch.Tensor]:
    synchronize = torch.get_device_module(DEVICE).synchronize
    if workload.model is not None:
        workload.model.set_attn_implementation(implementation)
    with tunekit.patch() if workload.model is None and implementation == TUNEKIT else contextlib.nullcontext():
        synchronize()
        start = time.perf_counter()
        result = workload.step()
        synchronize()
        return (time.perf_counter() - start) * 1000, result


def warmed_up(workload: Workload) -> float:
    """Compiles all that is needed, and returns how far the results differ. With dropout, they must."""
    theirs, ours = (timed(workload, name)[1].float() for name in (SDPA, TUNEKIT))
    return float((ours - theirs).norm() / theirs.norm())


def race(workload: Workload, rounds: int) -> Row:
    """The two take turns, in an order that changes, so that drifting clocks affect both."""
    difference = warmed_up(workload)
    times: dict[str, list[float]] = {SDPA: [], TUNEKIT: []}
    tunekit.stats(reset=True)
    for number in range(rounds * workload.repeats):
        for name in (SDPA, TUNEKIT) if number % 2 else (TUNEKIT, SDPA):
            times[name].append(timed(workload, name)[0])
    counts = tunekit.stats()
    served, others = (sum(counts[kind].values()) for kind in ("kernels", "fallbacks"))
    sdpa_ms, tunekit_ms = (statistics.median(times[name]) for name in (SDPA, TUNEKIT))
    row = {"sdpa_ms": sdpa_ms, "tunekit_ms": tunekit_ms, "speedup": sdpa_ms / tunekit_ms, "rounds_ms": times}
    return row | {"served": served / max(served + others, 1), "difference": difference} | counts


def show(row: Row) -> None:
    times = f"{row['sdpa_ms']:8.2f} {row['tunekit_ms']:10.2f} {row['speedup']:7.2f}x"
    print(f"{row['name']:52} {times} {row['served']:10.0%} {row['difference']:10.1e}", flush=True)
    for reason, calls in row["fallbacks"].items():
        print(f"    PyTorch served {calls} calls: {reason}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the workloads whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--json", type=Path, help="also write the rows here, with the kernels that served them")
    args = parser.parse_args()
    words = [word.lower() for word in args.only or [""]]
    names = [name for name in WORKLOADS if any(word in name.lower() for word in words)]
    if not names or args.rounds < 1:
        parser.error("that leaves nothing to run")
    if DEVICE != "cuda":
        parser.error("this benchmark needs an NVIDIA GPU")

    tunekit.register_transformers()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'':52} {'sdpa ms':>8} {'tunekit ms':>10} {'speed-up':>8} {'on kernels':>10} {'differ by':>10}")
    rows = []
    for name in names:
        rows.append({"name": name} | race(WORKLOADS[name](), args.rounds))
        show(rows[-1])
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
