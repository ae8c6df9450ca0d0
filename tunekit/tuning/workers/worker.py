"""Compiles, checks and times candidates in other processes, where one that fails costs only itself."""

import contextlib
import os
import warnings
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.build.process import ChildError
from tunekit.kernels.family import Variant
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem, Spec
from tunekit.tuning.check.cases import Case, binary_cases, gate_cases, problem_cases
from tunekit.tuning.measure.effort import FINAL, TRIAL, Effort, estimate_us
from tunekit.tuning.workers.card import SharedCard
from tunekit.tuning.workers.compiling import Compilers
from tunekit.tuning.workers.entrant import Entrant, Order
from tunekit.tuning.workers.outcomes import NO_ROOM, Built, Candidate, Conditions, Outcome, Race
from tunekit.tuning.workers.remote import Remote

_TIMEOUT_S = 30
_MOST_IN_A_RACE = 16
_RACE_US = 100_000  # long kernels meet in smaller groups, so that their outcomes still come every second or so


class Worker(contextlib.AbstractContextManager["Worker"]):
    """One device's worker process and its compilers. For one thread at a time; close it, or use it in a `with`.

    `device` is a GPU's ordinal, "cpu" for Triton's interpreter, or None for the first GPU if there is one.
    A kernel has `timeout_s` beyond a slow card's time for the problem, and a compile four times `timeout_s`.
    A worker `beside` another shares its `SharedCard`.
    """

    def __init__(
        self,
        device: int | str | None = None,
        compilers: int | None = None,
        timeout_s: float | None = None,
        beside: "Worker | None" = None,
    ) -> None:
        self.compilers = compilers or len(os.sched_getaffinity(0))
        self._timeout_s = timeout_s or _TIMEOUT_S
        self._remote = Remote(device)
        self._card: SharedCard = beside._card if beside else SharedCard(Compilers(self.compilers, 4 * self._timeout_s))
        self._problem: Problem | None = None
        self._gated: dict[Candidate, Outcome] = {}  # those that have passed the gate on that problem
        self._planned_by_sdpa: Problem | None = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._card.compilers.close()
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
                elif self._planned_by_sdpa == problem:
                    wait({order.build for order in orders if order.build}, return_when=FIRST_COMPLETED)
                else:
                    self._warm_baseline(problem)
        finally:
            for order in orders:
                if order.build:
                    order.build.cancel()

    def final(self, problem: Problem, candidates: Iterable[Candidate]) -> Race:
        """Race the candidates that pass the gate, and PyTorch, in the same rounds."""
        orders = [self._order(problem.spec, candidate) for candidate in candidates]
        self._turn_to(problem)
        self._warm_baseline(problem)
        entrants = self._gate(problem, [order.collect(reject_flawed=False) for order in orders])
        final = self._race(problem, entrants, FINAL, with_baseline=True)
        if final.conditions.warning:
            warnings.warn(final.conditions.warning, stacklevel=2)
        return final

    def check_and_race(self, problem: Problem, candidates: Sequence[Candidate], effort: Effort) -> Race:
        """As `final`, for configs that race on many problems.

        One that is new to the card gets the full check. The others are checked on the very call that is timed.
        If memory runs out, it tries again when the card's other workers have finished their problems.
        """
        with contextlib.suppress(TunekitError), self._card.memory.shared():
            race = self._check_and_race(problem, candidates, effort)
            if all(outcome.reason != NO_ROOM for outcome in race.outcomes):
                return race
        with self._card.memory.alone():
            return self._check_and_race(problem, candidates, effort)

    def _check_and_race(self, problem: Problem, candidates: Sequence[Candidate], effort: Effort) -> Race:
        spec = problem.spec
        orders = [self._order(spec, candidate) for candidate in candidates]
        entrants = [order.collect(reject_flawed=False) for order in orders]
        self._prepare("make_room")  # which also waits for a process that is starting

        new = [each for each in entrants if (spec, each.outcome.candidate) not in self._card.passed]
        known = [each for each in entrants if each not in new]
        new = self._check_binaries(spec, self._examine(new, problem_cases(problem), thorough=True))
        known = self._examine(known, gate_cases(problem)[:1], thorough=False)

        with self._card.time.shared():
            self._prepare("draw_timed_inputs", problem)
        # Too long to hold up the others' races. Its one call on the card may spoil a round, which their medians ignore.
        self._warm_baseline(problem)
        with self._card.time.shared():
            self._prepare("capture", problem, [each.built for each in (*new, *known) if each.built])
        race = self._race(problem, [*new, *known], effort, with_baseline=True)
        self._prepare("make_room")
        return race

    def _prepare(self, function: str, *arguments: object) -> None:
        """Do a part of a race ahead. If that fails, the race tries again in a new process, and finds the cause."""
        try:
            self._remote.call(function, *arguments, timeout_s=2 * self._timeout_s)
        except (BuildError, ChildError):
            self._remote.close()

    def _warm_baseline(self, problem: Problem) -> None:
        """Let SDPA plan for this problem, which takes longer than a race."""
        if self._planned_by_sdpa == problem:
            return
        self._planned_by_sdpa = problem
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
        examined = self._examine(entrants, cases, thorough=True)[: len(asked)]
        return [entrant.outcome for entrant in self._check_binaries(spec, examined)]

    def _check_binaries(self, spec: Spec, entrants: Sequence[Entrant]) -> list[Entrant]:
        """These cases do not depend on the problem, so a variant that has passed them does not meet them again."""
        passed, checked = self._card.passed, {}
        for outcome, built in entrants:
            if findings := passed.get((spec, outcome.candidate)):
                checked[outcome.candidate] = Entrant(replace(outcome, binary_findings=findings), built)
        new = [each for each in entrants if each.outcome.candidate not in checked]
        for entrant in self._examine(new, binary_cases(spec, self.target), thorough=True):
            checked[entrant.outcome.candidate] = entrant
            if entrant.built:
                passed[spec, entrant.outcome.candidate] = entrant.outcome.binary_findings
        return [checked[entrant.outcome.candidate] for entrant in entrants]

    def _order(self, spec: Spec, candidate: Candidate) -> Order:
        family, candidate = resolve_family(candidate.family), replace(candidate, config=dict(candidate.config))
        outcome = Outcome(candidate, "ok", compiler=compiler_version(family.language))
        if reason := family.why_not(spec, candidate.config, self.target):
            return Order(Entrant(outcome, None).failed("rejected", reason), None)
        variant = Variant(family, spec, candidate.config, self.target)
        entrant = Entrant(replace(outcome, source_hash=variant.source_hash), Built(candidate, spec, None))
        return Order(
            entrant, None if self.target == INTERPRETER else self._card.compilers.submit(candidate.family, variant)
        )

    def _turn_to(self, problem: Problem) -> None:
        if problem != self._problem:
            self._prepare("make_room")  # which also waits for a process that is starting
            with self._card.time.shared():
                for case in gate_cases(problem):
                    self._remote.prepare(case)
            self._problem, self._gated = problem, {}

    def _gate(self, problem: Problem, entrants: Sequence[Entrant]) -> list[Entrant]:
        known = self._gated
        fresh = [entrant for entrant in entrants if entrant.outcome.candidate not in known]
        examined = {each.outcome.candidate: each for each in self._examine(fresh, gate_cases(problem), thorough=False)}
        known.update({candidate: each.outcome for candidate, each in examined.items() if each.built})
        return [
            examined.get(outcome.candidate) or Entrant(known[outcome.candidate] if built else outcome, built)
            for outcome, built in entrants
        ]

    def _examine(self, given: Sequence[Entrant], cases: Sequence[Case], thorough: bool) -> list[Entrant]:
        """One request for each case and candidate, so that a crash always has one culprit."""
        entrants = {entrant.outcome.candidate: entrant for entrant in given}
        for case in cases:
            for candidate in entrants:
                if (built := entrants[candidate].built) is None:
                    continue
                timeout_s = self._allowance(case.problem, 1 + thorough + 3 * case.same_bits)
                try:
                    default = self._default_beside(candidate, case.problem) if case.same_bits else None
                    with self._card.time.shared():
                        self._remote.prepare(case)
                        findings = self._remote.call("examine", case, built, thorough, default, timeout_s=timeout_s)
                except (BuildError, ChildError) as error:
                    entrants[candidate] = entrants[candidate].raised(error, case)
                    continue
                for judged in findings.keys() & entrants.keys():
                    entrants[judged] = entrants[judged].found(case, findings[judged])
        return [entrants[entrant.outcome.candidate] for entrant in given]

    def _default_beside(self, candidate: Candidate, problem: Problem) -> Built:
        """The default config of the candidate's family."""
        default = replace(candidate, config=resolve_family(candidate.family).default(problem, self.target))
        outcome, built = self._order(problem.spec, default).collect(reject_flawed=False)
        if built is None:
            raise BuildError(f"the default config, whose bits it must have, cannot be built: {outcome.reason}")
        return built

    def _race(self, problem: Problem, entrants: Sequence[Entrant], effort: Effort, with_baseline: bool) -> Race:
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

    def _run_alone(self, problem: Problem, entrant: Entrant, effort: Effort) -> Entrant:
        try:
            (outcome,) = self._race_once(problem, [entrant], effort, with_baseline=False).outcomes
        except (BuildError, ChildError) as error:
            return entrant.raised(error)
        return entrant._replace(outcome=outcome)

    def _race_once(self, problem: Problem, entrants: Sequence[Entrant], effort: Effort, with_baseline: bool) -> Race:
        variants = [entrant.built for entrant in entrants if entrant.built]
        if not (variants or with_baseline):
            return Race([entrant.outcome for entrant in entrants], None, Conditions())
        runs = effort.interpreted_rounds if self.target == INTERPRETER else effort.most_rounds
        timeout_s = self._allowance(problem, runs * (len(variants) + with_baseline))
        try:
            with self._card.time.alone():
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
