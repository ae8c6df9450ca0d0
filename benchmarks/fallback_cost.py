"""What a call costs when PyTorch serves it: python benchmarks/fallback_cost.py

With an empty table, `tunekit.attention` and patched SDPA take turns with plain SDPA. Calls are eager, and host time
counts. Prints their times over SDPA's.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from masks import DEVICE, attn_mask
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import tunekit
from tunekit.problem import Problem
from tunekit.shapes import read_shapes
from tunekit.table import Table
from tunekit.tuning.check.inputs import make_inputs

ROUNDS, CALLS = 5, 20
PADDED = ("bert-padded", "llama-left-padded")  # also timed with an additive mask, and with gradients


def microseconds(call: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    call()
    synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(name: str, problem: Problem, pattern: str = "none", *, additive: bool = False, train: bool = False) -> None:
    operands, _ = make_inputs(problem, DEVICE, padding=0)
    q, k, v = (tensor.detach().requires_grad_(train) for tensor in operands[:3])
    d_out, mask = torch.randn_like(q), attn_mask(pattern, problem)
    if mask is None:
        mask = operands.mask
    if additive and mask is not None:
        mask = torch.where(mask, 0.0, torch.finfo(q.dtype).min).to(q.dtype)

    def step(attend: Callable[..., Tensor]) -> None:
        out = attend(q, k, v, mask, enable_gqa=problem.heads != problem.kv_heads)
        if train:
            torch.autograd.grad(out, (q, k, v), d_out)

    by_sdpa, by_tunekit = partial(step, scaled_dot_product_attention), partial(step, tunekit.attention)
    rounds = []
    for _ in range(ROUNDS):
        plain, direct = microseconds(by_sdpa), microseconds(by_tunekit)
        with tunekit.patch_sdpa():
            rounds.append((plain, direct, microseconds(by_sdpa)))
    plain, direct, patched = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:30} SDPA {plain:8.1f} us, attention {direct / plain:.3f}, patched {patched / plain:.3f}", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", ".*only carried along")
    tunekit.use_table(Table())
    compare("default", Problem.of(seq=1024, dim=64))
    for shape in read_shapes(Path(__file__).with_name("masks.csv")):
        if shape.extra["peer"] == "sdpa":
            compare(shape.name, shape.problem, shape.extra["pattern"])
        if shape.name in PADDED:
            compare(f"{shape.name}, additive", shape.problem, shape.extra["pattern"], additive=True)
            compare(f"{shape.name}, gradients", shape.problem, shape.extra["pattern"], train=True)
    compare("one query", Problem.of(batch=1, heads=32, kv_heads=8, seq=1, kv_seq=512, dim=128))


if __name__ == "__main__":
    main()
