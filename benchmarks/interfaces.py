"""Each interface that `tunekit.patch()` takes over: as it is, under the patch, and replaced by a call of tunekit.

    python benchmarks/interfaces.py [WORD ...]

Calls are made from Python, back to back, so host time counts where it is the longer.
The words choose rows by their names. The rows of flash-attn need that package.
"""

import contextlib
import importlib
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import linear, scaled_dot_product_attention

import tunekit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, LENGTHS = 16, (512, 1024, 1536, 2048, 2048, 2560, 3072, 3584)
TOKENS, LONGEST = sum(LENGTHS), max(LENGTHS)
ROUNDS, SECONDS_IN_A_TURN = 5, 0.04

Step = Callable[[], object]


class Row(NamedTuple):
    name: str
    unmodified: Step
    by_hand: Step


def drawn(*shape: int) -> list[Tensor]:
    """Q, K, V, and the output's gradient."""
    return [torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True) for _ in range(4)]


def in_both_uses(
    name: str, theirs: Any, ours: Any, tensors: Sequence[Tensor], learned: Sequence[Tensor] = ()
) -> Iterator[Row]:
    *qkv, d_out = tensors

    @torch.no_grad()
    def infer(attend: Any) -> object:
        return attend(*qkv)

    def train(attend: Any) -> object:
        return torch.autograd.grad(attend(*qkv), [*qkv, *learned], d_out)

    yield Row(name, partial(infer, theirs), partial(infer, ours))
    yield Row(f"{name}, training", partial(train, theirs), partial(train, ours))


def compiled(function: Any, **arguments: Any) -> Any:
    return partial(torch.compile(function, dynamic=False, fullgraph=True), **arguments)


def rows() -> Iterator[Row]:
    theirs, ours = (partial(attend, is_causal=True) for attend in (scaled_dot_product_attention, tunekit.attention))
    yield from in_both_uses("SDPA", theirs, ours, drawn(4, HEADS, 4096, 128))

    offsets = torch.tensor([0, *LENGTHS], device=DEVICE).cumsum(0, dtype=torch.int32)
    packed, sequences = drawn(TOKENS, HEADS, 128), (offsets, offsets, LONGEST, LONGEST)

    def by_hand(*qkv: Any) -> Any:
        return tunekit.attention_varlen(qkv[0], qkv[1], qkv[2], *sequences, is_causal=True)

    def by_torch(*qkv: Any) -> Any:
        return varlen_attn(qkv[0], qkv[1], qkv[2], *sequences, window_size=(-1, 0))

    yield from in_both_uses("varlen_attn", by_torch, by_hand, packed)
    if importlib.util.find_spec("flash_attn"):
        flash = importlib.import_module("flash_attn").flash_attn_varlen_func
        yield from in_both_uses("flash-attn", lambda *qkv: flash(*qkv, *sequences, causal=True), by_hand, packed)
    yield fast_path(offsets)
    yield from flex_rows()


def fast_path(offsets: Tensor) -> Row:
    """A layer of attention, on the nested tensor that `nn.TransformerEncoder` makes of a padded batch."""
    layer = torch.nn.MultiheadAttention(HEADS * 64, HEADS, batch_first=True, device=DEVICE, dtype=torch.bfloat16).eval()
    tokens = drawn(TOKENS, HEADS * 64)[0].detach()
    nested = torch.nested.as_nested_tensor(list(tokens.split(list(LENGTHS))))

    def by_hand() -> object:
        q, k, v = linear(tokens, layer.in_proj_weight, layer.in_proj_bias).view(TOKENS, 3, HEADS, 64).unbind(1)
        return layer.out_proj(tunekit.attention_varlen(q, k, v, offsets, offsets, LONGEST, LONGEST).flatten(1))

    unmodified = partial(layer, nested, nested, nested, need_weights=False)
    return Row("torch.nn's fast path", torch.no_grad()(unmodified), torch.no_grad()(by_hand))


def flex_rows() -> Iterator[Row]:
    """torch's own function is compiled, or it would hold every score."""
    document = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)).to(DEVICE)
    mask = create_block_mask(
        lambda b, h, i, j: (j <= i) & (document[i] == document[j]), None, None, TOKENS, TOKENS, DEVICE
    )
    theirs, ours = (compiled(attend, block_mask=mask) for attend in (flex_attention, tunekit.flex_attention))
    yield from in_both_uses("flex_attention, documents", theirs, ours, drawn(1, HEADS, TOKENS, 128))

    table = torch.randn(HEADS, 8192, device=DEVICE, requires_grad=True)
    tiles = {"fwd_num_stages": 2, "fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64}  # torch's own run out of shared memory
    arguments = {"score_mod": lambda score, b, h, i, j: score + table[h, j - i + 4096], "kernel_options": tiles}
    theirs, ours = (compiled(attend, **arguments) for attend in (flex_attention, tunekit.flex_attention))
    yield from in_both_uses("flex_attention, a learned table", theirs, ours, drawn(4, HEADS, 4096, 64), [table])


def microseconds(step: Step, calls: int) -> float:
    step()  # the GPU is then busy while the clock starts
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / calls


def contestants(row: Row) -> list[tuple[Callable[[], Any], Step]]:
    return [
        (contextlib.nullcontext, row.unmodified),
        (tunekit.patch, row.unmodified),
        (contextlib.nullcontext, row.by_hand),
    ]


def warm_up(row: Row) -> None:
    for context, step in contestants(row):
        with context():
            step()


def race(row: Row) -> None:
    """They take turns, in an order that changes, so that drifting clocks affect all."""
    times: list[list[float]] = [[], [], []]
    tunekit.stats(reset=True)
    for number in range(ROUNDS):
        for place in (0, 1, 2) if number % 2 else (0, 2, 1):
            context, step = contestants(row)[place]
            with context():
                calls = max(1, round(SECONDS_IN_A_TURN * 1e6 / times[place][-1])) if number else 1
                times[place].append(microseconds(step, calls))
    original, patched, by_hand = (statistics.median(each[1:]) for each in times)
    figures = f"{original:9.0f} {patched:9.0f} {by_hand:9.0f} {original / patched:8.2f}x {patched / by_hand - 1:+10.1%}"
    print(f"{row.name:42} {figures} {tunekit.stats()['fallbacks'] or ''}", flush=True)


def main() -> None:
    if DEVICE != "cuda":
        sys.exit("this benchmark needs an NVIDIA GPU")
    print(f"{'us':42} {'original':>9} {'patched':>9} {'by hand':>9} {'speed-up':>9} {'over hand':>10}")
    for row in rows():
        if any(word in row.name for word in sys.argv[1:] or [""]):
            warm_up(row)
            race(row)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
