"""What the worker process does. It keeps a problem's inputs and references from one request to the next."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import RejectedError
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.runtime.flash_chunk import flash_chunk
from tunekit.runtime.inputs.operands import Operands, describe
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.launch.launcher import make_plan
from tunekit.runtime.launch.plan import Plan
from tunekit.select.forms import simplified
from tunekit.select.untuned import flash_takes_backward, flash_takes_chunk
from tunekit.table.gpus import driver_version
from tunekit.tuning.check.cases import Case
from tunekit.tuning.check.harness import Harness
from tunekit.tuning.check.inputs import make_inputs, require_room, too_large
from tunekit.tuning.check.invariance import find_variance
from tunekit.tuning.measure.effort import Effort
from tunekit.tuning.measure.implementation import Implementation
from tunekit.tuning.measure.peers import PEERS, baseline, hold_sdpa_to_the_pose
from tunekit.tuning.measure.timing import Run, Timer, rotation, timer_on
from tunekit.tuning.workers.outcomes import NO_ROOM, Built, Candidate, Conditions, Finding, Timing

P = ParamSpec("P")
T = TypeVar("T")

_CACHED_BYTES = 6 * 2**30

_device = torch.device("cpu")
_captured: dict[tuple[object, ...], list[Run]] = {}  # the next race, if it has been set up


def start(ordinal: int | None) -> dict[str, str | None]:
    """Open a GPU, or the interpreter, and return the versions that times depend on."""
    global _device
    torch.set_grad_enabled(False)
    if ordinal is None:
        import tunekit.runtime.launch.interpreter  # noqa: F401  (slow, and no variant's fault)

        return {"torch": str(torch.__version__), "cudnn": None, "driver": None}
    if not torch.cuda.is_available():
        raise TunekitError(f"there is a GPU, but torch {torch.__version__} cannot use it: see `tunekit doctor`")
    _device = torch.device("cuda", ordinal)
    torch.cuda.set_device(_device)
    hold_sdpa_to_the_pose()
    _timer()
    cudnn = torch.backends.cudnn.version()
    gc.freeze()  # a full collection would walk all of torch, in the middle of a race
    return {"torch": str(torch.__version__), "cudnn": str(cudnn) if cudnn else None, "driver": driver_version()}


def prepare(case: Case) -> None:
    """Set a case up, so that no variant is blamed for the time or the memory that this takes."""
    require_room(case.problem, _device)
    _with_room(too_large(case.problem), _harness, case)


def examine(case: Case, built: Built, thorough: bool, default: Built | None = None) -> dict[Candidate, Finding]:
    """With its family's `default`, the variant must be batch-invariant too."""

    def run() -> dict[Candidate, Finding]:
        harness = _harness(case)
        findings = harness.examine(built.candidate, _plan(built, harness.call), thorough)
        if default and not (finding := findings[built.candidate]).fault:
            planners = functools.partial(_plan, built), functools.partial(_plan, default)
            fault = find_variance(case.problem, harness.operands, harness.settings, *planners)
            findings[built.candidate] = finding._replace(fault=fault)
        if harness.spoiled:
            _forget()
        return findings

    return _with_room(RejectedError(NO_ROOM), run)


def warm_baseline(problem: Problem) -> None:
    """SDPA takes a second to load and some more to plan each shape."""
    if (sdpa := _baseline(problem)) is not None:
        with contextlib.suppress(torch.OutOfMemoryError), _as_asked(problem):
            (sdpa.backward if problem.backward else sdpa.forward)(_timed_inputs(problem)[1][0])()
    _wait_for_the_card()


def draw_timed_inputs(problem: Problem) -> None:
    _with_room(too_large(problem), _timed_inputs, problem)
    _wait_for_the_card()


def capture(problem: Problem, variants: Sequence[Built]) -> None:
    """Set up their next race against SDPA, so that it has the card to itself for less time."""
    _captured.clear()
    _captured[_race_key(problem, variants)] = _with_room(too_large(problem), _runs, problem, variants, True)
    _wait_for_the_card()


def race(
    problem: Problem, variants: Sequence[Built], effort: Effort, with_baseline: bool
) -> tuple[list[Timing], Timing | None, Conditions]:
    def run() -> tuple[list[Timing], Timing | None, Conditions]:
        captured = _captured.pop(_race_key(problem, variants), None) if with_baseline else None
        runs, calls = captured or _runs(problem, variants, with_baseline), len(_timed_inputs(problem)[1])
        timings, conditions = _timer().race(runs, calls, effort) if runs else ([], Conditions())
        return timings[: len(variants)], next(iter(timings[len(variants) :]), None), conditions

    return _with_room(too_large(problem), run)


def _race_key(problem: Problem, variants: Sequence[Built]) -> tuple[object, ...]:
    return problem, *(built.candidate for built in variants)


def _runs(problem: Problem, variants: Sequence[Built], with_baseline: bool) -> list[Run]:
    call, inputs = _timed_inputs(problem)
    runs = [_timer().prepare(_plan(built, call), inputs) for built in variants]
    if with_baseline and (sdpa := _baseline(problem)) is not None:
        # Where no fused kernel serves it, SDPA keeps all scores in memory. It may also refuse a size.
        with contextlib.suppress(RuntimeError), _as_asked(problem):
            runs.append(_timer().prepare_bound(sdpa.backward if problem.backward else sdpa.forward, inputs))
    return runs


def _baseline(problem: Problem) -> Implementation | None:
    """What PyTorch does in a kernel's place."""
    if flash_takes_backward(plain := simplified(problem), target_of(_device)):
        return PEERS["varlen"](plain, _timed_inputs(problem)[1][0])
    if flash_takes_chunk(plain, target_of(_device)):
        return Implementation(lambda *tensors: flash_chunk(Operands(*tensors), None))
    return baseline(problem)


@contextlib.contextmanager
def _as_asked(problem: Problem) -> Iterator[None]:
    """PyTorch can take the place of a deterministic kernel only in its own deterministic mode."""
    if problem.deterministic:  # the first use of this function takes a second
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if problem.deterministic:
            torch.use_deterministic_algorithms(False)


def recover() -> None:
    """Raises if the CUDA context is beyond use, as it is after an illegal access."""
    _wait_for_the_card()
    _forget()


def make_room() -> None:
    """For the card's other workers. SDPA's slowest back end leaves gigabytes in the allocator's cache."""
    if _device.type == "cuda" and torch.cuda.memory_reserved(_device) > _CACHED_BYTES:
        _release_memory()


def _wait_for_the_card() -> None:
    if _device.type == "cuda":
        torch.cuda.synchronize()


@functools.cache
def _timer() -> Timer:
    return timer_on(_device)


def _harness(case: Case) -> Harness:
    return (_binary_harness if case.of_binary else _problem_harness)(case)


def _new_harness(case: Case) -> Harness:
    if case.file:
        from tunekit.tuning.check.tensor_file import read_inputs

        return Harness(case, *read_inputs(case.file, case.problem, _device))
    return Harness(case, *make_inputs(case.problem, _device, case.kind, case.seed, variations=case.variations))


_problem_harness = functools.lru_cache(maxsize=2)(_new_harness)  # the gate's cases
_binary_harness = functools.lru_cache(maxsize=32)(_new_harness)  # they are small, and those of one spec are kept


@functools.lru_cache(maxsize=1)
def _timed_inputs(problem: Problem) -> tuple[Call, list[Operands]]:
    operands, settings = make_inputs(problem, _device)
    return describe(operands, settings).call, rotation(problem, operands)


def _plan(built: Built, call: Call) -> Plan:
    variant = Variant(resolve_family(built.candidate.family), built.spec, built.candidate.config, target_of(_device))
    return make_plan(variant, call, _device, built.binary)


def _forget() -> None:
    _problem_harness.cache_clear()
    _binary_harness.cache_clear()
    _timed_inputs.cache_clear()
    _captured.clear()


def _release_memory() -> None:
    _forget()
    _timer.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def _with_room(error: Exception, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """If memory runs out, try once more with all else dropped, and then raise `error`."""
    for _ in range(2):
        with contextlib.suppress(torch.OutOfMemoryError):
            return function(*args, **kwargs)
        _release_memory()
    raise error
