"""Writing down the problems that a model poses."""

import contextlib
import math
import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.patch import Patch
from tunekit.problem import Problem
from tunekit.runtime import policy, routes
from tunekit.runtime.eligibility import may_read_on_host, needs_gradients, why_no_gradients, why_only_pytorch_can
from tunekit.runtime.flex.block_mask import hidden_share
from tunekit.runtime.flex.kept import keep_those_of_call
from tunekit.runtime.inputs.layout import without_expansion
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Operands, backward_of, describe, is_latent, learns_mask, out_dtype
from tunekit.runtime.inputs.settings import HALF, Settings, accepted
from tunekit.runtime.torch_private.sdpa_operator import UNPATCHED
from tunekit.select.forms import padded, simplified
from tunekit.select.workload import check_writable, grouped
from tunekit.shapes import write_shapes

MASKS_READ = 4  # of each problem, to learn how much they hide. Each read waits for the GPU


@contextlib.contextmanager
def record(shapes_file: str | os.PathLike[str]) -> Iterator[None]:
    """Write the distinct problems of the block's SDPA and tunekit calls, with their counts, for `search --shapes`.

    The calls run as they otherwise would. Those inside torch.compile'd code or replayed graphs may be missed.
    """
    path = Path(shapes_file)
    check_writable(path)
    recorder = Recorder()
    try:
        with recorder.listening():
            yield
    finally:
        if recorder.calls:  # an error before the first call leaves an earlier file alone
            write_shapes(path, grouped(recorder.problems()))
    if not recorder.calls:
        warnings.warn(f"no attention call was seen, so {path} was not written", stacklevel=3)
    if recorder.too_wide:
        advice = "kernels serve 16-bit tensors only, so run the model in half precision or under autocast"
        warnings.warn(f"{recorder.too_wide} calls in fp32 or fp64 were recorded as fp16: {advice}", stacklevel=3)


class Recorder:
    def __init__(self) -> None:
        self.calls: Counter[Problem] = Counter()
        self.too_wide = 0
        self._hidden_shares: dict[Problem, list[float]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with routes.LOCK:
            policy.OBSERVERS.append(self._note)
            routes.ROUTES.clear()
        try:
            with Patch(self._note_sdpa):
                yield
        finally:
            with routes.LOCK:
                policy.OBSERVERS.remove(self._note)

    def problems(self) -> Mapping[Problem, int]:
        """With their numbers of calls, and the share that their masks hide, to the nearest hundredth."""
        found: Counter[Problem] = Counter()
        for problem, calls in list(self.calls.items()):  # other threads may go on calling
            shares = self._hidden_shares.get(problem)
            hidden = min(round(sum(shares) / len(shares), 2), 0.99) if shares else None
            found[replace(problem, mask_hidden=hidden or None)] += calls
        return found

    def _note_sdpa(self, given: Operands, settings: Settings) -> None:
        if not why_only_pytorch_can(given):
            with contextlib.suppress(TunekitError):  # the call itself has succeeded, and must not fail for our sake
                self._note(*normalised(*accepted(given, settings))[:2])

    def _note(self, operands: Operands, settings: Settings) -> None:
        if UNPATCHED.get():  # a leaf of the patch asks again about a call
            return
        trains = needs_gradients(operands) and not why_no_gradients(operands)
        too_wide = out_dtype(operands) not in HALF
        p = describe(_as_fp16(operands) if too_wide else operands, settings).problem
        p = replace(p, latent=is_latent(operands))  # the stand-ins in fp16 have no addresses
        if min(p.batch, p.heads, p.seq, p.kv_seq, p.dim, p.v_dim) == 0 or settings.dropout_p == 1:
            return
        mask = operands.mask
        problems = [simplified(padded(p))]
        if trains:
            mask_shape = None if mask is None else mask.shape
            problems.append(backward_of(problems[0], bool(settings.deterministic), learns_mask(operands), mask_shape))
        with self._lock:
            self.too_wide += too_wide
            for problem in problems:
                self.calls[problem] += 1
                if self.calls[problem] <= MASKS_READ and may_read_on_host(operands.q.device):
                    self._read(problem, operands, settings)

    def _read(self, problem: Problem, operands: Operands, settings: Settings) -> None:
        """What a search needs of the tensors' values."""
        if operands.mask is not None:
            self._hidden_shares[problem].append(_hidden_share(operands.mask))
        if problem.block_mask:
            self._hidden_shares[problem].append(hidden_share(operands, problem))
        if self.calls[problem] == 1:
            with contextlib.suppress(OSError):  # the search will then say what it lacks
                keep_those_of_call(operands, settings)


def _as_fp16(operands: Operands) -> Operands:
    def narrowed(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=torch.float16, device="meta")

    if operands.mask is not None and operands.mask.is_floating_point():
        operands = operands._replace(mask=narrowed(operands.mask))
    return operands._replace(q=narrowed(operands.q), k=narrowed(operands.k), v=narrowed(operands.v))


def _hidden_share(mask: Tensor) -> float:
    """Only False and -inf hide a score. The dtype's lowest number is a bias, which kernels have to add."""
    stored = without_expansion(mask.detach())
    visible = stored if stored.dtype == torch.bool else stored != -math.inf
    return 1 - int(visible.count_nonzero()) / visible.numel()
