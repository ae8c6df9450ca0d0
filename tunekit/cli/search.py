"""`tunekit search`."""

from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, problem_flags
from tunekit.errors import TunekitError
from tunekit.table.files import standard_folder


@problem_flags
def search(
    flags: ProblemFlags,
    family: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|PATH", help="Try only this kernel family, built in or your own. Repeatable. Default: all."
        ),
    ] = None,
    space: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A YAML file of the values to try for one family's knobs. Repeatable."),
    ] = None,
    set_: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KNOB=V[,V]", help="Try only these values of a knob. Repeatable."),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many configs to try for each problem, counting those of earlier runs. Default: 80. A later "
            "problem with the same head dims, dtype and features starts from the first one's results, and gets 32.",
        ),
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every valid config.")] = False,
    time_limit: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Start no trial after this time, and pick the best config so far."),
    ] = None,
    sampler: Annotated[
        str | None,
        typer.Option(metavar="gp|tpe|random", help="How Optuna chooses the configs. Default: gp, a Gaussian process."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The sampler's random seed.")] = 0,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the log of trials and the table, best.json. Default: results. For --shapes standard: "
            "`standard` in the cache, where later programs find it.",
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show the best configs of each problem, and their times.")
    ] = False,
    devices: Annotated[
        str | None, typer.Option(metavar="0,1|all|cpu", help="Which of this machine's GPUs to use. Default: the first.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune on the Dask cluster that has this scheduler.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only count the valid configs, and say what rules out the others.")
    ] = False,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_90", help="With --dry-run: count for this GPU architecture.")
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Compare the samplers on recorded trials. Needs no GPU, and writes nothing."),
    ] = None,
    seeds: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="With --replay: run N searches, and show how many end within 2% of the best."
        ),
    ] = None,
) -> None:
    """Find the fastest correct kernel for each problem, and write it to the table.

    Without --seq and --dim, it tunes --seq 1024 --dim 64. Run the same command again to resume a search.
    `--shapes standard` tunes the problems of the shipped table on this card, and problem flags select among them.
    """
    from tunekit.tuning.search.settings import SearchSettings
    from tunekit.tuning.search.space import parse_pins
    from tunekit.tuning.search.standard_search import is_standard, refuse_with_standard, select_standard

    if arch and not dry_run:
        raise TunekitError("--arch goes with --dry-run: a search runs on the card that is there")
    if seeds and not replay:
        raise TunekitError("--seeds goes with --replay; did you mean --seed?")
    if replay:
        from tunekit.cli.search_offline import show_replay

        if family or space or set_ or exhaustive or time_limit or devices or scheduler or dry_run:
            raise TunekitError("--replay takes only --trials, --sampler, --seed, --seeds and problem flags")
        return show_replay(replay, flags, trials, seed, seeds, sampler)

    if is_standard(flags.file):
        from tunekit.cli.search_standard import search_standard, show_standard_counts

        refuse_with_standard(
            family=family, space=space, set=set_, trials=trials, exhaustive=exhaustive, sampler=sampler, seed=seed
        )
        if dry_run:
            return show_standard_counts(select_standard(flags.given), arch)
        folder = results or standard_folder()
        raise typer.Exit(search_standard(select_standard(flags.given), folder, time_limit, devices, scheduler))

    shapes = (
        flags.shapes()
        if flags.file or flags.given.keys() & {"seq", "dim", "requests"}
        else flags.shapes(seq=1024, dim=64)
    )
    pins, problems = parse_pins(set_ or ()), [shape.problem for shape in shapes]
    settings = SearchSettings.of(family or (), space or (), pins, trials, exhaustive, seed, sampler, problems)
    if dry_run:
        from tunekit.cli.search_offline import show_dry_run

        return show_dry_run(shapes, settings, arch)

    from tunekit.api import run_search
    from tunekit.cli.search_progress import Progress
    from tunekit.cli.search_screen import show_results
    from tunekit.tuning.search.tuner import AllFailedError

    results = results or Path("results")
    with Progress() as progress:
        tasks = run_search(shapes, settings, results, progress, time_limit, devices, scheduler)
    show_results(tasks, results, settings.sources, verbose)
    if errors := [task.error for task in tasks if task.error]:
        raise typer.Exit(1 if all(isinstance(error, AllFailedError) for error in errors) else 2)
