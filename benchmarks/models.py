"""Whole transformers models, with attn_implementation="sdpa" and with "tunekit".

    python benchmarks/models.py [--only WORD ...] [--rounds 5] [--json FILE]

The models have two or three layers at real widths, in bf16, with random weights. Times are of the whole step, host time
included; a training step is the forward and the backward pass. The two take turns, so that drifting clocks affect both.
The fine-tuning rows are the whole models of fine_tuning.py, which stay on "sdpa" and take `tunekit.patch()`.
Several processes compile at once, which takes about 60 GB of GPU memory. `--only` runs fewer.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier, Lock
from typing import Any, NamedTuple

import fine_tuning
import torch
import transformers

import tunekit

SDPA, TUNEKIT = "sdpa", "tunekit"
VOCABULARY = 1024
DOCUMENTS = (512, 1024, 1536, 2048, 2048, 2560, 3072, 3584)  # 16,384 tokens

Model = Any  # of transformers, which is not type-checked
Inputs = dict[str, torch.Tensor]
Row = dict[str, Any]


class Workload(NamedTuple):
    group: str  # "inference" and "training" each have a geometric mean
    model: Model  # None where the patch is what changes
    step: Callable[[], torch.Tensor]  # returns something that both implementations should agree on


def built(config: object, maker: Any = transformers.AutoModel) -> Model:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return maker.from_config(config, dtype=torch.bfloat16, attn_implementation=SDPA)


@functools.cache
def llama() -> Model:
    """The layers of Llama 3 8B."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 32768}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=VOCABULARY, **sizes)
    return built(config, transformers.AutoModelForCausalLM)


def bert() -> Model:
    return built(transformers.BertConfig(num_hidden_layers=3, vocab_size=VOCABULARY))


def tokens(batch: int, length: int) -> Inputs:
    return {"input_ids": torch.randint(5, VOCABULARY, (batch, length), device="cuda")}


def padded(batch: int, length: int, side: str = "right") -> Inputs:
    """Lengths that fall evenly from the whole length to a quarter of it."""
    lengths = torch.linspace(length, length // 4, batch, device="cuda").long()
    mask = (torch.arange(length, device="cuda") < lengths[:, None]).long()
    return tokens(batch, length) | {"attention_mask": mask if side == "right" else mask.flip(1)}


def packed() -> Inputs:
    positions = torch.cat([torch.arange(length, device="cuda") for length in DOCUMENTS])
    return tokens(1, len(positions)) | {"position_ids": positions[None]}


def inference(model: Model, inputs: Inputs, compiled: bool = False, **options: object) -> Workload:
    forward = torch.compile(model) if compiled else model

    @torch.no_grad()
    def step() -> Any:
        return forward(**inputs, **options).last_hidden_state[0]  # the first sequence has no padding

    return Workload("inference", model.eval(), step)


def training(model: Model, inputs: Inputs, **options: object) -> Workload:
    def step() -> Any:
        model.train()
        states = model(**inputs, **options).last_hidden_state
        real = inputs["attention_mask"][..., None] if "attention_mask" in inputs else 1
        (states[..., :64] * real).float().mean().backward()
        gradient = model.get_input_embeddings().weight.grad
        model.eval().zero_grad()
        return gradient

    return Workload("training", model, step)


def under_the_patch(name: str, batch_size: int) -> Workload:
    task = fine_tuning.TASKS[name]
    model, batch = fine_tuning.built(task), task.draw(batch_size)

    def step() -> Any:
        fine_tuning.both_passes(task, model, batch)
        gradient = next(model.parameters()).grad
        model.zero_grad()
        return gradient

    return Workload("fine-tuning", None, step)


def generation(group: str, prompts: Iterator[Inputs], new_tokens: int) -> Workload:
    def step() -> Any:
        settings = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
        return llama().generate(**next(prompts), **settings, output_logits=True, return_dict_in_generate=True).logits[0]

    return Workload(group, llama().eval(), step)


def prompts_of_new_lengths() -> Iterator[Inputs]:
    """Each comes twice, once for each implementation."""
    for length in itertools.count(1000, 16):
        yield from [padded(1, length)] * 2


def modernbert() -> Model:
    ids = {f"{name}_token_id": at for at, name in enumerate(("pad", "bos", "eos", "cls", "sep"))}
    return built(transformers.ModernBertConfig(num_hidden_layers=3, vocab_size=VOCABULARY, **ids))


def swin() -> Model:
    """The first two stages of Swin-T."""
    return built(transformers.SwinConfig(depths=[2, 2], num_heads=[3, 6]))


def gemma3() -> Model:
    """The layers of Gemma 3 4B: two with a window, and one with none."""
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "sliding_window": 1024, "vocab_size": VOCABULARY}
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    return built(transformers.Gemma3TextConfig(num_hidden_layers=3, layer_types=kinds, **sizes))


def images(count: int) -> Inputs:
    return {"pixel_values": torch.randn(count, 3, 224, 224, device="cuda", dtype=torch.bfloat16)}


# Each dict is the share of one process.
WORKLOADS: list[dict[str, Callable[[], Workload]]] = [
    {
        "Llama prefill, 8 x 3,000, left-padded": lambda: inference(llama().model, padded(8, 3000, "left")),
        "Llama generate, 8 x 3,000, left-padded, 16 tokens": lambda: generation(
            "inference", itertools.repeat(padded(8, 3000, "left")), 16
        ),
        "Llama prefill, 8 documents in 16,384": lambda: inference(llama().model, packed(), use_cache=False),
    },
    {"BERT, 128 x 512, padded, compiled": lambda: inference(bert(), padded(128, 512), compiled=True)},
    {
        "ModernBERT, 16 x 4,096, padded": lambda: inference(modernbert(), padded(16, 4096)),
        "Swin, 128 images": lambda: inference(swin(), images(128)),
        "training BERT, 128 x 512, padded, dropout": lambda: training(bert(), padded(128, 512)),
    },
    {
        "training Llama, 4 x 4,096, padded": lambda: training(llama().model, padded(4, 4096), use_cache=False),
        "training Llama, 8 documents in 16,384": lambda: training(llama().model, packed(), use_cache=False),
        "training Llama, 32,768": lambda: training(llama().model, tokens(1, 32768), use_cache=False),
    },
    {
        "training Gemma 3, 2 x 8,192": lambda: training(gemma3(), tokens(2, 8192), use_cache=False),
        "Llama generate, 12 tokens at new lengths": lambda: generation("other", prompts_of_new_lengths(), 12),
    },
    {
        "fine-tuning T5-base, 32 x 512, padded": lambda: under_the_patch("t5", 32),
        "fine-tuning Swin-T, 128 images": lambda: under_the_patch("swin", 128),
        "fine-tuning TransformerEncoder, 64 x 512, padded": lambda: under_the_patch("encoder", 64),
    },
]


def timed(workload: Workload, implementation: str) -> tuple[float, torch.Tensor]:
    if workload.model is not None:
        workload.model.set_attn_implementation(implementation)
    with tunekit.patch() if workload.model is None and implementation == TUNEKIT else contextlib.nullcontext():
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = workload.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000, result


def warmed_up(workload: Workload) -> float:
    """Compiles all that is needed, and returns how far the results differ. With dropout, they must."""
    theirs, ours = (timed(workload, name)[1].float() for name in (SDPA, TUNEKIT))
    torch.cuda.empty_cache()  # other processes share the card
    return float((ours - theirs).norm() / theirs.norm())


def race(workload: Workload, rounds: int) -> Row:
    times: dict[str, list[float]] = {SDPA: [], TUNEKIT: []}
    tunekit.stats(reset=True)
    for number in range(1 + rounds):
        for name in (SDPA, TUNEKIT) if number % 2 else (TUNEKIT, SDPA):
            times[name].append(timed(workload, name)[0])
    torch.cuda.empty_cache()
    counts = tunekit.stats()
    served, others = (sum(counts[kind].values()) for kind in ("kernels", "fallbacks"))
    sdpa_ms, tunekit_ms = (statistics.median(times[name][1:]) for name in (SDPA, TUNEKIT))  # the first allocates
    row = {"group": workload.group, "sdpa_ms": sdpa_ms, "tunekit_ms": tunekit_ms}
    return row | {"speedup": sdpa_ms / tunekit_ms, "served": served / max(served + others, 1)} | counts


def show(row: Row) -> None:
    times = f"{row['sdpa_ms']:8.2f} {row['tunekit_ms']:10.2f} {row['speedup']:7.2f}x"
    print(f"{row['name']:50} {times} {row['served']:10.0%} {row['difference']:10.1e}", flush=True)
    for reason, calls in row["fallbacks"].items():
        print(f"    PyTorch served {calls} calls: {reason}", flush=True)


def measure(names: list[str], rounds: int, all_warm: Barrier, card: Lock) -> list[Row]:
    """In a process of its own. It times its workloads once all processes have warmed up, and while they wait."""
    makers = {name: make for share in WORKLOADS for name, make in share.items()}
    try:
        tunekit.register_transformers()
        workloads = {name: makers[name]() for name in names}
        differences = {name: warmed_up(workload) for name, workload in workloads.items()}
    finally:
        all_warm.wait()
    rows = []
    with card:
        for name, workload in workloads.items():
            rows.append({"name": name, "difference": differences[name]} | race(workload, rounds))
            show(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the workloads whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the rows here, with the kernels that served them")
    args = parser.parse_args()
    words = [word.lower() for word in args.only or [""]]
    shares = [[name for name in share if any(word in name.lower() for word in words)] for share in WORKLOADS]
    shares = [names for names in shares if names]
    if not shares or args.rounds < 1:
        parser.error("that leaves nothing to run")
    if not torch.cuda.device_count():  # unlike is_available, this leaves CUDA to be started after the fork
        parser.error("this benchmark needs an NVIDIA GPU")

    print(f"{'':50} {'sdpa ms':>8} {'tunekit ms':>10} {'speed-up':>8} {'on kernels':>10} {'differ by':>10}", flush=True)
    fork = multiprocessing.get_context("fork")
    with fork.Manager() as manager, ProcessPoolExecutor(len(shares), fork) as pool:
        all_warm, card = manager.Barrier(len(shares)), manager.Lock()
        futures = [pool.submit(measure, names, args.rounds, all_warm, card) for names in shares]
        rows = [row for future in futures for row in future.result()]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for group in ("inference", "training"):
        if speedups := [row["speedup"] for row in rows if row["group"] == group]:
            print(f"{group}: {statistics.geometric_mean(speedups):.2f}x as a geometric mean")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
