"""Writes the problems of the shipped table: python benchmarks/make_table_shapes.py FILE.csv [PART...]

Each head dim gets the same points, spread over what the lookup measures: tiles against SMs, rows, and keys. The
parts are forward, features, paged and backward; the default is all. Only plain forward problems come in both dtypes,
as the rest serve either.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tunekit.problem import Problem
from tunekit.select.choice import simplified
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
# Many short sequences, the first steps of a decode, and a decode with many heads of its own K and V.
SMALL = {
    "tiny-16": (2048, 8, 8, 16, 16),
    "tiny-64": (1024, 8, 8, 64, 64),
    "decode-start": (8, 32, 8, 1, 24),
    "decode-start-ungrouped": (8, 16, 16, 1, 24),
    "decode-128-heads": (4, 128, 128, 1, 2048),
}
SMALL_DIMS = (32, 64, 80, 128)

PADDING = {"mask": "bool", "mask_axes": "bk", "mask_hidden": 0.3}
CAUSAL_PADDING = {"mask": "bool", "mask_hidden": 0.6}
BIAS = {"mask": "additive", "mask_axes": "hqk"}
# name: sizes, features. Each comes in the common head dims.
FEATURES = {
    "padded-short": ((64, 12, 12, 128, 128), PADDING),
    "padded": ((16, 16, 16, 512, 512), PADDING),
    "padded-long": ((2, 16, 16, 4096, 4096), PADDING),
    "padded-cross": ((2, 16, 16, 4096, 128), PADDING),
    "padded-decode-few": ((2, 32, 8, 1, 2048), PADDING),
    "padded-decode": ((16, 32, 8, 1, 2048), PADDING),
    "masked": ((4, 32, 8, 512, 512), CAUSAL_PADDING),
    "masked-long": ((2, 32, 8, 4096, 4096), CAUSAL_PADDING),
    "bias-tiny": ((1024, 8, 8, 64, 64), BIAS),
    "bias-short": ((32, 12, 12, 197, 197), BIAS),
    "bias": ((4, 16, 16, 1024, 1024), BIAS),
    "additive-padded": ((8, 16, 16, 1024, 1024), {"mask": "additive", "mask_axes": "bk", "mask_hidden": 0.3}),
    "lengths": ((16, 16, 16, 1024, 1024), {"ragged": "padded"}),
    "lengths-decode": ((16, 32, 8, 1, 4096), {"ragged": "padded"}),
    "packed": ((32, 16, 16, 512, 512), {"ragged": "packed"}),
    "packed-causal": ((8, 32, 8, 2048, 2048), {"ragged": "packed", "causal": True}),
    "band": ((8, 12, 12, 4096, 4096), {"window_left": 64, "window_right": 64}),
    "window-narrow": ((1, 32, 8, 4096, 4096), {"causal": True, "window_left": 127}),
    "window-wide": ((1, 32, 8, 8192, 8192), {"causal": True, "window_left": 2047}),
}
# name: requests, with 32 heads on 8 and pages of 16
PAGED = {
    "decode-few": "4x1/4096",
    "decode-wave": "16x1/2048",
    "decode-many": "96x1/1024",
    "prefill-short": "4x384/384",
    "prefill-long": "1x4096/4096",
    "mixed": "1x512/2048 31x1/2048",
}
BACKWARD = {
    "few": (1, 12, 12, 512, 512),
    "short": (32, 12, 12, 256, 256),
    "medium": (4, 16, 16, 1024, 1024),
    "long": (1, 32, 8, 4096, 4096),
}
MORE_BACKWARD = {
    "very-short": (64, 12, 12, 128, 128),
    "batched": (16, 16, 16, 512, 512),
    "few-long": (1, 8, 2, 4096, 4096),
}
BACKWARD_FEATURES = ("padded", "masked-long", "packed", "packed-causal", "band")

Sizes = tuple[int, int, int, int, int]


def shape(name: str, sizes: Sizes, dim: int, dtype: str = "bf16", **features: object) -> Shape:
    batch, heads, kv_heads, seq, kv_seq = sizes
    if dim == 512:  # such heads come few at a time
        heads, kv_heads = heads // 4, kv_heads // 4
    flags = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq, "kv_seq": kv_seq}
    if features.get("causal") and kv_seq > seq:
        flags["align"] = "bottom_right"
    problem = Problem.of(**flags, dim=dim, dtype=dtype, layout="blhd" if seq > 1 else "bhld", **features)
    suffixes = [suffix for suffix in ("causal", "backward") if features.get(suffix) and suffix not in name]
    return Shape(problem, "-".join([name, f"d{dim}", *suffixes]))


def benchmarked(name: str) -> Iterator[Shape]:
    """As the runtime poses them. Rows that stand for functions of the user's are not problems of a table."""
    for row in read_shapes(Path(__file__).with_name(name)):
        if row.extra.get("peer") != "flex" or "pattern" not in row.extra:
            yield Shape(simplified(row.problem), row.name)


def forward() -> Iterator[Shape]:
    for row in benchmarked("shapes.csv"):
        yield row
        if row.name == "llama-8k":
            yield from (Shape(replace(row.problem, qk_dtype=name), f"llama-8k-{name}") for name in ("int8", "e4m3"))
    for dim, causal, dtype in itertools.product(DIMS, (False, True), ("fp16", "bf16")):
        points = dict(CAUSAL if causal else FULL)
        if dim in COMMON_DIMS:
            points |= MORE_CAUSAL if causal else MORE_FULL
        if dim in SMALL_DIMS and not causal:
            points |= SMALL
        yield from (shape(name, sizes, dim, dtype, causal=causal) for name, sizes in points.items())


def features() -> Iterator[Shape]:
    yield from benchmarked("masks.csv")
    for dim, (name, (sizes, flags)) in itertools.product(COMMON_DIMS, FEATURES.items()):
        yield shape(name, sizes, dim, **flags)


def paged() -> Iterator[Shape]:
    yield from (Shape(row.problem, f"paged-{row.name}") for row in benchmarked("serve.csv"))
    for dim, (name, requests) in itertools.product(COMMON_DIMS, PAGED.items()):
        problem = Problem.of(requests=requests, heads=32, kv_heads=8, dim=dim, dtype="bf16", page=16, causal=True)
        yield Shape(simplified(problem), f"paged-{name}-d{dim}")


def backward() -> Iterator[Shape]:
    yield from (Shape(row.problem, f"{row.name}-backward") for row in benchmarked("train.csv"))
    for dim, causal in itertools.product(DIMS[:-1], (False, True)):
        points = BACKWARD | MORE_BACKWARD if dim in COMMON_DIMS else dict(BACKWARD)
        if not causal:
            points["cross"] = FULL["cross"]
        yield from (shape(name, sizes, dim, causal=causal, backward=True) for name, sizes in points.items())
    for dim, name in itertools.product(COMMON_DIMS, BACKWARD_FEATURES):
        sizes, flags = FEATURES[name]
        yield shape(name, sizes, dim, backward=True, **flags)


PARTS = {part.__name__: part for part in (forward, features, paged, backward)}

if __name__ == "__main__":
    path, *parts = sys.argv[1:]
    write_shapes(Path(path), [row for part in parts or PARTS for row in PARTS[part]()])
