"""`tunekit refresh`."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunekit.cli.options import ProblemFlags, problem_filters
from tunekit.errors import TunekitError
from tunekit.kernels.family import format_config
from tunekit.kernels.registry import BUILT_IN
from tunekit.paths import SHIPPED
from tunekit.table import TABLE_FILE, TORCH, load_table
from tunekit.user_files import write_output

if TYPE_CHECKING:
    from tunekit.tuning.search.refresh import Review
    from tunekit.tuning.store.records import Record

_COMPILED_AHEAD = 8


@problem_filters
def refresh(
    flags: ProblemFlags,
    table: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The table to refresh, or 'shipped'. Default: best.json in --results."),
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the changes here. Default: into --table, or else into results."),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Change nothing. Exit with 1 if a kernel fails, or a winner is over 3% behind."),
    ] = False,
    family: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A family of your own that the table names. Repeatable.")
    ] = None,
    devices: Annotated[str | None, typer.Option(metavar="N|cpu", help="The GPU to use. Default: the first.")] = None,
) -> None:
    """Check each entry's winner and runners-up again, race them against SDPA, and print what changed.

    Run it after an upgrade of tunekit, PyTorch or the driver. It needs only the table. The problem flags are filters.
    """
    from tunekit.tuning.search.refresh import precompile, review
    from tunekit.tuning.search.settings import family_sources
    from tunekit.tuning.workers.pool import parse_devices
    from tunekit.tuning.workers.worker import Worker

    if not (table or results or Path("results").exists()):
        raise TunekitError("there is no folder named results here: give --results DIR or --table FILE")
    source, families = load_table(table or results or "results"), family_sources(family or ())
    device, *others = parse_devices(devices)
    if others:
        raise TunekitError("refresh runs on one GPU")
    with _recorder(source.sources, results, check) as record, Worker(device) as worker:
        gpu, arch = worker.target.gpu, worker.target.arch
        entries = [entry for entry in source.entries_for(gpu, arch) if flags.selects(entry.problem, gpu)]
        if not entries:
            raise TunekitError(f"the table has no {'such ' * bool(flags)}entry for {gpu}, among its {len(source)}")
        changed = failed = unchecked = 0
        for index, entry in enumerate(entries):
            title = entry.name or entry.problem
            for soon in entries[index + _COMPILED_AHEAD if index else 0 : index + _COMPILED_AHEAD + 1]:
                precompile(soon, worker, families)
            try:
                if entry.family not in (*BUILT_IN, TORCH, *families):
                    raise TunekitError(f"name the module of its family, {entry.family}, with --family")
                result = review(entry, worker, families)
            except TunekitError as error:
                warnings.warn(f"{title} is left as it is: {error}", stacklevel=1)
                unchecked += 1
                continue
            for failure in result.failures:
                record(failure)
            record(result.final)
            changed += result.final.winner is not result.incumbent or not result.incumbent
            failed += result.failed
            print(f"{title}: {'; '.join([*result.faults, _change(result)])}", flush=True)

    verb = "would change" if check else "changed"
    print(f"\n{len(entries) - unchecked} checked on {gpu}: {changed} {verb}, {failed} failed or more than 3% behind")
    if unchecked or (check and failed):
        raise typer.Exit(1)


@contextlib.contextmanager
def _recorder(tables: tuple[Path, ...], results: Path | None, check: bool) -> "Iterator[Callable[[Record], None]]":
    """Where the new finals go: nowhere, to a results folder, or into a table that stands alone."""
    from tunekit.tuning.store.log import log_files
    from tunekit.tuning.store.results import ResultsFolder

    if check:
        yield lambda _: None
        return
    if not results and (
        len(tables) != 1 or SHIPPED in tables[0].parents or tables[0].with_name("bundle.json").exists()
    ):
        raise TunekitError(
            "a shipped, bundled or layered table is not changed in place: give --results DIR, or --check"
        )
    if results or tables[0].name == TABLE_FILE:
        with ResultsFolder(results or tables[0].parent) as recorder:
            yield recorder.add
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, TABLE_FILE)
        copy.write_bytes(tables[0].read_bytes())
        try:
            with ResultsFolder(copy.parent) as recorder:
                yield recorder.add
        finally:  # after Ctrl-C too: the changes that were printed must be kept
            if log_files(copy.parent):
                write_output(tables[0], copy.read_bytes())


def _change(result: "Review") -> str:
    entry, winner = result.entry, result.final.winner
    if winner is None:
        return "nothing passes, so the entry goes"
    sdpa = result.final.baseline
    times = f"{entry.time_us:,.1f} -> {winner.time_us:,.1f} us"
    if sdpa and sdpa.time_us and entry.sdpa_us:
        times += f", SDPA {entry.sdpa_us:,.1f} -> {sdpa.time_us:,.1f} us"
    if winner is result.incumbent:
        return f"same winner, {times}"
    behind = f"the winner is {result.lag:.1%} behind; " if result.lag else ""
    return f"{behind}new winner {winner.family} {format_config(winner.config)}".rstrip() + f", {times}"
