"""The calls that are likely to follow a model's first one, so that their binaries can be built ahead."""

from collections.abc import Iterator
from dataclasses import replace

from tunekit.problem import Problem

_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Four steps to each doubling from 16 to 16,384, off the tile sizes as real lengths are.
_LENGTHS = tuple(round(17 * 2 ** (step / 4)) for step in range(41))
_DECODE_ROWS = 8
_MOST_TOKENS = 2**16  # of a batch's queries


def kind_of(problem: Problem) -> tuple[object, ...]:
    """What a model's calls share, whatever their batch sizes and lengths."""
    return problem.spec, problem.heads, problem.kv_heads, problem.seq <= _DECODE_ROWS


def likely_problems(problem: Problem) -> Iterator[Problem]:
    """The same call at other batch sizes and lengths, and after a causal prefill its decode steps."""
    p = problem
    batches = sorted({*_BATCHES, p.batch})
    for batch in batches:
        for length in _LENGTHS:
            if p.seq <= _DECODE_ROWS:
                yield replace(p, batch=batch, kv_seq=max(length, p.seq))
                continue
            if batch * length <= _MOST_TOKENS:
                yield replace(p, batch=batch, seq=length, kv_seq=length if p.seq == p.kv_seq else p.kv_seq)
            if p.causal and not p.backward:
                yield replace(p, batch=batch, seq=1, kv_seq=length, align="bottom_right")
