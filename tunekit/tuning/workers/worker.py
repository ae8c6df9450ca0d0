"""Compiles, checks and times candidates in other processes, where one that fails costs only itself."""

import contextlib
import os
import warnings
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import NamedTuple, Self

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError, RejectedError
from tunekit.kernels.build.cache import compiler_version
from tunekit.kernels.family import Variant
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem, Spec
from tunekit.runtime.launch.driver import device_count as gpu_count
from tunekit.tuning.check.cases import Case, binary_cases, gate_cases, problem_cases
from tunekit.tuning.measure.effort import FINAL, TRIAL, Effort, estimate_us
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.outcomes import Built, Candidate, Conditions, Finding, Outcome, Race
from tunekit.tuning.workers.process import ChildError, first_line
from tunekit.tuning.workers.remote import Remote

__all__ = ["Worker", "gpu_count"]

_TIMEOUT_S = 30
_MOST_IN_A_RACE = 16
_RACE_US = 100_000  # long kernels meet in smaller groups, so that their outcomes still come every second or so


class _Entrant(NamedTuple):
    """A candidate on its way through. It is `built` for as long as nothing has gone wrong."""

    outcome: Outcome
    built: Built | None

    def failed(self, status: str, reason: str) -> "_Entrant":
        return _Entrant(replace(self.outcome, status=status, reason=reason, timing=None), None)

    def found(self, case: Case, finding: Finding) -> "_Entrant":
        field = "binary_findings" if case.of_binary else "findings"
        earlier = [each for each in getattr(self.outcome, field) if each.case != case.name]
        entrant = self._replace(outcome=replace(self.outcome, **{field: (*earlier, finding)}))  # type: ignore[arg-type]
        return entrant.failed("wrong", f"{finding.fault} ({case.name} inputs)") if finding.fault else entrant

    def raised(self, error: BuildError | ChildError | TunekitError, case: Case | None = None) -> "_Entrant":
        status = "rejected" if isinstance(error, RejectedError) else getattr(error, "status", "compile_error")
        where = f" ({case.name} inputs)" if case and status in ("crashed", "timeout") else ""
        return self.failed(status, first_line(error) + where)


class _Order(NamedTuple):
    entrant: _Entrant
    build: Future[Binary] | None

    def collect(self, reject_flawed: bool) -> _Entrant:
        outcome, built = self.entrant
        if self.build is None or built is None:
            return self.entrant
        try:
            binary = self.build.result()
        except (BuildError, ChildError, TunekitError) as error:
            return self.entrant.raised(error)
        outcome = replace(outcome, registers=binary.registers, shared_bytes=binary.shared_bytes)
        entrant = _Entrant(outcome, built._replace(binary=binary))
        return entrant.failed("rejected", binary.flaw) if binary.flaw and reject_flawed else entrant


class Worker:
    """One device's worker process and its compilers. For one thread at a time; close it, or use it in a `with`.

    `device` is a GPU's ordinal, "cpu" for Triton's interpreter, or None for the first GPU if there is one.
    A kernel has `timeout_s` beyond a slow card's time for the problem, and a compile four times `timeout_s`.
    """

    def __init__(
        self, device: int | str | None = None, compilers: int | None = None, timeout_s: float | None = None
    ) -> None:
        self.compilers = compilers or len(os.sched_getaffinity(0))
        self._timeout_s = timeout_s or _TIMEOUT_S
        self._remote = Remote(device)
        self._compilers = Compilers(self.compilers, 4 * self._timeout_s)
        self._problem: Problem | None = None
        self._gated: dict[Candidate, Outcome] = {}  # those that have passed the gate on that problem
        self.sound: dict[tuple[Spec, Candidate], tuple[Finding, ...]] = {}  # those that passed their binary's cases
        self._baseline_is_warm = self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._compilers.close()
        self._remote.close()

    @property
    def target(self) -> Target:
        """Known well before the process has imported torch."""
        return self._remote.target

    @property
    def versions(self) -> dict[str, str | None]:
        return self._remote.versions

    def precompile(self, problem: Problem, candidates: Iterable[Candidate]) -> None:
        """Start compiling what will be asked for later."""
        for candidate in candidates:
            self._order(problem.spec, candidate)

    def measure(self, problem: Problem, candidates: Iterable[Candidate]) -> Generator[Outcome, None, None]:
        """Gate and time each candidate as soon as it is compiled. One outcome each, in the order of finishing."""
        orders = [self._order(problem.spec, candidate) for candidate in candidates]
        try:
            self._turn_to(problem)
            group = 1 if self.target == INTERPRETER else min(1 + int(_RACE_US / estimate_us(problem)), _MOST_IN_A_RACE)
            while orders:
                ready = [index for index, order in enumerate(orders) if not order.build or order.build.done()][:group]
                if ready:
                    entrants = [orders.pop(index).collect(reject_flawed=True) for index in reversed(ready)][::-1]
                    yield from self._race(problem, self._gate(problem, entrants), TRIAL, with_baseline=False).outcomes
                elif self._baseline_is_warm:
                    wait({order.build for order in orders if order.build}, return_when=FIRST_COMPLETED)
                else:
                    self._warm_baseline_once(problem)
        finally:
            for order in orders:
                if order.build:
                    order.build.cancel()

    def final(self, problem: Problem, candidates: Iterable[Candidate]) -> Race:
        """Race the candidates that pass the gate, and PyTorch, in the same rounds."""
        orders = [self._order(problem.spec, candidate) for candidate in candidates]
        self._turn_to(problem)
        self._warm_baseline_once(problem)
        entrants = self._gate(problem, [order.collect(reject_flawed=False) for order in orders])
        final = self._race(problem, entrants, FINAL, with_baseline=True)
        if final.conditions.warning and not self._has_warned:
            self._has_warned = True
            warnings.warn(final.conditions.warning, stacklevel=2)
        return final

    def race_checked(self, problem: Problem, checked: Sequence[Outcome], effort: Effort) -> Race:
        """As `final`, among the outcomes of `check`, which need no gate. Call `warm_baseline` first."""
        orders = [self._order(problem.spec, outcome.candidate) for outcome in checked]
        variants = [order.collect(reject_flawed=False).built for order in orders]
        entrants = [
            _Entrant(o, built if o.status == "ok" else None) for o, built in zip(checked, variants, strict=True)
        ]
        return self._race(problem, entrants, effort, with_baseline=True)

    def warm_baseline(self, problem: Problem) -> None:
        """Let SDPA plan for this problem, which takes longer than a race."""
        try:
            self._remote.call("warm_baseline", problem, timeout_s=self._allowance(problem, 2) + _TIMEOUT_S)
        except ChildError as error:
            warnings.warn(f"PyTorch's SDPA fails on {problem}: {error}", stacklevel=2)

    def check(self, problem: Problem, candidates: Iterable[Candidate], cases: Sequence[Case] = ()) -> list[Outcome]:
        """The full check, in which the candidates are also compared with each other.

        A lone candidate on a GPU is compared with another that has passed the gate, since the reference may skip rows.
        """
        asked = list(candidates)
        alone = len(asked) == 1 and problem == self._problem and self.target != INTERPRETER
        compared = [other for other in self._gated if other not in asked][:1] if alone else []
        spec, cases = problem.spec, cases or problem_cases(problem)
        orders = [self._order(spec, candidate) for candidate in asked + compared]
        self._remote.prepare(cases[0])
        entrants = [order.collect(reject_flawed=False) for order in orders]
        return self._check_binaries(spec, self._examine(entrants, cases, thorough=True)[: len(asked)])

    def _check_binaries(self, spec: Spec, entrants: Sequence[_Entrant]) -> list[Outcome]:
        """These cases do not depend on the problem, so a variant that has passed them does not meet them again."""
        fresh = [each for each in entrants if (spec, each.outcome.candidate) not in self.sound]
        examined = self._examine(fresh, binary_cases(spec, self.target), thorough=True)
        outcomes = {each.outcome.candidate: each.outcome for each in examined}
        self.sound |= {(spec, each.outcome.candidate): each.outcome.binary_findings for each in examined if each.built}
        return [
            outcomes.get(outcome.candidate) or replace(outcome, binary_findings=self.sound[spec, outcome.candidate])
            for outcome, _ in entrants
        ]

    def _order(self, spec: Spec, candidate: Candidate) -> _Order:
        family, candidate = resolve_family(candidate.family), replace(candidate, config=dict(candidate.config))
        outcome = Outcome(candidate, "ok", compiler=compiler_version(family.language))
        if reason := family.why_not(spec, candidate.config, self.target):
            return _Order(_Entrant(outcome, None).failed("rejected", reason), None)
        variant = Variant(family, spec, candidate.config, self.target)
        entrant = _Entrant(replace(outcome, source_hash=variant.source_hash), Built(candidate, spec, None))
        return _Order(
            entrant, None if self.target == INTERPRETER else self._compilers.submit(candidate.family, variant)
        )

    def _turn_to(self, problem: Problem) -> None:
        if problem != self._problem:
            for case in gate_cases(problem):
                self._remote.prepare(case)
            self._problem, self._gated, self._baseline_is_warm = problem, {}, False

    def _warm_baseline_once(self, problem: Problem) -> None:
        if not self._baseline_is_warm:
            self._baseline_is_warm = True
            self.warm_baseline(problem)

    def _gate(self, problem: Problem, entrants: Sequence[_Entrant]) -> list[_Entrant]:
        known = self._gated
        fresh = [entrant for entrant in entrants if entrant.outcome.candidate not in known]
        examined = {each.outcome.candidate: each for each in self._examine(fresh, gate_cases(problem), thorough=False)}
        known.update({candidate: each.outcome for candidate, each in examined.items() if each.built})
        return [
            examined.get(outcome.candidate) or _Entrant(known[outcome.candidate] if built else outcome, built)
            for outcome, built in entrants
        ]

    def _examine(self, given: Sequence[_Entrant], cases: Sequence[Case], thorough: bool) -> list[_Entrant]:
        """One request for each case and candidate, so that a crash always has one culprit."""
        entrants = {entrant.outcome.candidate: entrant for entrant in given}
        for case in cases:
            for candidate in entrants:
                if (built := entrants[candidate].built) is None:
                    continue
                self._remote.prepare(case)
                timeout_s = self._allowance(case.problem, 1 + thorough)
                try:
                    findings = self._remote.call("examine", case, built, thorough, timeout_s=timeout_s)
                except (BuildError, ChildError) as error:
                    entrants[candidate] = entrants[candidate].raised(error, case)
                    continue
                for judged in findings.keys() & entrants.keys():
                    entrants[judged] = entrants[judged].found(case, findings[judged])
        return [entrants[entrant.outcome.candidate] for entrant in given]

    def _race(self, problem: Problem, entrants: Sequence[_Entrant], effort: Effort, with_baseline: bool) -> Race:
        """If the race breaks down, each runs alone to find the culprits. The rest race again, at need without SDPA."""
        with contextlib.suppress(BuildError, ChildError):
            return self._race_once(problem, entrants, effort, with_baseline)
        alone = [self._run_alone(problem, entrant, effort) for entrant in entrants]
        try:
            return self._race_once(problem, alone, effort, with_baseline)
        except (BuildError, ChildError) as error:
            if with_baseline:
                warnings.warn(f"the final of {problem} is run without PyTorch's SDPA: {error}", stacklevel=2)
        with contextlib.suppress(BuildError, ChildError):
            return self._race_once(problem, alone, effort, with_baseline=False)
        return Race([entrant.outcome for entrant in alone], None, Conditions())

    def _run_alone(self, problem: Problem, entrant: _Entrant, effort: Effort) -> _Entrant:
        try:
            (outcome,) = self._race_once(problem, [entrant], effort, with_baseline=False).outcomes
        except (BuildError, ChildError) as error:
            return entrant.raised(error)
        return entrant._replace(outcome=outcome)

    def _race_once(self, problem: Problem, entrants: Sequence[_Entrant], effort: Effort, with_baseline: bool) -> Race:
        variants = [entrant.built for entrant in entrants if entrant.built]
        if not (variants or with_baseline):
            return Race([entrant.outcome for entrant in entrants], None, Conditions())
        runs = effort.interpreted_rounds if self.target == INTERPRETER else effort.most_rounds
        timeout_s = self._allowance(problem, runs * (len(variants) + with_baseline))
        try:
            timings, baseline, conditions = self._remote.call(
                "race", problem, variants, effort, with_baseline, timeout_s=timeout_s
            )
        except (BuildError, ChildError):
            self._remote.close()  # a capture that failed half way leaves PyTorch's allocator in doubt
            raise
        outcomes = [replace(outcome, timing=timings.pop(0)) if built else outcome for outcome, built in entrants]
        return Race(outcomes, baseline, conditions)

    def _allowance(self, problem: Problem, runs: int) -> float:
        """Seconds: a GPU may be 500 times slower than the fastest; the interpreter computes at 10 MFLOP/s or more."""
        run_s = problem.flops / 1e7 if self.target == INTERPRETER else 500e-6 * estimate_us(problem)
        return self._timeout_s + runs * run_s
