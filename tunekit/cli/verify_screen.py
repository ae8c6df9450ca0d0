"""How `tunekit verify` shows what its verdicts rest on, on the screen and as CSV."""

from collections.abc import Iterator

from tunekit.kernels.family import format_config
from tunekit.kernels.target import Target
from tunekit.kernels.tensors import RESULTS
from tunekit.problem import FIELDS
from tunekit.tuning.check.verify import Subject
from tunekit.tuning.workers.outcomes import Finding, Measure, Outcome

LEGEND = """\
An error is one element's distance from the float64 reference. What is allowed
follows from the rounding of an ideal kernel on the same inputs. A variant that
is ok also touched no memory outside its tensors, left its inputs alone, wrote
every result, and gave the same in a second run. With --batch-invariant it
also gave the bits of its family's default, in a batch and alone."""

_TITLES = {"out": "output", "lse": "LSE", "dq": "dQ", "dk": "dK", "dv": "dV", "d_mask": "dMask", "d_learned": "dTable"}
_KINDS = ("normal", "peaked", "uniform")
_OF_A_RESULT = ("error", "allowed", "inputs")


def lines_of(outcome: Outcome, verbose: bool) -> Iterator[str]:
    """For each result, the inputs on which it came nearest to failing; with `verbose`, all of them."""
    yield f"  {outcome.status:6} {outcome.candidate}"
    findings = _findings(outcome)
    shown = _measures(outcome) if verbose else list(_worst(outcome).values())
    for case, measure in shown:
        share = f"{measure.used:.0%}" if measure.used < 10 else ">999%"
        figures = f"error {measure.error:7.1e} is {share:>4} of the {measure.allowed:.1e} allowed"
        yield f"    {_TITLES[measure.result]:6} {figures} ({case} inputs)"
    if findings:
        apart = _apart(outcome)
        compared = "" if apart is None else f"; within {apart:.1e} of the first variant that passed"
        yield f"    {len(findings)} set{'' if len(findings) == 1 else 's'} of inputs{compared}"
    if outcome.reason:
        yield f"    {outcome.reason}"


def csv_columns(subject: Subject) -> list[str]:
    cases = ["given"] if subject.file else [*_KINDS, *(f"{kind} off-tile" for kind in _KINDS)]
    first = ["name", "gpu", *FIELDS, "family", "config", "status", "reason", "used", "apart"]
    of_results = [f"{name}_{figure}" for results in RESULTS.values() for name in results for figure in _OF_A_RESULT]
    return [*first, *map(_error_column, cases), *of_results]


def csv_record(subject: Subject, target: Target, outcome: Outcome) -> dict[str, object]:
    record: dict[str, object] = {"name": subject.name, "gpu": target.gpu, **subject.problem.flags()}
    record |= {"family": outcome.candidate.family, "config": format_config(outcome.candidate.config)}
    record |= {"status": outcome.status, "reason": outcome.reason, "apart": _apart(outcome)}
    record["used"] = max((finding.used for finding in _findings(outcome)), default=None)
    record |= {_error_column(finding.case): finding.error for finding in _findings(outcome)}
    for name, (case, measure) in _worst(outcome).items():
        record |= {f"{name}_error": measure.error, f"{name}_allowed": measure.allowed, f"{name}_inputs": case}
    return record


def _error_column(case: str) -> str:
    return "error_" + case.replace(" ", "_").replace("-", "_")


def _findings(outcome: Outcome) -> tuple[Finding, ...]:
    return outcome.findings + outcome.binary_findings


def _measures(outcome: Outcome) -> list[tuple[str, Measure]]:
    return [(finding.case, measure) for finding in _findings(outcome) for measure in finding.measures]


def _worst(outcome: Outcome) -> dict[str, tuple[str, Measure]]:
    worst: dict[str, tuple[str, Measure]] = {}
    for case, measure in _measures(outcome):
        if measure.result not in worst or measure.used > worst[measure.result][1].used:
            worst[measure.result] = case, measure
    return worst


def _apart(outcome: Outcome) -> float | None:
    return max((finding.apart for finding in _findings(outcome) if finding.apart is not None), default=None)
