"""`tunekit report`."""

from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, ResultsOption, problem_filters
from tunekit.errors import TunekitError
from tunekit.reports.analysis import by_gpu
from tunekit.reports.ceilings import Ceilings
from tunekit.reports.frames import trials_frame, write_frame
from tunekit.reports.summary import print_summary
from tunekit.reports.wording import count
from tunekit.table.gpus import model
from tunekit.terminal import say
from tunekit.tuning.store.derive import derive_table
from tunekit.tuning.store.log import read_logs
from tunekit.user_files import write_output


@problem_filters
def report(
    flags: ProblemFlags,
    results: ResultsOption = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every trial as CSV.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with charts, as one file.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Only this GPU model's trials.")] = None,
    ceilings: Annotated[
        str | None, typer.Option(metavar="TFLOPS,TBPS", help="With --html: the GPU's peak TFLOP/s and TB/s.")
    ] = None,
) -> None:
    """Summarise the trials in a results folder, or write them as CSV or HTML. The problem flags are filters."""
    folders = results or [Path("results")]
    peaks = Ceilings.parse(ceilings) if ceilings else None
    history, entries = read_logs(*folders), list(derive_table(*folders))
    trials = history.trials
    if not trials and not entries:
        raise TunekitError(f"there are no trials in {', '.join(map(str, folders))}: run `tunekit search` first")
    found = {(each.gpu, each.problem) for group in (trials, entries) for each in group}
    wanted = {
        (name, problem) for name, problem in found if model(gpu or name) == model(name) and flags.selects(problem, name)
    }
    if not wanted:
        gpus = ", ".join(sorted({repr(name) for name, _ in found}))
        raise TunekitError(
            f"the flags select none of the {count(len(found), 'problem')} in these results, which are on {gpus}"
        )
    history.trials = [trial for trial in trials if (trial.gpu, trial.problem) in wanted]
    entries = [entry for entry in entries if (entry.gpu, entry.problem) in wanted]

    if csv:
        frame = trials_frame(history.trials)
        write_frame(frame, csv)
        say(f"wrote {len(frame):,} trials to {csv}")
    if html:
        from tunekit.reports.html import page  # Matplotlib is slow to import

        write_output(html, page(by_gpu(history, entries), peaks).encode(errors="replace"))
        say(f"wrote {html}")
    if not csv and not html:
        for number, of_gpu in enumerate(by_gpu(history, entries)):
            if number:
                print()
            print_summary(of_gpu)
