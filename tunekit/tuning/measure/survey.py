"""Races many calls briefly. They run in a worker process, so one that crashes or hangs costs only itself."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.family import Variant
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.select.choice import Chooser
from tunekit.select.forms import padded, passes
from tunekit.table import serving_table
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.process import ChildError, first_line
from tunekit.tuning.workers.remote import Remote

_IN_THE_WORKER = "tunekit.tuning.measure.survey_worker"
_CALL_TIMEOUT_S, _COMPILE_TIMEOUT_S = 60, 120
_LEAST_RATIO, _NEGLIGIBLE_US = 0.97, 1.0


class Serving(NamedTuple):
    """What serves the calls, as `use_table` takes it."""

    table: str | None
    families: tuple[str, ...]
    shipped: bool


class Result(NamedTuple):
    """It has no times if the call failed, and no peer's if that cannot run. `reason` then says why."""

    time_us: float | None = None
    peer: str | None = None
    peer_us: float | None = None
    on_kernels: bool = False
    served_by: str = ""  # each pass's variant, or why PyTorch served
    reason: str | None = None

    @property
    def ratio(self) -> float | None:
        return self.peer_us / self.time_us if self.peer_us and self.time_us else None

    @property
    def is_slow(self) -> bool:
        if not (self.peer_us and self.time_us):
            return False
        return self.peer_us < _LEAST_RATIO * self.time_us and self.time_us - self.peer_us >= _NEGLIGIBLE_US


class Survey:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        table = serving_table(serving.table, shipped=serving.shipped)
        self._chooser = Chooser(table, families=map(resolve_family, serving.families))
        self._remote = Remote(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._remote.close()

    @property
    def target(self) -> Target:
        return self._remote.target

    def compile(self, problems: Sequence[Problem]) -> int:
        """Build what will serve the problems on all cores, while the peers plan for them. Returns how many binaries."""
        variants = [variant for problem in problems for variant in self._variants(problem)]
        variants.sort(key=lambda variant: variant.family.language != "triton")  # the slowest to compile go first
        sources = {resolve_family(path).name: path for path in self._serving.families}
        builds: set[Future[Binary]] = set()
        with contextlib.closing(Compilers(len(os.sched_getaffinity(0)), _COMPILE_TIMEOUT_S)) as compilers:
            for variant in variants:
                builds.add(compilers.submit(sources.get(variant.family.name, variant.family.name), variant))
            for problem in problems:
                if all(build.done() for build in builds):
                    break
                with contextlib.suppress(ChildError, TunekitError):  # its race will meet the error again
                    self._call("warm_peer", problem)
            wait(builds)
        return len(builds)

    def race(self, problem: Problem) -> Result:
        try:
            result: Result = self._call("race_briefly", problem, self._serving)
        except (BuildError, TunekitError) as error:
            return Result(reason=first_line(error))
        except ChildError as error:
            self._remote.close()  # a capture that failed half way leaves PyTorch's allocator in doubt
            return Result(reason=first_line(error))
        return result

    def _call(self, function: str, *arguments: object) -> Any:
        return self._remote.call(function, *arguments, timeout_s=_CALL_TIMEOUT_S, module=_IN_THE_WORKER)

    def _variants(self, problem: Problem) -> Iterator[Variant]:
        for each in passes(padded(problem)) if self.target != INTERPRETER else ():
            pick = next(self._chooser.picks(each, problem.backward, self.target), None)
            if pick and pick.variant:
                yield pick.variant
