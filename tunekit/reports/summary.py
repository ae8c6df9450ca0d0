"""The few lines that `tunekit report` prints."""

from collections.abc import Sequence

from tunekit.reports.analysis import GpuResults, ProblemResults
from tunekit.reports.wording import count, family_name, number, ratio
from tunekit.table.gpus import INTERPRETER

_MOST_ROWS, _MOST_FAILURES = 40, 3


def summary(gpus: Sequence[GpuResults]) -> str:
    return "\n\n".join("\n".join(_lines(results)) for results in gpus)


def _lines(results: GpuResults) -> list[str]:
    problems = results.problems
    counts = f"{count(len(problems), 'problem')}, {count(len(results.trials), 'trial')}, {results.failed:,} failed"
    lines = [f"{results.gpu}: {counts}"]
    if results.gpu == INTERPRETER:
        lines.append("These times are the CPU interpreter's, and tell nothing about a GPU.")

    rows = [("winner", "us", "TFLOP/s", "vs SDPA", "trials", "problem"), *map(_row, problems[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for family, *numbers, title in rows:
        lines.append("  ".join(["", family.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), title]))
    if len(problems) > _MOST_ROWS:
        lines.append(f"  and {len(problems) - _MOST_ROWS} more: `tunekit export --out best.csv` lists every winner")
    for operation, (mean, compared) in results.mean_speedups().items():
        if compared > 1:
            lines.append(f"The {operation} pass: {ratio(mean)} SDPA, as the geometric mean of {compared:,} problems")
    for kind in results.failures()[:_MOST_FAILURES].to_dict("records"):
        lines.append(f"{kind['trials']:,} failed in {kind['family']} ({kind['status']}): {kind['reason']}")
    return lines


def _row(results: ProblemResults) -> tuple[str, ...]:
    last = (f"{len(results.trials):,}", results.title)
    if (entry := results.entry) is None:
        return ("none", "-", "-", "-", *last)
    speedup = ratio(entry.speedup) if entry.speedup else "-"
    return (family_name(entry.family), f"{entry.time_us:,.1f}", number(entry.tflops), speedup, *last)
