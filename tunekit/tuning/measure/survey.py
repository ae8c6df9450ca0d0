"""Races many calls briefly. They run in worker processes, so one that crashes or hangs costs only itself."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.process import ChildError, first_line
from tunekit.kernels.family import Variant
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem, Spec
from tunekit.select.choice import Chooser
from tunekit.select.forms import padded, passes
from tunekit.table import serving_table
from tunekit.table.gpus import device_count
from tunekit.tuning.workers.card import workers_for
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.outcomes import Row, Score
from tunekit.tuning.workers.pool import in_thread
from tunekit.tuning.workers.remote import Remote

_IN_THE_WORKER = "tunekit.tuning.measure.survey_worker"
_CALL_TIMEOUT_S, _COMPILE_TIMEOUT_S = 60, 120


class Serving(NamedTuple):
    """What serves the calls, as `use_table` takes it."""

    table: str | None
    families: tuple[str, ...]
    shipped: bool


class Survey:
    """Several workers plan for their share of the calls side by side. They then race in turn, on a quiet card."""

    def __init__(self, serving: Serving, calls: int) -> None:
        self._serving, self._cores = serving, len(os.sched_getaffinity(0))
        table = serving_table(serving.table, shipped=serving.shipped)
        self._chooser = Chooser(table, families=map(resolve_family, serving.families))
        workers = min(workers_for(0, self._cores), calls) if device_count() else 1
        self._remotes = [Remote(None) for _ in range(workers)]
        self._owners: dict[Spec, Remote] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for remote in self._remotes:
            remote.close()

    @property
    def target(self) -> Target:
        return self._remotes[0].target

    def compile(self, problems: Sequence[Problem]) -> int:
        """Build what will serve the problems on all cores, while the peers plan for them. Returns how many binaries."""
        variants = [variant for problem in problems for variant in self._variants(problem)]
        variants.sort(key=lambda variant: variant.family.language != "triton")  # the slowest to compile go first
        sources = {resolve_family(path).name: path for path in self._serving.families}
        shares = [[problem for problem in problems if self._owner(problem) is remote] for remote in self._remotes]
        plans = [in_thread(partial(self._warm_peers, share)) for share in shares]
        with contextlib.closing(Compilers(self._cores, _COMPILE_TIMEOUT_S)) as compilers:
            builds = {compilers.submit(sources.get(each.family.name, each.family.name), each) for each in variants}
            wait(builds)
        wait(plans)
        return len(builds)

    def race(self, problem: Problem) -> Row:
        try:
            row: Row = self._call("race_briefly", problem, self._serving)
        except (BuildError, ChildError, TunekitError) as error:
            if isinstance(error, ChildError):  # a capture that failed half way leaves PyTorch's allocator in doubt
                self._owner(problem).close()
            return Row("", Score(reason=first_line(error)), {})
        return row

    def _warm_peers(self, problems: Sequence[Problem]) -> None:
        for problem in itertools.takewhile(lambda _: not self._closed, problems):
            with contextlib.suppress(ChildError, TunekitError):  # its race will meet the error again
                self._call("warm_peer", problem)

    def _call(self, function: str, problem: Problem, *arguments: object) -> Any:
        remote = self._owner(problem)
        return remote.call(function, problem, *arguments, timeout_s=_CALL_TIMEOUT_S, module=_IN_THE_WORKER)

    def _owner(self, problem: Problem) -> Remote:
        """The calls of a spec share a worker, since cuDNN compiles for them once in each process."""
        return self._owners.setdefault(problem.spec, self._remotes[len(self._owners) % len(self._remotes)])

    def _variants(self, problem: Problem) -> Iterator[Variant]:
        for each in passes(padded(problem)) if self.target != INTERPRETER else ():
            pick = next(self._chooser.picks(each, problem.backward, self.target), None)
            if pick and pick.variant:
                yield pick.variant
