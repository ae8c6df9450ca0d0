"""Internal: `tunekit search`."""

from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.options import ProblemFlags, problem_flags
from tunekit.errors import TunekitError


@problem_flags
def search(
    flags: ProblemFlags,
    family: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|PATH", help="A built-in family or your own. Repeatable. Default: all built in."),
    ] = None,
    space: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A YAML space in place of its family's. Repeatable.")
    ] = None,
    set_: Annotated[
        list[str] | None, typer.Option("--set", metavar="KNOB=V[,V]", help="Try only these values. Repeatable.")
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="For each problem, earlier runs' included. Default: 80, or 32 after a like one."
        ),
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every valid config.")] = False,
    time_limit: Annotated[
        float | None, typer.Option(metavar="S", help="After this many seconds, finish with the best so far.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the sampler.")] = 0,
    sampler: Annotated[
        str | None,
        typer.Option(metavar="gp|tpe|random", help="How Optuna chooses the configs. Default: gp, a Gaussian process."),
    ] = None,
    results: Annotated[Path, typer.Option(metavar="DIR", help="Where the log and best.json go.")] = Path("results"),
    devices: Annotated[str | None, typer.Option(metavar="0,1|all|cpu", help="The local cards to use.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Tune on this Dask cluster.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count the valid configs, and say what rules out the others.")
    ] = False,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_90", help="For --dry-run: count for this architecture.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run the sampler on recorded trials. Writes nothing.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For --replay: print the hit rate over this many seeds.")
    ] = None,
) -> None:
    """Find the fastest correct kernel for each problem, and update the table. The same command resumes."""
    from tunekit.tuning.search.settings import SearchSettings
    from tunekit.tuning.search.space import parse_pins

    if arch and not dry_run:
        raise TunekitError("--arch goes with --dry-run: a search runs on the card that is there")
    if seeds and not replay:
        raise TunekitError("--seeds goes with --replay; did you mean --seed?")
    if replay:
        from tunekit.cli.search_offline import show_replay

        if family or space or set_ or exhaustive or time_limit or devices or scheduler or dry_run:
            raise TunekitError("--replay takes only --trials, --sampler, --seed, --seeds and problem flags")
        return show_replay(replay, flags, trials, seed, seeds, sampler)

    shapes = flags.shapes() if flags else flags.shapes(seq=1024, dim=64)
    settings = SearchSettings.of(family or (), space or (), parse_pins(set_ or ()), trials, exhaustive, seed, sampler)
    if dry_run:
        from tunekit.cli.search_offline import show_dry_run

        return show_dry_run(shapes, settings, arch)

    from tunekit.api import run_search
    from tunekit.cli.search_screen import Progress, show_results
    from tunekit.tuning.search.tuner import AllFailedError

    with Progress() as progress:
        tasks = run_search(shapes, settings, results, progress, time_limit, devices, scheduler)
    show_results(tasks, results, settings.sources)
    if errors := [task.error for task in tasks if task.error]:
        raise typer.Exit(1 if all(isinstance(error, AllFailedError) for error in errors) else 2)
