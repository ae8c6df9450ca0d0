"""Writes the problems of the shipped table: python benchmarks/make_table_shapes.py TABLE.csv [ROWS.csv]

Each head dim gets the same points, spread over what the lookup measures: tiles against SMs, rows, and keys.
Only plain forward problems come in both dtypes, since the other entries serve either. The benchmarks' rows come
first and the rarer head dims last, as a build may be cut short. ROWS.csv gets the benchmarks' rows alone, to search.
"""

import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunekit.problem import Problem
from tunekit.select.forms import passes, simplified
from tunekit.shapes import Shape, read_shapes, write_shapes

DIMS = (32, 40, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512)
COMMON_DIMS = (64, 128)

Sizes = tuple[int, int, int, int, int]  # batch, heads, K/V heads, queries, keys
FULL = {
    "tiny": (1, 12, 12, 128, 128),
    "few": (1, 12, 12, 512, 512),
    "few-short": (4, 20, 20, 192, 192),
    "short": (32, 12, 12, 256, 256),
    "one-wave": (1, 16, 16, 1024, 1024),
    "medium": (4, 16, 16, 1024, 1024),
    "long": (1, 20, 20, 4096, 4096),
    "cross": (2, 16, 16, 2048, 80),
    "decode-start": (8, 32, 8, 1, 24),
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
    "decode-start-one": (1, 32, 8, 1, 16),
    "decode-start-batched": (64, 16, 16, 1, 32),
}
MORE_CAUSAL = {
    "chunk": (1, 32, 8, 64, 4096),
    "two-waves": (2, 32, 8, 512, 512),
    "few-long": (1, 8, 2, 4096, 4096),
    "very-short": (32, 16, 16, 128, 128),
    "off-tile": (16, 16, 16, 160, 160),
    "batched": (8, 16, 16, 2048, 2048),
    "tiny-sequences": (512, 8, 8, 32, 32),
}
# Many short sequences, and decodes whose heads each have K and V of their own.
SMALL_DIMS = (32, 64, 80, 128)
SMALL = {
    "tiny-16": (2048, 8, 8, 16, 16),
    "tiny-64": (1024, 8, 8, 64, 64),
    "decode-start-ungrouped": (8, 16, 16, 1, 24),
    "decode-128-heads": (4, 128, 128, 1, 2048),
}

BACKWARD_FULL = {name: FULL[name] for name in ("few", "short", "medium", "long", "cross")}
BACKWARD_CAUSAL = {name: CAUSAL[name] for name in ("few", "short", "medium", "long")}
MORE_BACKWARD_FULL = {"tiny": FULL["tiny"]} | {name: MORE_FULL[name] for name in ("very-short", "batched", "few-long")}
MORE_BACKWARD_CAUSAL = {"tiny": CAUSAL["tiny"]} | {name: MORE_CAUSAL[name] for name in ("very-short", "few-long")}

PREFILL = {"few": (2, 12, 12, 256, 256), "short": (32, 12, 12, 384, 384), "long": (2, 32, 8, 3072, 3072)}
LONG = {"long": PREFILL["long"]}
TRAINING = {"short": PREFILL["short"]} | LONG
DECODE = {"decode-short": (4, 32, 8, 1, 384), "decode": (16, 32, 8, 1, 3072)}
PADDING = {"mask": "bool", "mask_axes": "bk", "mask_hidden": 0.3}
DENSE_MASK = {"mask": "bool", "mask_hidden": 0.7}
BIAS = {"mask": "additive", "mask_axes": "hqk"}
# name: head dims, points, flags
FEATURES: dict[str, tuple[tuple[int, ...], Mapping[str, Sizes], Mapping[str, Any]]] = {
    "padding": ((64, 80, 128, 256), PREFILL | DECODE, PADDING),
    "text-padding": (COMMON_DIMS, {"very-short": MORE_FULL["very-short"], "cross": (2, 16, 16, 4096, 256)}, PADDING),
    "dense-mask": ((64, 128, 256), PREFILL, DENSE_MASK),
    "additive-padding": (COMMON_DIMS, PREFILL | DECODE, PADDING | {"mask": "additive"}),
    "additive-mask": (COMMON_DIMS, TRAINING, DENSE_MASK | {"mask": "additive"}),
    "bias": ((64, 80, 128), {"short": (32, 12, 12, 197, 197), "long": (1, 16, 16, 3072, 3072)}, BIAS),
    "window-bias": ((32, 64), {"tiny-64": SMALL["tiny-64"], "tiny-144": (128, 8, 8, 144, 144)}, BIAS),
    "padded": (COMMON_DIMS, TRAINING | DECODE, {"ragged": "padded"}),
    "padded-causal": (COMMON_DIMS, TRAINING, {"ragged": "padded", "causal": True}),
    "packed": (COMMON_DIMS, TRAINING, {"ragged": "packed"}),
    "packed-causal": (COMMON_DIMS, PREFILL, {"ragged": "packed", "causal": True}),
    "window-128": (COMMON_DIMS, LONG, {"causal": True, "window_left": 127}),
    "window-1024": ((64, 128, 256), LONG, {"causal": True, "window_left": 1023}),
    "window-256": (COMMON_DIMS, DECODE, {"causal": True, "window_left": 255}),
    "band": ((64,), TRAINING, {"window_left": 64, "window_right": 64}),
    "deterministic-backward": (COMMON_DIMS, TRAINING, {"backward": True, "deterministic": True}),
    "deterministic-causal-backward": (COMMON_DIMS, TRAINING, {"backward": True, "deterministic": True, "causal": True}),
    "padding-backward": (COMMON_DIMS, TRAINING, PADDING | {"backward": True}),
    "dense-mask-backward": (COMMON_DIMS, TRAINING, DENSE_MASK | {"backward": True}),
    "packed-backward": (COMMON_DIMS, TRAINING, {"backward": True, "ragged": "packed", "causal": True}),
    "window-backward": ((128, 256), LONG, {"backward": True, "causal": True, "window_left": 1023}),
}

PAGED_DIMS = (64, 128, 256)
# name: requests, page size. They have 32 heads on 8.
PAGED = {
    "decode-one": ("1x1/2048", 16),
    "decode-long": ("2x1/16384", 16),
    "decode": ("16x1/2048", 16),
    "decode-many": ("128x1/768", 16),
    "decode-large-pages": ("16x1/2048", 256),
    "decode-token-pages": ("16x1/2048", 1),
    "speculative": ("16x6/2048", 16),
    "short-prefill": ("2x256/256", 16),
    "prefill": ("2x1536/3072", 16),
    "prefill-large-pages": ("2x1536/3072", 256),
    "prefill-token-pages": ("2x1536/3072", 1),
    "mixed": ("1x512/2048 31x1/1536", 16),
}
PAGED_8_BIT = ("decode-one", "decode", "decode-many", "prefill", "mixed")


def at_points(points: Mapping[str, Sizes], label: str, dim: int, **flags: Any) -> Iterator[Shape]:
    for name, (batch, heads, kv_heads, seq, kv_seq) in points.items():
        if dim == 512:  # such heads come few at a time
            heads, kv_heads = heads // 4, kv_heads // 4
        sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq, "kv_seq": kv_seq}
        align = "bottom_right" if flags.get("causal") and kv_seq > seq else None
        problem = Problem.of(**sizes, dim=dim, align=align, layout="blhd" if seq > 1 else "bhld", **flags)
        yield Shape(problem, f"{name}-d{dim}{label}")


def forward(dims: Iterable[int], dtype: str) -> Iterator[Shape]:
    for dim in dims:
        common = dim in COMMON_DIMS
        full = FULL | (MORE_FULL if common else {}) | (SMALL if dim in SMALL_DIMS else {})
        yield from at_points(full, "", dim, dtype=dtype)
        yield from at_points(CAUSAL | (MORE_CAUSAL if common else {}), "-causal", dim, dtype=dtype, causal=True)


def backward(dims: Iterable[int]) -> Iterator[Shape]:
    for dim in dims:
        common, flags = dim in COMMON_DIMS, {"dtype": "bf16", "backward": True}
        yield from at_points(BACKWARD_FULL | (MORE_BACKWARD_FULL if common else {}), "-backward", dim, **flags)
        causal = BACKWARD_CAUSAL | (MORE_BACKWARD_CAUSAL if common else {})
        yield from at_points(causal, "-causal-backward", dim, causal=True, **flags)


def featured() -> Iterator[Shape]:
    for label, (dims, points, flags) in FEATURES.items():
        for dim in dims:
            yield from at_points(points, f"-{label}", dim, dtype="bf16", **flags)


def paged() -> Iterator[Shape]:
    for dim, (name, (requests, page)) in itertools.product(PAGED_DIMS, PAGED.items()):
        flags = {"requests": requests, "page": page, "heads": 32, "kv_heads": 8, "dim": dim, "dtype": "bf16"}
        yield Shape(Problem.of(**flags, causal=True), f"{name}-d{dim}-paged")
        if dim in COMMON_DIMS and name in PAGED_8_BIT:
            yield Shape(Problem.of(**flags, causal=True, kv_dtype="e4m3"), f"{name}-d{dim}-paged-e4m3")


def benchmark_rows() -> Iterator[Shape]:
    """What each row poses to the table. The rows of user functions borrow plain entries."""
    for file in ("shapes", "train", "masks", "serve"):
        for shape in read_shapes(Path(__file__).with_name(f"{file}.csv")):
            name, extra = shape.name if file == "shapes" else f"{file}-{shape.name}", {"benchmark": file}
            if file != "masks" or shape.extra["peer"] == "sdpa":
                for problem in passes(shape.problem):
                    yield Shape(problem, name + "-backward" * problem.backward, extra=extra)
            if file == "train" and shape.extra["peer"] == "sdpa" and not shape.problem.dropout:
                yield Shape(replace(shape.problem, deterministic=True), f"{name}-deterministic", extra=extra)
            if name == "llama-8k":
                for qk_dtype in ("int8", "e4m3"):
                    yield Shape(replace(shape.problem, qk_dtype=qk_dtype), f"{name}-{qk_dtype}", extra=extra)


def table_shapes() -> list[Shape]:
    """Each problem once, in its simplest form, which is the one that a call looks up first."""
    rarer = [dim for dim in DIMS if dim not in COMMON_DIMS]
    parts = [benchmark_rows(), backward(COMMON_DIMS), featured(), paged()]
    parts += [forward(COMMON_DIMS, "bf16"), forward(COMMON_DIMS, "fp16")]
    parts += [backward(dim for dim in rarer if dim <= 256), forward(rarer, "bf16"), forward(rarer, "fp16")]
    shapes: dict[Problem, Shape] = {}
    for shape in itertools.chain(*parts):
        problem = simplified(shape.problem)
        shapes.setdefault(problem, replace(shape, problem=problem))
    return list(shapes.values())


def main(table_path: str, rows_path: str | None = None) -> None:
    warnings.filterwarnings("ignore", ".*only carried along")
    shapes = table_shapes()
    write_shapes(Path(table_path), shapes)
    if rows_path:
        write_shapes(Path(rows_path), [shape for shape in shapes if shape.extra.get("benchmark")])


if __name__ == "__main__":
    main(*sys.argv[1:])
