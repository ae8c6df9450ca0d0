"""Races between callables. On a GPU they are replayed as CUDA graphs, so the host's speed does not count."""

import contextlib
import gc
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands, is_latent, with_latent_v
from tunekit.runtime.launch.driver import target_of
from tunekit.tuning.measure.effort import Effort, estimate_us
from tunekit.tuning.measure.telemetry import read_conditions
from tunekit.tuning.workers.outcomes import Conditions, Timing

Run = Callable[[], object]  # calls one contestant on each set of inputs of a rotation
Bind = Callable[[Operands], Callable[[], object]]  # does what is not timed, and returns the call that is

_L2_MULTIPLE = 3
_MOST_COPIES = 128
_RUN_US = 400  # long enough to hide the few microseconds between two graphs


def rotation(problem: Problem, operands: Operands) -> list[Operands]:
    """The inputs of each call of a run: copies taken in turn, so that each has left the L2 before it is read again."""
    if not operands.q.is_cuda:
        return [operands]
    size = sum(tensor.nbytes for tensor in operands if tensor is not None)
    if is_latent(operands):
        size -= operands.v.nbytes
    count = min(math.ceil(_L2_MULTIPLE * target_of(operands.q.device).l2_bytes / size), _MOST_COPIES)
    copies = [_copy_of(operands) for _ in range(count - 1)]
    return [operands, *copies] * math.ceil(_RUN_US / (count * estimate_us(problem)))


def _copy_of(operands: Operands) -> Operands:
    copy = Operands._make(None if tensor is None else tensor.clone() for tensor in operands)
    return with_latent_v(copy) if is_latent(operands) else copy


def _bound(bind: Bind, inputs: Sequence[Operands]) -> list[Callable[[], object]]:
    """A rotation may hold a set of inputs several times, and each is bound once."""
    distinct = {id(operands): operands for operands in inputs}
    calls = {key: bind(operands) for key, operands in distinct.items()}
    return [calls[id(operands)] for operands in inputs]


def _call_each(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


class Timer:
    """Where races on the CPU are run, by the wall clock."""

    def prepare(self, function: Callable[..., object], inputs: Sequence[Operands]) -> Run:
        """Of a function that takes the fields of `Operands`."""
        return self.prepare_bound(lambda operands: partial(function, *operands), inputs)

    def prepare_bound(self, bind: Bind, inputs: Sequence[Operands]) -> Run:
        return partial(_call_each, _bound(bind, inputs))

    def race(self, runs: Sequence[Run], calls: int, effort: Effort) -> tuple[list[Timing], Conditions]:
        """Microseconds for each of a run's `calls`. Every round has each contestant once, in an order of its own."""
        rounds = range(self._rounds(runs, effort))
        order = [index for _ in rounds for index in random.sample(range(len(runs)), len(runs))]
        times_us, conditions = self._time([runs[index] for index in order], effort.telemetry)
        samples: list[list[float]] = [[] for _ in runs]
        for index, time_us in zip(order, times_us, strict=True):
            samples[index].append(time_us / calls)
        return [Timing.of(sample) for sample in samples], conditions

    def _rounds(self, runs: Sequence[Run], effort: Effort) -> int:
        return effort.interpreted_rounds

    def _time(self, runs: Sequence[Run], telemetry: bool) -> tuple[list[float], Conditions]:
        times_us = []
        for run in runs:
            start = time.perf_counter()
            run()
            times_us.append((time.perf_counter() - start) * 1e6)
        return times_us, Conditions()


@dataclass
class _Replay:
    """A graph holds only addresses, so this holds the calls, and with them their tensors."""

    graph: torch.cuda.CUDAGraph
    calls: Sequence[Callable[[], object]]
    timer: Timer  # when its own graph goes, PyTorch frees the stream's cuBLAS workspace, which this one may use

    def __call__(self) -> None:
        self.graph.replay()


class GpuTimer(Timer):
    """All graphs share one memory pool, which is safe as they are replayed one at a time and their outputs unread."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch refuses a pool whose graphs are all gone, so one graph stays.
        self._keeper = self._capture(lambda: torch.zeros(1, device=device), lambda: torch.zeros(1, device=device))

    def prepare_bound(self, bind: Bind, inputs: Sequence[Operands]) -> Run:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):  # autograd runs a backward pass on the stream of its forward pass
            calls = _bound(bind, inputs)
        return _Replay(self._capture(calls[0], partial(_call_each, calls)), calls, self)

    def _capture(self, warm_up: Run, calls: Run) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would collect garbage and empty the allocator's cache, which takes longer than a race."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream), _no_collection():
            warm_up()
            graph.capture_begin(pool=self._pool)
            try:
                calls()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        current.wait_stream(self._stream)
        return graph

    def _rounds(self, runs: Sequence[Run], effort: Effort) -> int:
        """Judged by a round that does not count, since a graph's first replay uploads it."""
        marks = self._enqueue(runs)
        marks[-1].synchronize()
        run_us = marks[0].elapsed_time(marks[-1]) * 1e3 / len(runs)
        return min(max(int(effort.budget_us / run_us), effort.least_rounds), effort.most_rounds)

    def _time(self, runs: Sequence[Run], telemetry: bool) -> tuple[list[float], Conditions]:
        runs[-1]()  # untimed: with this the host gets ahead of the card, and the card never waits for it
        marks = self._enqueue(runs)
        marks[len(marks) // 2].synchronize()
        conditions = read_conditions(self._device) if telemetry else Conditions()
        marks[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)], conditions

    def _enqueue(self, runs: Sequence[Run]) -> list[torch.cuda.Event]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(runs) + 1)]
        marks[0].record()
        for run, mark in zip(runs, marks[1:], strict=True):
            run()
            mark.record()
        return marks


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector may come upon an old graph, and destroying one breaks a capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def timer_on(device: torch.device) -> Timer:
    """The device must be the current one."""
    return GpuTimer(device) if device.type == "cuda" else Timer()
