"""A candidate on its way through a worker: ordered from the compilers, then checked, then timed."""

from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError, RejectedError
from tunekit.kernels.build.process import ChildError, first_line
from tunekit.tuning.check.cases import Case
from tunekit.tuning.workers.outcomes import Built, Finding, Outcome


class Entrant(NamedTuple):
    """It is `built` for as long as nothing has gone wrong."""

    outcome: Outcome
    built: Built | None

    def failed(self, status: str, reason: str) -> "Entrant":
        return Entrant(replace(self.outcome, status=status, reason=reason, timing=None), None)

    def found(self, case: Case, finding: Finding) -> "Entrant":
        field = "binary_findings" if case.of_binary else "findings"
        earlier = [each for each in getattr(self.outcome, field) if each.case != case.name]
        entrant = self._replace(outcome=replace(self.outcome, **{field: (*earlier, finding)}))  # type: ignore[arg-type]
        return entrant.failed("wrong", f"{finding.fault} ({case.name} inputs)") if finding.fault else entrant

    def raised(self, error: BuildError | ChildError | TunekitError, case: Case | None = None) -> "Entrant":
        status = "rejected" if isinstance(error, RejectedError) else getattr(error, "status", "compile_error")
        where = f" ({case.name} inputs)" if case and status in ("crashed", "timeout") else ""
        return self.failed(status, first_line(error) + where)


class Order(NamedTuple):
    entrant: Entrant
    build: Future[Binary] | None

    def collect(self, reject_flawed: bool) -> Entrant:
        outcome, built = self.entrant
        if self.build is None or built is None:
            return self.entrant
        try:
            binary = self.build.result()
        except (BuildError, ChildError, TunekitError) as error:
            return self.entrant.raised(error)
        outcome = replace(outcome, registers=binary.registers, shared_bytes=binary.shared_bytes)
        entrant = Entrant(outcome, built._replace(binary=binary))
        return entrant.failed("rejected", binary.flaw) if binary.flaw and reject_flawed else entrant
