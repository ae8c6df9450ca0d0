"""The standard problems: those that the lookup needs on a card, and that make the shipped table.

They are the benchmarks' rows, and others with seeded random sizes, off the tile sizes as real calls are.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from tunekit.flags import Requests
from tunekit.paths import BENCHMARKS
from tunekit.problem import Problem
from tunekit.select.forms import passes, simplified
from tunekit.shapes import Shape, read_shapes
from tunekit.tuning.measure.draws import Dice


class Region(NamedTuple):
    """Sizes, each drawn log-uniformly between its bounds."""

    name: str
    seq: tuple[int, int]
    rows: tuple[int, int]  # the queries of all heads of the batch. 17,000 fill an H100 once
    kv_seq: tuple[int, int] | None = None  # None: as many as the queries


TINY = Region("tiny", (16, 64), (30_000, 1_000_000))
SHORT = Region("short", (64, 256), (30_000, 1_500_000))
MEDIUM = Region("medium", (256, 1_500), (40_000, 1_000_000))
LONG = Region("long", (1_500, 8_000), (50_000, 500_000))
FEW = Region("few", (100, 1_200), (3_000, 40_000))
FEW_LONG = Region("few-long", (1_200, 8_000), (6_000, 50_000))
CROSS = Region("cross", (256, 4_096), (10_000, 400_000), (64, 512))
CHUNK = Region("chunk", (16, 128), (500, 16_000), (512, 16_000))
SPECULATIVE = Region("speculative", (2, 8), (100, 8_000), (256, 8_000))
DECODE = Region("decode", (1, 1), (24, 8_000), (600, 32_000))
SHORT_DECODE = Region("short-decode", (1, 1), (24, 8_000), (16, 600))

PREFILLS = (MEDIUM, SHORT, LONG, FEW, MEDIUM, FEW_LONG, SHORT, LONG, TINY)
DECODES = (DECODE, SHORT_DECODE)
FULL = (MEDIUM, DECODE, SHORT, LONG, SHORT_DECODE, FEW, CROSS, DECODE, TINY, FEW_LONG, CHUNK, SHORT_DECODE)
CAUSAL = (*PREFILLS, CHUNK)
ENCODING = (*PREFILLS[:4], CROSS, *PREFILLS[4:])
STEPS = (SPECULATIVE, MEDIUM, CHUNK, SPECULATIVE, LONG, FEW)

COMMON = (64, 128)
RARER = (256, 96, 80, 72, 32, (192, 128), 512, 16)
RAREST = (40, 160, 48, 24, 192, 112, (96, 64))
GROUPS = (1, 4, 1, 8, 3, 1, 7, 12, 1, 2, 16, 71)  # query heads for each K/V head

TRAINS, IS_CAUSAL = {"backward": True}, {"causal": True}
PADDING = {"mask": "bool", "mask_axes": ("bk", "bk", "bqk"), "mask_hidden": (0.1, 0.3, 0.6, 0.75)}
BIAS = {"mask": "additive", "mask_axes": "hqk"}
WINDOW = {"causal": True, "window_left": (127, 511, 1023)}
PACKED, PADDED = {"ragged": "packed"}, {"ragged": "padded"}
PAGES = {"causal": True, "page": (16, 16, 16, 64, 256, 1)}
INVARIANT = {"batch_invariant": True}


class Series(NamedTuple):
    """For each head dim, so many `problems` from these regions in turn. A flag with a tuple takes any of its values."""

    kind: str
    dims: Sequence[int | tuple[int, int]]
    problems: int
    regions: Sequence[Region]
    flags: Mapping[str, Any]


# The most useful first.
SERIES = (
    Series("forward", COMMON, 46, (*FULL, DECODE, SHORT_DECODE, DECODE), {}),
    Series("forward", COMMON, 20, CAUSAL, IS_CAUSAL),
    Series("backward", COMMON, 16, ENCODING, TRAINS),
    Series("backward", COMMON, 18, PREFILLS, TRAINS | IS_CAUSAL),
    Series("padding mask", COMMON, 18, FULL, PADDING),
    Series("padding mask, backward", COMMON, 10, PREFILLS, PADDING | TRAINS),
    Series("bias", (*COMMON, 32), 14, PREFILLS, BIAS),
    Series("bias, backward", (*COMMON, 32), 8, PREFILLS, BIAS | TRAINS),
    Series("learned bias", (64, 32), 4, (MEDIUM, SHORT, TINY), BIAS | TRAINS | {"mask_gradient": True}),
    Series("paged", COMMON, 16, DECODES, PAGES),
    Series("paged", COMMON, 12, STEPS, PAGES),
    Series("ragged", COMMON, 8, PREFILLS, PACKED | IS_CAUSAL),
    Series("ragged, backward", COMMON, 8, PREFILLS, PACKED | IS_CAUSAL | TRAINS),
    Series("forward", RARER, 12, FULL, {}),
    Series("forward", RARER, 6, CAUSAL, IS_CAUSAL),
    Series("backward", RARER, 6, ENCODING, TRAINS),
    Series("backward", RARER, 6, PREFILLS, TRAINS | IS_CAUSAL),
    Series("padding mask", (256, 80, 96, 32), 8, FULL, PADDING),
    Series("padding mask", COMMON, 6, FULL, PADDING | {"mask": "additive"}),
    Series("padding mask, backward", (256, 96), 6, PREFILLS, PADDING | TRAINS),
    Series("bias", (80, 96, 256, 512), 6, PREFILLS, BIAS),
    Series("forward", COMMON, 6, (SPECULATIVE,), IS_CAUSAL),
    Series("paged", (256, 96, 512, 32), 6, DECODES, PAGES),
    Series("paged", (256,), 6, STEPS, PAGES),
    Series("ragged", (256,), 6, PREFILLS, PACKED | IS_CAUSAL),
    Series("ragged", COMMON, 6, PREFILLS, PACKED),
    Series("ragged, backward", COMMON, 4, PREFILLS, PACKED | TRAINS),
    Series("ragged", COMMON, 6, FULL, PADDED),
    Series("ragged", COMMON, 4, PREFILLS, PADDED | IS_CAUSAL),
    Series("window", (*COMMON, 256), 4, (LONG, FEW_LONG), WINDOW),
    Series("window", COMMON, 4, (DECODE,), WINDOW | {"window_left": (127, 511)}),
    Series("window", (64,), 4, (MEDIUM, LONG), {"window_left": 64, "window_right": 64}),
    Series("window, backward", (128, 256), 4, (LONG,), WINDOW | TRAINS),
    Series("deterministic", COMMON, 3, PREFILLS, TRAINS | {"deterministic": True}),
    Series("deterministic", COMMON, 3, PREFILLS, TRAINS | IS_CAUSAL | {"deterministic": True}),
    Series("paged, e4m3", COMMON, 6, DECODES, PAGES | {"kv_dtype": "e4m3"}),
    Series("paged, e4m3", COMMON, 4, STEPS, PAGES | {"kv_dtype": "e4m3"}),
    Series("paged, batch-invariant", COMMON, 10, DECODES, PAGES | INVARIANT),
    Series("paged, batch-invariant", COMMON, 4, STEPS, PAGES | INVARIANT),
    Series("paged, batch-invariant", (128,), 4, DECODES, PAGES | INVARIANT | {"kv_dtype": "e4m3"}),
    Series("forward", RAREST, 8, FULL, {}),
    Series("backward", RAREST, 6, ENCODING, TRAINS),
    Series("forward", RAREST, 6, CAUSAL, IS_CAUSAL),
    Series("backward", RAREST, 6, PREFILLS, TRAINS | IS_CAUSAL),
)
BENCHMARK = "benchmark row"  # the kind of those
# A serving engine's steps, each plain and batch-invariant. Its page table has room for the model's longest context.
ENGINE = {"heads": 32, "kv_heads": 8, "dim": 128, "dtype": "bf16", "causal": True, "page": 64, "kv_seq": 32_768}
ENGINE_STEPS = ("1x1/512", "8x1/4096", "64x1/2048", "8x2048/2048", "1x16384/16384")
# Those of rarer layers: heads of 512, a latent cache, and the heads that a prompt expands that cache to.
_EXPANDED = {"heads": 16, "dim": 192, "v_dim": 128, "dtype": "bf16"}
RARER_ENGINE_STEPS = (
    (ENGINE | {"heads": 16, "kv_heads": 2, "dim": 512}, ("1x1/512", "64x1/2048", "8x2048/2048", "1x4096/16384")),
    (ENGINE | {"heads": 16, "kv_heads": 1, "dim": 576, "v_dim": 512, "latent": True}, ("1x1/512",)),
    (ENGINE | {"heads": 128, "kv_heads": 1, "dim": 576, "v_dim": 512, "latent": True}, ("64x1/2048",)),
    (_EXPANDED | IS_CAUSAL, ("8x2048/2048", "1x8192/8192")),
    (_EXPANDED, ("1x4096/16384",)),
)

# Scores times head dim. A larger problem teaches nothing new, or an SDPA that keeps all scores runs out of memory.
_MOST_WORK, _MOST_UNFUSED_WORK = 2**37, 2**35
_MOST_ELEMENTS = 2**27  # of Q, and of K
_WIDEST_GROUP = 2**13  # heads times head dim
_TABLE_WIDTHS = (None, None, 32_768, 131_072)  # keys that a page table has room for
_FIRST_ROUND = 0.6  # of each series, or all of it where its head dim is a common one
# A stage has some of the benchmarks' rows, which keep the compilers busy, and some series, which keep the card busy.
# The series' problems alternate, so that each of a card's workers takes another.
_STAGE_ROWS, _STAGE_SERIES = 26, 8


@cache
def standard_shapes() -> tuple[Shape, ...]:
    """Each has its kind in the column `kind`. All series get some problems before any gets its last ones."""
    placed = [((False, number // _STAGE_ROWS, -1), row) for number, row in enumerate(_benchmark_rows())]
    placed += [((False, 0, -1), step) for step in _engine_steps()]
    specs = [(series, dims) for series in SERIES for dims in series.dims]
    for place, (series, dims) in enumerate(specs):
        for number, shape in enumerate(_drawn(series, dims)):
            is_later = dims not in COMMON and number >= _FIRST_ROUND * series.problems
            placed.append(((is_later, place // _STAGE_SERIES, number), shape))
    shapes: dict[Problem, Shape] = {}
    for _, shape in sorted(placed, key=lambda pair: pair[0]):
        problem = simplified(shape.problem)  # the form that a call looks up first
        shapes.setdefault(problem, replace(shape, problem=problem))
    return tuple(shapes.values())


def _drawn(series: Series, dims: int | tuple[int, int]) -> Iterator[Shape]:
    dim, v_dim = dims if isinstance(dims, tuple) else (dims, dims)
    dice = Dice(f"{series.kind} {series.flags} {dims}")
    is_fused = dim == v_dim <= 256 and series.flags.keys() <= {"causal", "backward", "page"}
    groups = itertools.cycle(dice.sample(GROUPS, len(GROUPS)))
    for region in itertools.islice(itertools.cycle(series.regions), series.problems):
        flags = {
            name: dice.choice(given) if isinstance(given, tuple) else given for name, given in series.flags.items()
        }
        flags |= _sizes(dice, region, next(groups), max(dim, v_dim), _MOST_WORK if is_fused else _MOST_UNFUSED_WORK)
        if "page" in flags:
            requests = Requests(flags.pop("batch"), flags.pop("seq"), flags["kv_seq"])
            flags |= {"requests": str(requests), "kv_seq": dice.choice(_TABLE_WIDTHS)}
        elif flags.get("causal") and region.kv_seq:
            flags["align"] = "bottom_right"
        layout = "bhld" if region in DECODES else "blhd"
        problem = Problem.of(**flags, dim=dim, v_dim=v_dim, dtype="bf16", layout=layout)
        yield Shape(problem, f"{series.kind}, d{dim}, {region.name}", extra={"kind": series.kind})


def _sizes(dice: Dice, region: Region, group: int, width: int, most_work: int) -> dict[str, int]:
    seq = dice.between(region.seq)
    kv_seq = dice.between(region.kv_seq) if region.kv_seq else seq
    affordable = most_work // (seq * kv_seq * max(width, 64))
    all_heads = min(dice.between(region.rows) // seq, affordable, _MOST_ELEMENTS // (seq * width))
    group = max(1, min(group, all_heads, _WIDEST_GROUP // width))
    all_kv_heads = max(1, min(all_heads // group, _MOST_ELEMENTS // (kv_seq * width)))
    kv_heads = dice.choice((8, 12, 16, 20, 32) if group == 1 else (2, 4, 8) if group <= 16 else (1,))
    kv_heads = min(kv_heads, all_kv_heads)
    return {
        "batch": all_kv_heads // kv_heads,
        "heads": group * kv_heads,
        "kv_heads": kv_heads,
        "seq": seq,
        "kv_seq": kv_seq,
    }


def _engine_steps() -> Iterator[Shape]:
    for requests, invariant in itertools.product(ENGINE_STEPS, (False, True)):
        kind = "engine step, batch-invariant" if invariant else "engine step"
        problem = Problem.of(**ENGINE, requests=requests, batch_invariant=invariant)
        yield Shape(problem, f"{kind}, {requests}", extra={"kind": kind})
    for layer, steps in RARER_ENGINE_STEPS:
        for requests in steps:
            problem = Problem.of(**layer, requests=requests)
            yield Shape(problem, f"engine step, d{problem.dim}, {requests}", extra={"kind": "engine step"})


def _benchmark_rows() -> Iterator[Shape]:
    """What each row poses to the table. The rows of users' functions borrow plain entries."""
    for file in ("shapes", "train", "masks", "biases", "serve", "latent", "prefix"):
        with warnings.catch_warnings(action="ignore"):  # of columns that only the benchmarks read
            rows = read_shapes(BENCHMARKS / f"{file}.csv")
        for row in rows:
            name, against_sdpa = row.name if file == "shapes" else f"{file}-{row.name}", row.extra["peer"] == "sdpa"
            named = {name + "-backward" * problem.backward: problem for problem in passes(row.problem)}
            if file == "train" and against_sdpa and not row.problem.dropout:
                named[f"{name}-deterministic"] = replace(row.problem, deterministic=True)
            if name == "llama-8k":
                named |= {f"{name}-{dtype}": replace(row.problem, qk_dtype=dtype) for dtype in ("int8", "e4m3")}
            if file != "masks" or against_sdpa:
                yield from (Shape(problem, title, extra={"kind": BENCHMARK}) for title, problem in named.items())
