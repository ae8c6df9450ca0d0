"""Internal: writing down the problems that a model poses."""

import contextlib
import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.runtime import dispatch, routes
from tunekit.runtime.attention import attention, split_arguments
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Operands, Options, describe
from tunekit.runtime.inputs.settings import HALF, Settings, accepted, is_causal_bias
from tunekit.runtime.integrations.patch import Patch
from tunekit.select.choice import padded, simplified
from tunekit.shapes import Shape, write_shapes

FEW_LENGTHS = 4  # problems that differ only in their lengths keep a row each while they are no more than this
GROUP_RATIO = 4  # beyond that, one row stands for lengths within this factor of each other
SHORT = 16  # lengths up to this are all one to a kernel


@contextlib.contextmanager
def record(shapes_file: str | os.PathLike[str]) -> Iterator[None]:
    """Write the distinct problems of the block's SDPA and tunekit calls, with their counts, for `search --shapes`.

    The calls run as they otherwise would. Those inside torch.compile'd code or replayed graphs may be missed.
    """
    path = Path(shapes_file)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise TunekitError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    recorder, previous = _Recorder(), functional.scaled_dot_product_attention

    def noting(*args: Any, **kwargs: Any) -> Any:
        # SDPA takes a causal bias only while it holds its own name. `attention` tells its observers itself.
        if previous is attention or any(is_causal_bias(argument) for argument in (*args, *kwargs.values())):
            return attention(*args, **kwargs)
        result = previous(*args, **kwargs)
        if not (torch.compiler.is_compiling() or torch._C._is_tracing()):  # there, sizes are not plain numbers
            recorder.note_sdpa(*split_arguments(args, kwargs))
        return result

    with routes.LOCK:
        dispatch.OBSERVERS.append(recorder.note)
        routes.ROUTES.clear()
    try:
        with Patch(noting):
            yield
    finally:
        with routes.LOCK:
            dispatch.OBSERVERS.remove(recorder.note)
        if recorder.calls:  # an error before the first call leaves an earlier file alone
            write_shapes(path, grouped(recorder.calls))
    if not recorder.calls:
        warnings.warn(f"no attention call was seen, so {path} was not written", stacklevel=3)
    if recorder.too_wide:
        advice = "kernels serve 16-bit tensors only, so run the model in half precision or under autocast"
        warnings.warn(f"{recorder.too_wide} calls in fp32 or fp64 were recorded as fp16: {advice}", stacklevel=3)


class _Recorder:
    def __init__(self) -> None:
        self.calls: Counter[Problem] = Counter()
        self.too_wide = 0
        self._lock = threading.Lock()

    def note_sdpa(self, given: Operands, settings: Settings) -> None:
        if all(isinstance(tensor, torch.Tensor) and not tensor.is_nested for tensor in given[:3]):
            with contextlib.suppress(TunekitError):  # the call itself has succeeded, and must not fail for our sake
                self.note(*normalised(*accepted(given, settings))[:2])

    def note(self, operands: Operands, options: Options) -> None:
        too_wide = operands.v.dtype not in HALF
        if too_wide:
            halves = (
                torch.empty_strided(x.shape, x.stride(), dtype=torch.float16, device="meta") for x in operands[:3]
            )
            operands = Operands(*halves, *operands[3:])  # type: ignore[call-arg]
        p = describe(operands, options).problem
        if min(p.batch, p.heads, p.seq, p.kv_seq, p.dim, p.v_dim) > 0:
            with self._lock:
                self.calls[simplified(padded(p))] += 1
                self.too_wide += too_wide


def grouped(calls: Counter[Problem]) -> list[Shape]:
    """Costliest first. A group's row is the real problem in its middle, with the calls of all."""
    kinds = defaultdict(list)
    for problem in calls:
        kinds[replace(problem, seq=1, kv_seq=1, layout="bhld")].append(problem)
    shapes = []
    for problems in kinds.values():
        for group in [[problem] for problem in problems] if len(problems) <= FEW_LENGTHS else _by_length(problems):
            middle = [problem for problem in group for _ in range(min(calls[problem], 1000))]
            shapes.append(Shape(middle[len(middle) // 2], calls=sum(calls[problem] for problem in group)))
    return sorted(shapes, key=lambda shape: -shape.problem.flops * (shape.calls or 1))


def _by_length(problems: list[Problem]) -> list[list[Problem]]:
    def alike(a: int, b: int) -> bool:
        return max(a, b) <= GROUP_RATIO * max(min(a, b), SHORT)

    groups: list[list[Problem]] = []
    for p in sorted(problems, key=lambda p: (p.kv_seq, p.seq), reverse=True):
        for group in groups:
            first = group[0]
            if (p.seq == 1) == (first.seq == 1) and alike(p.seq, first.seq) and alike(p.kv_seq, first.kv_seq):
                group.append(p)
                break
        else:
            groups.append([p])
    return groups
