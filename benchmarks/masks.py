"""Races masked attention against PyTorch: python benchmarks/masks.py [--csv OUT.csv] [--backward] [ROW...]

Each row of masks.csv names a pattern. Those whose peer is SDPA pass it as `attn_mask`, and ours is timed with the
planning of that mask. The others are functions for `flex_attention`, whose block mask both sides get ready made.
They are called eagerly, host time included, since in a CUDA graph each replay would plan the block mask again.
"""

import argparse
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import tunekit
from tunekit.cli.bench_screen import Scoreboard
from tunekit.problem import Problem
from tunekit.shapes import Shape, read_shapes
from tunekit.table import serving_table
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import Functions
from tunekit.tuning.measure.bench import Row, Score, fault_of, race, race_contestants
from tunekit.tuning.measure.implementation import Implementation
from tunekit.tuning.measure.peers import compiled_flex
from tunekit.tuning.measure.timing import GpuTimer, Timer, timer_on

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# With its own choice of tiles, flex_attention runs out of shared memory on this pattern.
FLEX_OPTIONS = {"distance_table": {"num_stages": 2, "BLOCK_M": 128, "BLOCK_N": 64}}


class EagerGpuTimer(GpuTimer):
    """Makes the calls themselves, for those that do other work in a graph. They must outlast their time on the host."""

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


def race_functions(pattern: str, p: Problem) -> Row:
    functions, (operands, settings) = flex_functions(pattern, p), make_inputs(p, DEVICE)
    arguments: dict[str, Any] = {"score_mod": functions.score_mod, "enable_gqa": p.heads != p.kv_heads}
    if functions.mask_mod:
        arguments["block_mask"] = create_block_mask(functions.mask_mod, None, None, p.seq, p.kv_seq, DEVICE)
    ours = Implementation(lambda q, k, v, *_: tunekit.flex_attention(q, k, v, **arguments))
    tunekit.stats(reset=True)
    fault = fault_of(ours, operands, settings, functions)
    served_by = ", ".join(dict.fromkeys(name.split()[0] for name in tunekit.stats()["kernels"])) or "torch"
    if fault:
        return Row(served_by, Score(reason=fault), {})
    tiles = FLEX_OPTIONS.get(pattern)
    kernel_options = tiles and {f"fwd_{name}": value for name, value in tiles.items()}
    peer = partial(compiled_flex, **arguments, kernel_options=kernel_options)
    new_timer = EagerGpuTimer if DEVICE.type == "cuda" else timer_on
    return race_contestants(p, operands, ours, {"flex": peer}, new_timer=new_timer)._replace(served_by=served_by)


def race_row(shape: Shape) -> Row:
    pattern = shape.extra["pattern"]
    if shape.extra["peer"] == "flex":
        return race_functions(pattern, shape.problem)
    return race(shape.problem, ["sdpa"], serving_table(None), DEVICE, attn_mask(pattern, shape.problem))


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
    scoreboard = Scoreboard(shapes, DEVICE, arguments.csv)
    for shape in shapes:
        scoreboard.add(shape, race_row(shape))
    sys.exit(not scoreboard.finish())


if __name__ == "__main__":
    main()
