"""Dropout's random bits behave as independent draws. Each bound is five standard deviations or more."""

import pytest
import torch

from tunekit.tuning.check.dropout import kept

SIZE = 512


def bits(seed=(1, 0), rate=0.5, batch=0, head=0):
    index = torch.arange(SIZE)
    return kept(torch.tensor(seed), rate, batch, head, index[:, None], index)


def standardised(rate=0.5, **where):
    return (bits(rate=rate, **where).double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_varies_by_row_and_column_as_chance_does(rate):
    x = standardised(rate)
    assert abs(x.mean()) < 5 / SIZE
    for axis in (0, 1):
        assert 0.65 < x.sum(axis).var() / SIZE < 1.35


def test_the_extreme_rates_keep_all_and_nothing():
    assert bits(rate=0.0).all()
    assert not bits(rate=1.0).any()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_spectrum_is_that_of_independent_entries(rate):
    """Any structure of low rank, such as rows that resemble each other, would lift the largest singular value."""
    assert torch.linalg.matrix_norm(standardised(rate), 2) < 2.07 * SIZE**0.5


def test_no_shift_correlates_with_the_original():
    power = torch.fft.fft2(standardised()).abs() ** 2
    correlations = torch.fft.ifft2(power).real.flatten()[1:] / SIZE**2
    assert correlations.abs().max() < 6 / SIZE


@pytest.mark.parametrize("rows, columns", [(1, 1), (1, 8), (8, 8)])
def test_the_corners_of_a_rectangle_are_independent(rows, columns):
    x = standardised()
    pairs = x * x.roll(rows, 0)
    assert abs((pairs * pairs.roll(columns, 1)).mean()) < 5 / SIZE


@pytest.mark.parametrize(
    "other", [{"seed": (2, 0)}, {"seed": (1, 1)}, {"seed": (-1, -(2**63))}, {"batch": 1}, {"head": 1}]
)
def test_seeds_sequences_and_heads_are_independent(other):
    assert abs((standardised() * standardised(**other)).mean()) < 5 / SIZE
