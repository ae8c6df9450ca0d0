"""What flex_attention costs before its kernel runs: python benchmarks/flex_setup.py

The time to plan each mask of masks.csv, and the first call of a new score_mod, which compiles it.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from masks import DEVICE, flex_functions
from torch.nn.attention.flex_attention import create_block_mask

import tunekit
from tunekit.shapes import read_shapes

ROUNDS = 9


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    for shape in read_shapes(Path(__file__).with_name("masks.csv")):
        if shape.extra["peer"] != "flex":
            continue
        p, (score_mod, mask_mod) = shape.problem, flex_functions(shape.extra["pattern"], shape.problem)
        q = torch.randn(1, 1 if mask_mod else p.heads, p.seq, p.dim, dtype=torch.bfloat16, device=DEVICE)
        if mask_mod is None:
            print(f"{shape.name}: ready in {seconds(partial(tunekit.flex_attention, q, q, q, score_mod)):.2f} s")
            continue
        block_mask = create_block_mask(mask_mod, None, None, p.seq, p.kv_seq, DEVICE)
        call, extra = partial(tunekit.flex_attention, q, q, q, block_mask=block_mask), []
        for _ in range(ROUNDS):
            block_mask.kv_num_blocks.add_(0)  # a write, after which the plan is made again
            extra.append(seconds(call) - seconds(call))
        print(f"{shape.name}: {p.seq:,} tokens planned in {statistics.median(extra) * 1e3:.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TUNEKIT_CACHE": cache, "TUNEKIT_BUILD_CORES": "0"}
        main()
