"""Finding one problem's trials in a log, from as few flags as tell it apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunekit.errors import TunekitError, unknown
from tunekit.problem import FLAGS, Problem
from tunekit.shapes import INTERPRETED_SIZES
from tunekit.table.gpus import INTERPRETER, model
from tunekit.table.migration import migrated
from tunekit.tuning.store.records import Trial

_LISTED = 5  # problems, in an error


def one_problem(
    trials: Sequence[Trial], gpu: str | None, family: str | None, flags: Mapping[str, Any], source: str
) -> list[Trial]:
    """The trials of the only problem that agrees with the flags, or else of the one that they name exactly."""
    everything = list(dict.fromkeys((trial.gpu, trial.problem) for trial in trials))
    if not everything:
        raise TunekitError(f"there are no trials in {source}: run `tunekit search` first")
    for name in flags.keys() - FLAGS.keys():
        raise unknown("problem flag", name, FLAGS)
    wanted = {name: FLAGS[name].checked(name, value) for name, value in flags.items() if value is not None}
    on_gpu = [(name, problem) for name, problem in everything if gpu is None or model(name) == model(gpu)]
    matches = [
        (name, problem) for name, problem in on_gpu if _as_tuned(wanted, name).items() <= problem.flags().items()
    ]
    if not matches:
        raise TunekitError(f"no problem in {source} matches; it has {_listed(everything)}")
    if len(matches) > 1 and {"seq", "dim"} <= wanted.keys():
        exact = [(name, problem) for name, problem in matches if problem == Problem.of(**_as_tuned(wanted, name))]
        matches = exact or matches
    if len(matches) > 1:
        raise TunekitError(f"give gpu= or more flags to choose among {_listed(matches)}")

    own = [trial for trial in trials if (trial.gpu, trial.problem) == matches[0]]
    if family is not None:
        family, _ = migrated(family, {}, own[0].problem.spec)
    families = dict.fromkeys(trial.family for trial in own)
    if family is not None and family not in families:
        raise unknown("family", family, families)
    return [trial for trial in own if family in (None, trial.family)]


def _as_tuned(flags: Mapping[str, Any], gpu: str) -> dict[str, Any]:
    return {**flags, **INTERPRETED_SIZES} if gpu == INTERPRETER else dict(flags)


def _listed(problems: Sequence[tuple[str, Problem]]) -> str:
    named = "; ".join(f"{problem} on {gpu}" for gpu, problem in problems[:_LISTED])
    return named + (f"; and {len(problems) - _LISTED} more" if len(problems) > _LISTED else "")
