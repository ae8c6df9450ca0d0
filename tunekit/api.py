"""Tuning from Python: `search`, `load_results` and `load_study`."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.errors import TunekitError
from tunekit.shapes import Shape, expand, read_shapes
from tunekit.table.files import standard_folder
from tunekit.tuning.search.search import Observer, Search, Task
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.standard_search import StandardSearch, is_standard, refuse_with_standard, select_standard
from tunekit.tuning.store.log import read_logs
from tunekit.tuning.store.records import current
from tunekit.tuning.store.results import ResultsFolder
from tunekit.tuning.store.selection import one_problem
from tunekit.tuning.workers.pool import Devices, LocalPool, Pool

if TYPE_CHECKING:
    import optuna
    import pandas as pd

StrPath = str | os.PathLike[str]


def search(
    *,
    shapes: StrPath | None = None,
    family: StrPath | Sequence[StrPath] = (),
    space: StrPath | Sequence[StrPath] = (),
    set: Mapping[str, object] | None = None,
    trials: int | None = None,
    exhaustive: bool = False,
    time_limit: float | None = None,
    seed: int = 0,
    sampler: "str | optuna.samplers.BaseSampler | None" = None,
    results: StrPath | None = None,
    devices: Devices = None,
    scheduler: str | None = None,
    score_mod: Callable[..., Any] | str | None = None,
    block_mask: Any = None,
    **problem: Any,
) -> "pd.DataFrame":
    """Tune, update `results`/best.json, and return these problems' trials, those kept from earlier runs included.

    The arguments are the flags of `tunekit search`, as in `search(seq=[512, 1024], dim=64, set={"stages": [2, 3]})`.
    `sampler` is "gp" (the default), "tpe", "random" or any Optuna sampler. `score_mod` and `block_mask` are those of
    `flex_attention`, whose lengths are then the mask's.
    A problem that cannot be tuned draws a warning; if none can, the error is raised.
    """
    from tunekit.reports.frames import trials_frame

    if score_mod is not None or block_mask is not None:
        from tunekit.tuning.check.captured import flags_of

        problem = flags_of(score_mod, block_mask) | problem
    if standard := is_standard(shapes):
        refuse_with_standard(
            family=family, space=space, set=set, trials=trials, exhaustive=exhaustive, sampler=sampler, seed=seed
        )
        chosen = select_standard({name: _listed(values) for name, values in problem.items()})
    else:
        chosen = read_shapes(shapes, **problem) if shapes else [Shape(each) for each in expand(**problem)]
    pins = {knob: _listed(values) for knob, values in (set or {}).items()}
    problems = [shape.problem for shape in chosen]
    settings = SearchSettings.of(_listed(family), _listed(space), pins, trials, exhaustive, seed, sampler, problems)
    folder = Path(results or (standard_folder() if standard else "results"))
    tasks = run_search(chosen, settings, folder, Observer(), time_limit, devices, scheduler, standard)
    errors = [(task, task.error) for task in tasks if task.error]
    if errors and len(errors) == len(tasks):
        raise errors[0][1]
    for task, error in errors:
        warnings.warn(f"{task.shape}: {error}", stacklevel=2)
    return trials_frame(trial for task in tasks for trial in task.trials)


def load_results(results: StrPath = "results", *more: StrPath) -> "pd.DataFrame":
    """Every trial in a results folder, or in several, one row each."""
    from tunekit.reports.frames import trials_frame

    return trials_frame(read_logs(*(Path(folder).expanduser() for folder in (results, *more))).trials)


def load_study(
    results: StrPath = "results", *, gpu: str | None = None, family: str | None = None, **problem: Any
) -> "optuna.Study":
    """One problem's trials as an Optuna study, with times in microseconds, as in `load_study(seq=1024, dim=64)`.

    Each trial's parameters are `family` and that family's knobs. `gpu`, `family` and the problem flags narrow the
    trials, and must leave one problem on one GPU. Where several match, flags that are left out have their defaults.
    """
    from tunekit.tuning.search.parameters import study_from_log

    trials = current(read_logs(Path(results).expanduser()).trials)
    return study_from_log(one_problem(trials, gpu, family, problem, str(results)))


def run_search(
    shapes: Sequence[Shape],
    settings: SearchSettings,
    results: Path,
    observer: Observer,
    time_limit: float | None = None,
    devices: Devices = None,
    scheduler: str | None = None,
    standard: bool = False,
) -> list[Task]:
    """The search behind both the function and the command."""
    if time_limit is not None and not time_limit > 0:
        raise TunekitError(f"the time limit must be a positive number of seconds, not {time_limit}")
    if scheduler is not None and devices is not None:
        raise TunekitError("give devices or a scheduler, not both: each of a cluster's workers has its own GPU")
    deadline = time.monotonic() + (time_limit or math.inf)

    pool: Pool
    if scheduler is None:
        pool = LocalPool(devices, settings, standard)
    else:
        from tunekit.tuning.workers.cluster import DaskPool

        pool = DaskPool(scheduler, settings)
    with contextlib.closing(pool), ResultsFolder(results.expanduser()) as folder:
        return (StandardSearch if standard else Search)(shapes, settings.trials, folder, observer, deadline).run(pool)


def _listed(values: object) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | range) else [values]
