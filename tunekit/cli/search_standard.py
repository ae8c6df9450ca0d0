"""`tunekit search --shapes standard`: its progress, and its last screen."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tunekit.api import run_search
from tunekit.cli.search_progress import Progress
from tunekit.errors import TunekitError
from tunekit.kernels.family import Variant, format_config
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch, target_at
from tunekit.reports.wording import count, ratio
from tunekit.shapes import Shape
from tunekit.table import TABLE_FILE, TORCH, load_table
from tunekit.table.files import standard_folder
from tunekit.table.gpus import device_count
from tunekit.terminal import print_columns, say
from tunekit.tuning.search.portfolio import entrants
from tunekit.tuning.search.search import Task
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.standard_search import served_on
from tunekit.tuning.search.tuner import AllFailedError
from tunekit.tuning.store.records import Final, Trial

_SECONDS_BETWEEN_LINES = 10


class StandardProgress(Progress):
    """One bar for all problems on a terminal; elsewhere, a line every few seconds. A failure is shown at once."""

    def __init__(self) -> None:
        super().__init__()
        self._row = self._bar.add_task("standard problems", total=None, note="")
        self._start = self._last_line = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def measured(self, task: Task) -> None:
        if _is_fault(trial := task.trials[-1]):
            say(f"{trial.status}: {trial.problem}: {trial.family} {format_config(trial.config)}: {trial.reason}")

    def finished(self, task: Task) -> None:
        self._finished += 1
        self._bar.update(self._row, total=self._planned, completed=self._finished, note=str(task.shape))
        if task.error:
            say(f"error: {task.shape.problem}: {task.error}")
        if self._bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"[{self._finished}/{self._planned}] {self.seconds:.0f} s: {task.shape}")


def search_standard(
    shapes: Sequence[Shape], folder: Path, time_limit: float | None, devices: str | None, scheduler: str | None
) -> int:
    """Returns the exit status: 1 if a variant failed, and 2 if a problem could not be raced for another cause."""
    with StandardProgress() as progress:
        tasks = run_search(shapes, SearchSettings.of(), folder, progress, time_limit, devices, scheduler, standard=True)
    _show_results(tasks, folder, progress.seconds)
    if any(task.error and not isinstance(task.error, AllFailedError) for task in tasks):
        return 2
    return int(any(task.error or any(map(_is_fault, task.trials)) for task in tasks))


def show_standard_counts(shapes: Sequence[Shape], arch: str | None) -> None:
    target = for_arch(arch) if arch else target_at(0) if device_count() else None
    if target is None:
        raise TunekitError("there is no GPU here: name one's architecture, as in --arch sm_90")
    shapes = served_on(shapes, target)
    problems, raced, binaries, seen = Counter[str](), Counter[str](), Counter[str](), set[str]()
    for shape, chosen in zip(shapes, entrants(shapes, load_table("shipped").entries, target), strict=True):
        hashes = {
            Variant(built_in(each.family), shape.problem.spec, each.config, target).source_hash for each in chosen
        }
        for counts, more in ((problems, 1), (raced, len(chosen)), (binaries, len(hashes - seen))):
            counts.update({shape.extra["kind"]: more, "all": more})
        seen |= hashes
    kinds = sorted(problems, key="all".__eq__)
    rows = [[kind, *(f"{counts[kind]:,}" for counts in (problems, raced, binaries))] for kind in kinds]
    print_columns(["kind of call", "problems", "entrants", "new binaries"], rows)


def _show_results(tasks: Sequence[Task], folder: Path, seconds: float) -> None:
    done = [(task, task.final) for task in tasks if task.final and task.final.winner and not task.error]
    for gpu in dict.fromkeys(final.gpu for _, final in done):
        kinds = defaultdict(list)
        for task, final in done:
            if final.gpu == gpu:
                kinds[task.shape.extra["kind"]].append(final)
        print(f"The best kernel against SDPA on {gpu}:")
        header = ["kind of call", "problems", "geometric mean", "lowest", "left to SDPA"]
        print_columns(header, [[kind, f"{len(finals):,}", *_gains(finals)] for kind, finals in kinds.items()])
    print("Where SDPA lacks a feature, it ran with a mask, or on padded or gathered tensors.\n")

    raced = [final for task, final in done if not task.unchanged]
    binaries = {each.source_hash for final in raced for each in final.ranking if each.family != TORCH}
    print(f"{count(len(raced), 'problem')} raced {count(len(binaries), 'binary', 'binaries')} in {seconds:.0f} s.")
    if failed := sum(_is_fault(trial) for task in tasks for trial in task.trials):
        print(f"{count(failed, 'variant')} failed, as listed above. No entry holds them.")
    if left := sum(not task.final and not task.error for task in tasks):
        print(f"Stopped with {count(left, 'problem')} still to tune. The same command goes on from here.")
    if done and folder == standard_folder():
        print(f"Programs on this machine now use {folder / TABLE_FILE}.")
    elif done:
        print(f"To use the result: TUNEKIT_TABLE={folder / TABLE_FILE}")


def _is_fault(trial: Trial) -> bool:
    """Portfolios come from a card with more shared memory, and only Triton's compiler knows whether a config fits."""
    return trial.status != "rejected"


def _gains(finals: Sequence[Final]) -> list[str]:
    speedups = []
    for final in finals:
        best_us = min(each.time_us for each in final.ranking if each.family != TORCH and each.time_us)
        if final.baseline and final.baseline.time_us:
            speedups.append(final.baseline.time_us / best_us)
    spread = [ratio(statistics.geometric_mean(speedups)), ratio(min(speedups))] if speedups else ["-", "-"]
    return [*spread, str(sum(final.winner is final.baseline for final in finals))]
