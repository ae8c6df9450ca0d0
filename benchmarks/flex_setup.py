"""What flex_attention costs before its kernel runs: python benchmarks/flex_setup.py

For each function of masks.csv: its first call, which compiles it, and the host time of later ones, which trace it.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from masks import DEVICE, functions_and_mask

import tunekit
from tunekit.shapes import read_shapes

ROUNDS = 31


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    for shape in read_shapes(Path(__file__).with_name("masks.csv")):
        if shape.extra["peer"] != "flex":
            continue
        p = shape.problem
        functions, block_mask = functions_and_mask(shape.extra["pattern"], p)
        q = torch.randn(p.batch, p.heads, p.seq, p.dim, dtype=torch.bfloat16, device=DEVICE)
        call = partial(tunekit.flex_attention, q, q, q, functions.score_mod, block_mask)
        first = seconds(call)
        host = statistics.median(seconds(call) for _ in range(ROUNDS))
        print(f"{shape.name}: the first call returns after {first:.2f} s, and later ones after {host * 1e6:.0f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TUNEKIT_CACHE": cache, "TUNEKIT_BUILD_CORES": "0"}
        main()
