"""Internal: races the public `attention` against its peers, in this process, as a user's code would call it."""

import dataclasses
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.problem import Problem
from tunekit.runtime.attention import attention, attention_varlen, explain
from tunekit.runtime.inputs.operands import Operands, Options
from tunekit.table import Table
from tunekit.tuning.check.check import expect
from tunekit.tuning.check.inputs import make_inputs, require_room, too_large
from tunekit.tuning.measure.effort import BENCH, estimate_us
from tunekit.tuning.measure.peers import PEERS, SDPA, sdpa_flags
from tunekit.tuning.measure.timing import Contestant, Run, rotation, timer_on
from tunekit.tuning.workers.outcomes import Conditions, Timing
from tunekit.tuning.workers.process import first_line

_HOST_ROUNDS, _NEW_LENGTHS = 15, 15


class Score(NamedTuple):
    """One contestant's result, or why it has none."""

    timing: Timing | None = None
    peak_bytes: int | None = None  # allocated during one call, with its output
    reason: str | None = None


class Row(NamedTuple):
    served_by: str
    ours: Score  # with no timing if the output was wrong
    peers: dict[str, Score]
    conditions: Conditions = Conditions()


class HostTimes(NamedTuple):
    """Microseconds until a call returns. SDPA's are None where it cannot express the problem."""

    repeated_us: float
    new_length_us: float
    sdpa_repeated_us: float | None = None
    sdpa_new_length_us: float | None = None


@torch.no_grad()
def race(problem: Problem, peers: Sequence[str], table: Table, device: torch.device) -> Row:
    """Check our output, then time it and the peers that can run in the same rounds."""
    require_room(problem, device)
    torch.cuda.empty_cache()
    try:
        operands, options = make_inputs(problem, device, padding=0)  # a peer multiplies padding by 0, and NaN stays
        call = _public_call(problem, table, operands)
        explanation = explain(*call.args, **call.keywords)
        served_by = f"{explanation.family} ({explanation.match or 'default'})" if explanation.family else "torch"
        if fault := _fault(call(), operands, options):
            return Row(served_by, Score(reason=fault), {})
        inputs = rotation(problem, operands)
        ours = _enter(lambda *tensors: _public_call(problem, table, Operands(*tensors))(), inputs)
    except torch.OutOfMemoryError:
        raise too_large(problem) from None

    entered, refused = {}, {}
    for name in peers:
        with warnings.catch_warnings(record=True) as hints:
            warnings.simplefilter("always")
            try:
                entered[name] = _enter(PEERS[name](problem, operands), inputs)
            except Exception as error:
                refused[name] = Score(reason=_why(error, [str(hint.message) for hint in hints]))
    runs, peaks = zip(ours, *entered.values(), strict=True)
    timings, conditions = timer_on(device).race(runs, len(inputs), BENCH)
    our_score, *scores = map(Score, timings, peaks)
    results = refused | dict(zip(entered, scores, strict=True))
    return Row(served_by, our_score, {name: results[name] for name in peers}, conditions)


@torch.no_grad()
def host_times(problem: Problem, table: Table, device: torch.device) -> HostTimes:
    """Calls are not waited for, and a round has too few to fill the launch queue."""

    def calls(problem: Problem) -> list[Callable[[], object]]:
        operands, flags = make_inputs(problem, device, padding=0)[0], sdpa_flags(problem)
        tensors = [tensor for tensor in operands[:4] if tensor is not None]
        return [_public_call(problem, table, operands), *([] if flags is None else [partial(SDPA, *tensors, **flags)])]

    def clock(call: Callable[[], object], repeats: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) * 1e6 / repeats

    def resized(step: int) -> Problem:
        seq, kv_seq = (n - step if n > _NEW_LENGTHS else n + step for n in (problem.seq, problem.kv_seq))
        return dataclasses.replace(problem, seq=1 if problem.seq == 1 else seq, kv_seq=kv_seq)  # decode: keys alone

    repeats = min(max(int(10_000 / estimate_us(problem)), 10), 100) if device.type == "cuda" else 1
    same = calls(problem)
    repeated = [[clock(call, repeats) for call in same] for _ in range(_HOST_ROUNDS)]
    figures = []
    for contestant, times in enumerate(zip(*repeated, strict=True)):
        # Each has its own loop: SDPA's stalls would otherwise empty the CPU's caches before each call of ours.
        fresh = [clock(calls(resized(step))[contestant], 1) for step in range(1, _NEW_LENGTHS + 1)]
        figures += [statistics.median(times), statistics.median(fresh)]
    return HostTimes(*figures)


def _public_call(problem: Problem, table: Table, operands: Operands) -> partial[Tensor]:
    """With only the arguments that a user would spell out."""
    p, named = problem, {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
    function: Callable[..., Tensor] = attention_varlen if p.ragged == "packed" else attention
    arguments: list[Any] = [named.pop(name) for name in ("q", "k", "v", "mask") if name in named]
    window = tuple(-1 if side is None else side for side in (p.window_left, p.window_right))
    flags = {"is_causal": p.causal, "enable_gqa": p.heads != p.kv_heads, "softcap": p.softcap}
    keywords: dict[str, Any] = {name: value for name, value in flags.items() if value} | {"table": table}
    keywords |= {"window_size": window} if p.spec.window else {}
    if p.ragged == "packed":
        arguments += [named.pop("q_lengths"), named.pop("kv_lengths"), p.seq, p.kv_seq]
    if p.ragged == "packed" or p.align != "top_left":
        keywords["align"] = p.align
    return partial(function, *arguments, **keywords, **named)


def _fault(out: Tensor, operands: Operands, options: Options) -> str | None:
    fault = expect(operands, options, sample_seed=0).judge(out).fault
    return fault or (None if out.isfinite().all() else "the output is not finite")


def _enter(contestant: Contestant, inputs: Sequence[Operands]) -> tuple[Run, int | None]:
    """Its run and its peak memory. Each gets a timer of its own, so that a failed capture spoils no other."""
    device, peak = inputs[0].q.device, None
    contestant(*inputs[0])  # compiles and plans, which may allocate for good
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        contestant(*inputs[0])
        peak = torch.cuda.max_memory_allocated(device) - before
    return timer_on(device).prepare(contestant, inputs), peak


def _why(error: Exception, hints: Sequence[str]) -> str:
    """SDPA's error says only that no kernel is available. The cause is among its warnings."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    causes = [hint for hint in hints if "not used because" not in hint and "runtime disabled" not in hint]
    if causes and "No available kernel" in str(error):
        return causes[0].partition(" (Triggered internally")[0].strip()
    return first_line(error)
