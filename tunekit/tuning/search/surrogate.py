"""A Gaussian process over one family's knobs, which ranks the configs that are not yet measured."""

import enum
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tunekit.kernels.family import Value
from tunekit.tuning.search.candidates import Grid, Point

Floats = NDArray[np.float64]

# Variances, where that of the scores is 1: a measurement's noise, the error of a score taken from another problem,
# and a level that all configs share.
_NOISE, _BORROWED_NOISE, _LEVEL = 0.03, 0.2, 0.3
# Before there is evidence, a size is taken to matter ten times as much as a switch.
_SIZE_WEIGHT, _SWITCH_WEIGHT = 0.9, 0.09
_FIT_FROM, _FIT_STEPS = 8, 12


class Reuse(enum.Enum):
    """Whether to choose configs that another problem has compiled. The value comes off the score of a good one."""

    AVOID = -10.0
    SLIGHTLY_PREFER = 0.4
    PREFER = 10.0


def scores(times: Mapping[Point, float | None]) -> dict[Point, float]:
    """Standardised, lowest best. Gaps among the leaders are stretched, and a failure counts as a middling time."""
    values = np.array(list(times.values()), dtype=np.float64)
    if np.isnan(values).all():
        return dict.fromkeys(times, 1.0)
    warped = np.log(np.log(values / np.nanmin(values)) + 0.05)
    warped[np.isnan(warped)] = np.nanquantile(warped, 0.6) + 0.1
    return dict(zip(times, (warped - warped.mean()) / (warped.std() or 1), strict=True))


class Surrogate:
    """Predicts the score of each point of `pool`. Two configs are alike by exp(-sum of weight * gap) over the knobs."""

    def __init__(self, grid: Grid, known: Mapping[Point, float], pool: Sequence[Point], borrowed: bool) -> None:
        self._noise = _BORROWED_NOISE if borrowed else _NOISE
        self._tables = [_gap_table(choices) for choices in grid.values.values()]
        self._pool = np.array(pool, dtype=np.intp).reshape(len(pool), len(grid.shape))
        points = np.array(list(known), dtype=np.intp).reshape(len(known), len(grid.shape))
        observed = np.array(list(known.values()))

        sizes = [isinstance(choices[0], int) and len(choices) > 2 for choices in grid.values.values()]
        self._weights: Floats = np.where(sizes, _SIZE_WEIGHT, _SWITCH_WEIGHT)
        if len(known) >= _FIT_FROM:
            self._fit(points, observed)

        whiten = np.linalg.inv(np.linalg.cholesky(self._covariance(points, points) + self._noise * np.eye(len(known))))
        self._explained = whiten @ self._covariance(points, self._pool)
        self.variance: Floats = 1 + _LEVEL - (self._explained**2).sum(0)
        self.mean: Floats = self._explained.T @ (whiten @ observed)

    def expect(self, index: int) -> None:
        """Lower the variance around a point of the pool whose result is on its way, so that a batch spreads out."""
        prior = self._covariance(self._pool[[index]], self._pool)[0]
        row = (prior - self._explained[:, index] @ self._explained) / np.sqrt(self.variance[index] + _NOISE)
        self._explained = np.vstack([self._explained, row])
        self.variance -= row**2

    def _covariance(self, a: NDArray[np.intp], b: NDArray[np.intp]) -> Floats:
        distance = np.zeros((len(a), len(b)))
        for knob, table in enumerate(self._tables):
            if len(table) > 1:
                distance += (self._weights[knob] * table)[a[:, knob]][:, b[:, knob]]
        return np.exp(-distance) + _LEVEL

    def _fit(self, points: NDArray[np.intp], observed: Floats) -> None:
        """Climb the marginal likelihood in the logarithms of the weights, under a unit normal prior."""
        count, prior = len(points), np.log(self._weights)
        gaps = np.array(
            [table[column][:, column].ravel() for table, column in zip(self._tables, points.T, strict=True)]
        )
        for _ in range(_FIT_STEPS):
            likeness = np.exp(-self._weights @ gaps).reshape(count, count)
            inverse = np.linalg.inv(likeness + _LEVEL + self._noise * np.eye(count))
            alpha = inverse @ observed
            scale = observed @ alpha / count + 1e-9
            slope = -0.5 * self._weights * (gaps @ ((np.outer(alpha, alpha) / scale - inverse) * likeness).ravel())
            self._weights = self._weights * np.exp(0.25 * np.tanh(slope - (np.log(self._weights) - prior)))


def _gap_table(choices: Sequence[Value]) -> Floats:
    """The gap between each two values of a knob. Sizes that are next to each other are closer."""
    differ = 1 - np.eye(len(choices))
    if isinstance(choices[0], str) or len(choices) < 3:
        return differ
    rank = np.linspace(0, 1, len(choices))
    return 0.4 * differ + 1.2 * abs(rank[:, None] - rank)
