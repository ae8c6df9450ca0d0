"""Races masked attention against PyTorch: python benchmarks/masks.py [--csv OUT.csv] [--backward] [ROW...]

Each row of masks.csv names a pattern. Those whose peer is SDPA pass it as `attn_mask`, and ours is timed with the
planning of that mask. The others are functions for `flex_attention`. Each is raced eagerly, host time included; in a
CUDA graph; and eagerly with a `BlockMask` that both sides build anew from its lists for every call.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import tunekit
from tunekit.cli.bench_screen import Scoreboard
from tunekit.problem import Problem
from tunekit.runtime.launch.driver import target_of
from tunekit.shapes import Shape, read_shapes
from tunekit.table import serving_table
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import Functions
from tunekit.tuning.measure.bench import fault_of, race, race_contestants
from tunekit.tuning.measure.implementation import Implementation
from tunekit.tuning.measure.timing import GpuTimer, Timer, timer_on
from tunekit.tuning.workers.outcomes import Row, Score

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# With its own choice of tiles, flex_attention runs out of shared memory on this pattern.
FLEX_OPTIONS = {"distance_table": {"num_stages": 2, "BLOCK_M": 128, "BLOCK_N": 64}}
BLOCK = 128
IN_A_GRAPH, FRESH_MASK = " in a graph", " with a fresh mask"


class EagerGpuTimer(GpuTimer):
    """Makes the calls themselves, so that their time on the host counts wherever it exceeds that on the GPU."""

    prepare_bound = Timer.prepare_bound


def attn_mask(pattern: str, p: Problem) -> Tensor | None:
    """None where the drawn mask will do: a normal bias for each head, or no mask at all."""
    query, key = torch.arange(p.seq, device=DEVICE)[:, None], torch.arange(p.kv_seq, device=DEVICE)
    used = torch.linspace(p.kv_seq, p.kv_seq // 4, p.batch, device=DEVICE).long().view(-1, 1, 1, 1)
    match pattern:
        case "right_padding":
            return key < used
        case "text_padding":  # a prompt of 77 tokens padded to 512, and then the image's tokens
            return ((key < 77) | (key >= 512)).view(1, 1, 1, -1)
        case "left_padded_causal":
            return (key <= query) & ((key >= p.kv_seq - used) | (key == query))
        case "bias" | "none":
            return None
    raise ValueError(f"unknown pattern {pattern}")


def flex_functions(pattern: str, p: Problem) -> Functions:
    seq, side = p.seq, int(p.seq**0.5)
    match pattern:
        case "documents":  # twelve, of growing lengths
            document = (torch.arange(seq, device=DEVICE) * 144 / seq).sqrt().int()
            return Functions(mask_mod=lambda b, h, i, j: (j <= i) & (document[i] == document[j]))
        case "prefix":
            return Functions(mask_mod=lambda b, h, i, j: (j <= i) | (j < 1000))
        case "neighbours":  # on a square grid
            return Functions(
                mask_mod=lambda b, h, i, j: ((i // side - j // side).abs() <= 8) & ((i % side - j % side).abs() <= 8)
            )
        case "distance_table":
            table = torch.randn(p.heads, 2 * seq, device=DEVICE)
            return Functions(score_mod=lambda score, b, h, i, j: score + table[h, j - i + seq])
    raise ValueError(f"unknown pattern {pattern}")


def top_blocks(p: Problem) -> BlockMask:
    """Each head's block of queries sees an eighth of the blocks of keys, wholly, and no others."""
    rows, columns = p.seq // BLOCK, p.kv_seq // BLOCK
    order = torch.rand(1, p.heads, rows, columns, device=DEVICE).argsort(-1).int()
    count = torch.full(order.shape[:3], columns // 8, dtype=torch.int32, device=DEVICE)
    return BlockMask.from_kv_blocks(torch.zeros_like(count), order, count, order)


def functions_and_mask(pattern: str, p: Problem) -> tuple[Functions, BlockMask | None]:
    """The functions say in full what the pattern means."""
    if pattern == "top_blocks":
        block_mask = top_blocks(p)
        is_listed = block_mask.to_dense().bool()
        return Functions(mask_mod=lambda b, h, i, j: is_listed[0, h, i // BLOCK, j // BLOCK]), block_mask
    functions = flex_functions(pattern, p)
    if functions.mask_mod is None:
        return functions, None
    return functions, create_block_mask(functions.mask_mod, None, None, p.seq, p.kv_seq, DEVICE)


def rebuilt(mask: Any) -> BlockMask:
    counts, blocks = mask.kv_num_blocks.clone(), mask.kv_indices.clone()
    full_counts, full_blocks = mask.full_kv_num_blocks.clone(), mask.full_kv_indices.clone()
    return BlockMask.from_kv_blocks(counts, blocks, full_counts, full_blocks, mask_mod=mask.mask_mod)


def race_functions(pattern: str, p: Problem) -> Iterator[tuple[str, Row]]:
    """A row for each way of calling, with what it adds to the name."""
    (functions, block_mask), (operands, settings) = functions_and_mask(pattern, p), make_inputs(p, DEVICE)
    arguments: dict[str, Any] = {"score_mod": functions.score_mod, "enable_gqa": p.heads != p.kv_heads}
    if tiles := FLEX_OPTIONS.get(pattern):
        arguments["kernel_options"] = {f"fwd_{name}": value for name, value in tiles.items()}

    def calling(attend: Callable[..., Tensor], is_fresh: bool = False) -> Implementation:
        def run(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
            return attend(q, k, v, block_mask=rebuilt(block_mask) if is_fresh else block_mask, **arguments)

        return Implementation(run)

    tunekit.stats(reset=True)
    fault = fault_of(calling(tunekit.flex_attention), operands, settings, functions)
    served_by = ", ".join(dict.fromkeys(name.split()[0] for name in tunekit.stats()["kernels"])) or "torch"
    if fault:
        yield "", Row(served_by, Score(reason=fault), {})
        return
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    eager = EagerGpuTimer if DEVICE.type == "cuda" else timer_on
    ways = [
        ("", eager, False),
        (IN_A_GRAPH, timer_on, False),
        *([(FRESH_MASK, eager, True)] if block_mask is not None else []),
    ]
    for way, new_timer, is_fresh in ways:
        ours, peers = calling(tunekit.flex_attention, is_fresh), {"flex": partial(calling, compiled, is_fresh)}
        yield way, race_contestants(p, operands, ours, peers, new_timer=new_timer)._replace(served_by=served_by)


def races(shape: Shape) -> Iterator[tuple[str, Row]]:
    pattern = shape.extra["pattern"]
    if shape.extra["peer"] == "flex":
        yield from race_functions(pattern, shape.problem)
    else:
        yield "", race(shape.problem, ["sdpa"], serving_table(None), DEVICE, attn_mask(pattern, shape.problem))


def lines_of(shape: Shape) -> dict[str, Shape]:
    """By the way of calling. With a fresh mask, the target is to be no slower than the peer."""
    fresh = {**shape.extra, "target": "1"} if shape.extra.get("target") else shape.extra
    return {
        "": shape,
        IN_A_GRAPH: replace(shape, name=f"{shape.name}{IN_A_GRAPH}"),
        FRESH_MASK: replace(shape, name=f"{shape.name}{FRESH_MASK}", extra=fresh),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="their names, or the name of their peer; default: all")
    parser.add_argument("--shapes", type=Path, default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--backward", action="store_true", help="time both passes together")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*only carried along")
    shapes = [
        replace(shape, problem=replace(shape.problem, backward=arguments.backward))
        for shape in read_shapes(arguments.shapes)
        if not arguments.rows or {shape.name, shape.extra["peer"]} & set(arguments.rows)
    ]
    if not shapes:
        parser.error(f"{arguments.shapes} has no row named {' or '.join(arguments.rows)}")
    lines = [lines_of(shape) for shape in shapes]
    scoreboard = Scoreboard([line for by_way in lines for line in by_way.values()], target_of(DEVICE), arguments.csv)
    for shape, by_way in zip(shapes, lines, strict=True):
        for way, row in races(shape):
            scoreboard.add(by_way[way], row)
    sys.exit(not scoreboard.finish())


if __name__ == "__main__":
    main()
