"""Configs as Optuna's parameters: `family`, and each of that family's knobs with its real value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from tunekit.kernels.family import Value
from tunekit.tuning.store.records import Trial
from tunekit.tuning.workers.outcomes import Candidate

FAMILY = "family"


def parameter(knob: str) -> str:
    """A knob's name in a study. As in the data frames, a user's knob named `family` gets a prefix."""
    return f"knob_{knob}" if knob == FAMILY else knob


def params_of(candidate: Candidate) -> dict[str, Any]:
    return {FAMILY: candidate.family} | {parameter(knob): value for knob, value in candidate.config.items()}


def candidate_from(params: Mapping[str, Any], knobs: Iterable[str]) -> Candidate:
    return Candidate(params[FAMILY], {knob: params[parameter(knob)] for knob in knobs})


def distributions(spaces: Iterable[tuple[str, Mapping[str, Iterable[Value]]]]) -> dict[str, BaseDistribution]:
    """From families with their knobs' values. A name has one distribution in a study, so families share a knob's."""
    choices: dict[str, set[Value]] = defaultdict(set)
    for family, space in spaces:
        choices[FAMILY].add(family)
        for knob, values in space.items():
            choices[parameter(knob)].update(values)
    return {
        name: CategoricalDistribution(sorted(values, key=lambda value: (isinstance(value, str), value)))
        for name, values in choices.items()
    }


def finished_trial(
    candidate: Candidate, time_us: float | None, space: Mapping[str, BaseDistribution], **user_attrs: Any
) -> FrozenTrial:
    """A config that has no time has failed."""
    params = params_of(candidate)
    return optuna.create_trial(
        state=TrialState.FAIL if time_us is None else TrialState.COMPLETE,
        value=time_us,
        params=params,
        distributions={name: space[name] for name in params},
        user_attrs=user_attrs,
    )


def new_study(name: str | None = None, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    """In memory, and without Optuna's line of log."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(study_name=name, sampler=sampler, direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)


def study_from_log(trials: Sequence[Trial]) -> optuna.Study:
    """The study of one problem on one GPU, with times in microseconds."""
    space = distributions((trial.family, {knob: [value] for knob, value in trial.config.items()}) for trial in trials)
    study = new_study(f"{trials[0].problem} on {trials[0].gpu}")
    for trial in trials:
        details = {"status": trial.status, "reason": trial.reason, "error": trial.error, "measured": trial.at}
        study.add_trial(finished_trial(Candidate(trial.family, trial.config), trial.time_us, space, **details))
    return study
