"""`tunekit run`."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tunekit.cli.run_process import exit_status
from tunekit.cli.run_report import read_counts, report, report_gain, say
from tunekit.errors import TunekitError
from tunekit.paths import cache_dir
from tunekit.select.workload import check_writable, costliest, grouped
from tunekit.shapes import Shape, write_shapes
from tunekit.table import load_table
from tunekit.table.files import TABLE_FILE

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # what follows SCRIPT is the script's
STARTUP = Path(__file__).parents[1] / "integrations" / "startup"
FLASH_ATTN = Path(__file__).parents[1] / "flash_attn"
FLASH_ATTN_RELEASE = "2.8.3"  # as in `tunekit.flash_attn.__version__`, which would import torch
TUNED_SHARE = 0.95  # of the recorded work: cheaper problems are left untuned


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Its arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    flash_attn: Annotated[bool, typer.Option("--flash-attn", help="Let `import flash_attn` give tunekit's.")] = False,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Give each token the same bits in any batch, or else raise.")
    ] = False,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the problems as a shapes file.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Then tune the costliest problems for later runs.")] = False,
    table: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Serve from this table first, then from --results. Default: TUNEKIT_TABLE."),
    ] = None,
    time_limit: Annotated[float, typer.Option(metavar="S", min=1, help="For --tune, in seconds.")] = 300,
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where --tune keeps its results. Default: `tuned` in the cache.")
    ] = None,
) -> int:
    """Run an unmodified Python script under `tunekit.patch()`, and say which of its attention calls kernels served."""
    if not module:
        _check_script(script)
    results = (results or cache_dir() / "tuned").expanduser()
    tables = _tables(table, results)
    if record:
        _check_record(record, [script, *(args or ()), *tables.split(os.pathsep)])
    with tempfile.TemporaryDirectory(prefix="tunekit-run-") as folder:
        imports = [str(STARTUP)]
        if flash_attn:
            _install_flash_attn(Path(folder))
            imports.append(folder)
        environment = _environment(folder, imports, tables, recording=bool(record or tune))
        if batch_invariant:
            environment["TUNEKIT_BATCH_INVARIANT"] = "1"
        status = exit_status([sys.executable, "-m" if module else "--", script, *(args or ())], environment)
        counts = read_counts(Path(folder))
    report(counts, has_failed=status != 0)

    shapes = grouped(counts.problems)
    recording_status = _record(record, shapes) if record else 0
    if tune and shapes and status == 0:
        _tune(costliest(shapes, TUNED_SHARE), results, time_limit)
    elif tune:
        say("nothing was tuned" + (", since the script failed" if status else ""))
    return status or recording_status


def _check_script(script: str) -> None:
    """People put `tunekit run` before a whole command line, as they would `time`."""
    if not os.path.exists(script):
        if script.startswith("python"):
            raise TunekitError(f"SCRIPT is a Python file: leave out `{script}`")
        if launcher := shutil.which(script):
            raise TunekitError(f"SCRIPT is a Python file: if {script} is one, give its path, {launcher}")
    os.stat(script)


def _check_record(record: Path, inputs: list[str]) -> None:
    check_writable(record)
    is_input = record.is_file() and any(os.path.exists(each) and record.samefile(each) for each in inputs)
    if is_input or (record.is_file() and record.suffix == ".py"):
        raise TunekitError(f"--record would overwrite {record}, a script or its input: name a file such as shapes.csv")


def _record(path: Path, shapes: list[Shape]) -> int:
    """Returns an exit status. A failure here must not hide the script's own status, or stop the tuning."""
    if not shapes:
        say(f"{path} was not written")
        return 0
    try:
        write_shapes(path, shapes)
    except TunekitError as error:
        say(str(error))
        return 2
    say(f"wrote the problems to {path}, {len(shapes)} in all")
    return 0


def _tables(table: str | None, results: Path) -> str:
    """As TUNEKIT_TABLE, the first on top. A damaged one is refused now, and not in the middle of the script."""
    given = table or os.environ.get("TUNEKIT_TABLE") or ""
    sources = [given] if os.path.exists(given) else [source for source in given.split(os.pathsep) if source]
    if (results / TABLE_FILE).exists():
        sources.append(str(results))
    load_table(*sources)
    return os.pathsep.join(each if each == "shipped" else os.path.abspath(os.path.expanduser(each)) for each in sources)


def _install_flash_attn(folder: Path) -> None:
    """With a distribution's metadata, by which libraries such as transformers tell that it is installed."""
    (folder / "flash_attn").symlink_to(FLASH_ATTN)
    metadata = folder / f"flash_attn-{FLASH_ATTN_RELEASE}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: flash-attn\nVersion: {FLASH_ATTN_RELEASE}\n")
    (metadata / "top_level.txt").write_text("flash_attn\n")


def _environment(folder: str, imports: list[str], tables: str, recording: bool) -> dict[str, str]:
    """The processes that the script starts inherit it, so they are patched and counted too."""
    path = os.pathsep.join(filter(None, [*imports, os.environ.get("PYTHONPATH")]))
    ours = {"PYTHONPATH": path, "TUNEKIT_RUN_FOLDER": folder, "TUNEKIT_RUN_RECORD": "1" if recording else ""}
    return {**os.environ, **ours, "TUNEKIT_TABLE": tables}


def _tune(shapes: list[Shape], results: Path, time_limit: float) -> None:
    """A failure here is reported, and leaves the script's exit status alone."""
    from tunekit.api import run_search
    from tunekit.tuning.search.gain import gain_of
    from tunekit.tuning.search.search import Observer
    from tunekit.tuning.search.settings import SearchSettings

    say(f"tuning the costliest problems, {len(shapes)} in all, for at most {time_limit:g} s")
    try:
        tasks = run_search(shapes, SearchSettings.of((), (), {}, None, False, 0, None), results, Observer(), time_limit)
    except TunekitError as error:
        say(f"nothing was tuned: {error}")
        return
    for task in tasks:
        if task.error:
            say(f"{task.shape}: {task.error}")
    if (results / TABLE_FILE).exists():
        say(f"later runs use {results / TABLE_FILE}; `tunekit report --results {results}` shows what was found")
    try:
        report_gain(*gain_of(tasks))
    except TunekitError as error:
        say(f"the gain was not measured: {error}")
