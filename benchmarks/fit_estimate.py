"""Fits the constants of tunekit/kernels/cuda/sm90/forward/estimate.py: python benchmarks/fit_estimate.py [TABLE]

The timings are those of the dense, plain cuda_sm90 configs in TABLE, by default the shipped one. It needs no GPU.
The estimate only compares a config with itself at other sizes, so the error that counts is what remains of
log(time / estimate) once each config has a factor of its own. Every fourth problem is held out, to judge the fit.
"""

import math
import sys
from collections import defaultdict

import numpy as np

from tunekit.kernels.cuda.sm90.forward import estimate
from tunekit.kernels.cuda.sm90.forward.estimate import Load, Tiling, estimate_us
from tunekit.table import Choice, Entry, load_table

NAMES = [name for name, value in vars(estimate).items() if name.isupper() and isinstance(value, float)]
LEVEL_WEIGHT = 0.2  # of the configs' own factors. With none, a common factor of all the times would be free
STEPS, DAMPING, NUDGE = 20, 1e-2, 1e-4

Timings = list[list[tuple[Entry, Choice]]]  # one list for each config


def timings_of(entries: list[Entry]) -> Timings:
    by_config = defaultdict(list)
    for entry in entries:
        for choice in entry.leaders:
            if choice.family == "cuda_sm90" and entry.problem.spec.features <= {"causal"}:
                by_config[entry.gpu, entry.problem.spec, *sorted(choice.config.items())].append((entry, choice))
    return list(by_config.values())


def errors(constants: np.ndarray, timings: Timings) -> tuple[np.ndarray, np.ndarray]:
    """Each timing's logarithmic error beside its config's mean, and those means."""
    vars(estimate).update(zip(NAMES, map(float, constants), strict=True))
    within, levels = [], []
    for of_config in timings:
        logs = []
        for entry, choice in of_config:
            tiling = Tiling._make(int(choice.config[name]) for name in Tiling._fields)
            logs.append(math.log(choice.time_us / estimate_us(Load.of(entry.problem, entry.sms), tiling)))
        levels.append(sum(logs) / len(logs))
        within += [log - levels[-1] for log in logs if len(logs) > 1]
    return np.array(within), np.array(levels)


def fitted(start: np.ndarray, timings: Timings) -> np.ndarray:
    """Damped Gauss-Newton steps on the constants' logarithms, which keeps them positive."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        within, levels = errors(np.exp(logs), timings)
        return np.concatenate([within, LEVEL_WEIGHT * levels])

    logs, identity = np.log(start), np.eye(len(start))
    for _ in range(STEPS):
        here = residuals(logs)
        slopes = np.stack([(residuals(logs + NUDGE * axis) - here) / NUDGE for axis in identity], axis=1)
        logs -= np.linalg.solve(slopes.T @ slopes + DAMPING * identity, slopes.T @ here)
    return np.exp(logs)


def main(table: str = "shipped") -> None:
    entries = list(load_table(table))
    training = timings_of([entry for index, entry in enumerate(entries) if index % 4])
    held_out = timings_of(entries[::4])
    present = np.array([getattr(estimate, name) for name in NAMES])
    fit = fitted(present, training)
    for name, new, old in zip(NAMES, fit, present, strict=True):
        print(f"{name} = {new:.3g}  # now {old:.3g}")
    for label, timings in (("fitted", training), ("held-out", held_out)):
        now, after = (errors(constants, timings)[0] for constants in (present, fit))
        print(f"rms error of {len(now)} {label} timings: {now.std():.1%} now, {after.std():.1%} with these")


if __name__ == "__main__":
    main(*sys.argv[1:])
