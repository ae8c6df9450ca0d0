"""Writes the problems of the shipped table: python benchmarks/make_table_shapes.py FILE.csv

Each head dim gets the same points, spread over what the lookup measures: tiles against SMs, rows, and keys.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tunekit.problem import Problem
from tunekit.shapes import Shape, read_shapes, write_shapes

DIMS = (32, 40, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512)
COMMON_DIMS = (64, 128)

# name: batch, heads, K/V heads, queries, keys
FULL = {
    "tiny": (1, 12, 12, 128, 128),
    "few": (1, 12, 12, 512, 512),
    "few-short": (4, 20, 20, 192, 192),
    "short": (32, 12, 12, 256, 256),
    "one-wave": (1, 16, 16, 1024, 1024),
    "medium": (4, 16, 16, 1024, 1024),
    "long": (1, 20, 20, 4096, 4096),
    "cross": (2, 16, 16, 2048, 80),
    "decode-short": (1, 32, 8, 1, 512),
    "decode": (8, 32, 8, 1, 2048),
    "decode-part-wave": (11, 32, 8, 1, 3072),
    "decode-many": (32, 32, 8, 1, 1024),
}
CAUSAL = {
    "tiny": (1, 32, 8, 128, 128),
    "few": (1, 12, 12, 512, 512),
    "few-short": (4, 24, 6, 192, 192),
    "short": (16, 16, 16, 384, 384),
    "one-wave": (1, 16, 16, 1024, 1024),
    "medium": (2, 32, 8, 1024, 1024),
    "long": (1, 32, 8, 4096, 4096),
}
# Further points for the head dims that most models use.
MORE_FULL = {
    "two-waves": (3, 16, 16, 640, 640),
    "few-long": (1, 4, 4, 4096, 4096),
    "very-short": (64, 12, 12, 128, 128),
    "batched": (16, 16, 16, 512, 512),
    "few-cross": (2, 16, 16, 384, 80),
    "wide-cross": (2, 16, 16, 4096, 320),
    "few-queries": (8, 16, 16, 64, 1024),
    "chunk": (1, 32, 8, 64, 4096),
    "decode-long": (1, 32, 8, 1, 8192),
    "decode-few": (3, 32, 8, 1, 4096),
    "decode-one-wave": (14, 32, 8, 1, 4096),
    "decode-two-waves": (20, 32, 8, 1, 3072),
    "decode-three-waves": (38, 32, 8, 1, 3072),
    "decode-ungrouped": (8, 16, 16, 1, 1024),
    "decode-batched": (64, 32, 8, 1, 512),
}
MORE_CAUSAL = {
    "chunk": (1, 32, 8, 64, 4096),
    "two-waves": (2, 32, 8, 512, 512),
    "few-long": (1, 8, 2, 4096, 4096),
    "very-short": (32, 16, 16, 128, 128),
    "off-tile": (16, 16, 16, 160, 160),
    "batched": (8, 16, 16, 2048, 2048),
}


def grid() -> Iterator[Shape]:
    for dim, causal, dtype in itertools.product(DIMS, (False, True), ("fp16", "bf16")):
        points = dict(CAUSAL if causal else FULL)
        if dim in COMMON_DIMS:
            points |= MORE_CAUSAL if causal else MORE_FULL
        for name, (batch, heads, kv_heads, seq, kv_seq) in points.items():
            if dim == 512:  # such heads come few at a time
                heads, kv_heads = heads // 4, kv_heads // 4
            sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq, "kv_seq": kv_seq}
            align, layout = "bottom_right" if causal and kv_seq > seq else "top_left", "blhd" if seq > 1 else "bhld"
            problem = Problem.of(**sizes, dim=dim, dtype=dtype, causal=causal, align=align, layout=layout)
            yield Shape(problem, f"{name}-d{dim}{'-causal' if causal else ''}")


def targets() -> Iterator[Shape]:
    for shape in read_shapes(Path(__file__).with_name("shapes.csv")):
        yield Shape(shape.problem, shape.name)
        if shape.name == "llama-8k":
            yield from (Shape(replace(shape.problem, qk_dtype=name), f"llama-8k-{name}") for name in ("int8", "e4m3"))


if __name__ == "__main__":
    write_shapes(Path(sys.argv[1]), [*targets(), *grid()])
