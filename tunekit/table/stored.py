"""A problem as tables, bundles and logs store it."""

import json
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tunekit.errors import TunekitError
from tunekit.problem import CHOICES, FLAGS, Problem

# Version 2 is version 1 with any features: its readers skip those that they do not know, so a new one needs no third.
NEWEST_VERSION = 2


class UnknownFeatureError(TunekitError):
    """A stored problem has a feature of a later release."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"this tunekit does not know {feature}")
        self.feature = feature


def warn_of_skipped(skipping: str, features: set[str]) -> None:
    if features:
        names = ", ".join(sorted(features)[:5])
        warnings.warn(f"{skipping} with features that this tunekit lacks ({names})", stacklevel=3)


def problem_to_json(problem: Problem) -> dict[str, Any]:
    """Features that are off are left out, so that a release which lacks them can read the rest."""
    return {name: value for name, value in problem.flags().items() if _is_on(value)}


def problem_from_json(row: Mapping[str, Any]) -> Problem:
    return _problem(json.dumps(row))


@lru_cache(maxsize=4096)  # a log repeats each problem hundreds of times
def _problem(text: str) -> Problem:
    flags = {name: value for name, value in json.loads(text).items() if name in FLAGS or _is_on(value)}
    for name, value in flags.items():
        if name not in FLAGS:
            raise UnknownFeatureError(f"{name!r:.40}")
        if name in CHOICES and isinstance(value, str) and value not in CHOICES[name]:
            try:
                FLAGS[name].checked(name, value)
            except TunekitError:
                raise UnknownFeatureError(f"{name} {value!r:.40}") from None
    return Problem.of(**flags)


def _is_on(value: object) -> bool:
    return value is not None and value is not False
