"""Offsets, lengths and page numbers that the host cannot check, and packed rows that belong to no sequence."""

import pytest
import torch

from tests.support.contract import BACKWARD_EVERYWHERE, EVERYWHERE

pytestmark = pytest.mark.parametrize("kernel", [*EVERYWHERE, *BACKWARD_EVERYWHERE], indirect=True)


def packed(kernel):
    """With the offsets 0, 70, 100, 170 and 200."""
    return kernel.inputs(batch=None, requests="1x70/70 1x30/30 1x70/70 1x30/30", heads=2, kv_heads=1, causal=True)


def with_offsets(kernel, operands, offsets):
    return operands._replace(q_lengths=kernel.tensor(offsets), kv_lengths=kernel.tensor(offsets))


def by_row(results):
    return [result.T if result.dim() == 2 else result for result in results]


def test_rows_before_and_after_the_sequences_are_zero(kernel):
    operands, settings = packed(kernel)
    whole = by_row(kernel.run(operands, settings))
    results = by_row(kernel.run(with_offsets(kernel, operands, [70, 70, 100, 170, 170]), settings))
    for result, expected in zip(results, whole, strict=True):
        nothing = -torch.inf if result.dtype == torch.float32 else 0
        assert (result[:70] == nothing).all() and (result[170:] == nothing).all()
        assert torch.equal(result[70:170], expected[70:170])


@pytest.mark.parametrize(
    ("offsets", "spoilt"),
    [
        ([0, 70, 9999, 170, 200], (70, 170)),
        ([0, 70, -5, 170, 200], (70, 170)),
        ([0, 70, 100, 60, 130], (100, 200)),
        ([0, 70, 100, 0, 0], (100, 200)),
        ([0, 70, 70, 170, 200], (70, 170)),
        ([-1, 70, 100, 170, 200], (0, 70)),
    ],
    ids=["beyond the tensor", "negative", "falling", "padded with zeros", "too long", "negative first"],
)
def test_an_unsound_sequence_gives_nan_and_leaves_the_others_right(kernel, offsets, spoilt):
    operands, settings = packed(kernel)
    whole = by_row(kernel.run(operands, settings))
    results = by_row(kernel.run(with_offsets(kernel, operands, offsets), settings))
    first, end = spoilt
    for result, expected in zip(results, whole, strict=True):
        assert result[first:end].isnan().all()
        assert torch.equal(result[:first], expected[:first]) and torch.equal(result[end:], expected[end:])


def test_offsets_padded_with_many_zeros_leave_long_sequences_right(kernel):
    operands, settings = kernel.inputs(batch=None, requests="2x260/260", heads=2, kv_heads=1, causal=True)
    padded = kernel.run(with_offsets(kernel, operands, [0, 260, 520, 0, 0, 0]), settings)
    for result, expected in zip(padded, kernel.run(operands, settings), strict=True):
        torch.testing.assert_close(result, expected, atol=2e-3, rtol=2e-3)
