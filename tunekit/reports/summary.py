"""The few lines that `tunekit report` prints."""

from tunekit.reports.analysis import GpuResults, ProblemResults
from tunekit.reports.wording import count, family_name, number, ratio
from tunekit.table.gpus import INTERPRETER
from tunekit.terminal import print_columns

_MOST_ROWS, _MOST_FAILURES = 40, 3


def print_summary(results: GpuResults) -> None:
    problems = results.problems
    counts = f"{count(len(problems), 'problem')}, {count(len(results.trials), 'trial')}, {results.failed:,} failed"
    print(f"{results.gpu}: {counts}")
    if results.gpu == INTERPRETER:
        print("These times are the CPU interpreter's, and tell nothing about a GPU.")

    print_columns(("winner", "us", "TFLOP/s", "vs SDPA", "trials", "problem"), list(map(_row, problems[:_MOST_ROWS])))
    if len(problems) > _MOST_ROWS:
        print(f"  and {len(problems) - _MOST_ROWS} more: `tunekit export --out best.csv` lists every winner")
    for operation, (mean, compared) in results.mean_speedups().items():
        if compared > 1:
            print(f"The {operation} pass: {ratio(mean)} SDPA, as the geometric mean of {compared:,} problems")
    for kind in results.failures()[:_MOST_FAILURES].to_dict("records"):
        print(f"{kind['trials']:,} failed in {kind['family']} ({kind['status']}): {kind['reason']}")


def _row(results: ProblemResults) -> tuple[str, ...]:
    last = (f"{len(results.trials):,}", results.title)
    if (entry := results.entry) is None:
        return ("none", "-", "-", "-", *last)
    return (family_name(entry.family), f"{entry.time_us:,.1f}", number(entry.tflops), ratio(entry.speedup), *last)
