"""The tuner's check, in the forms that tests use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.tuning.check.check import expect
from tunekit.tuning.check.gradients import differentiated
from tunekit.tuning.check.isolated import Isolated, Side, copy_into
from tunekit.tuning.check.reference import Formula, Functions

SIDES = ("start", "end")


def assert_right(
    result: Tensor | Sequence[Tensor | None], operands: Operands, settings: Settings, functions: Functions | None = None
) -> None:
    """Raise AssertionError, naming the worst element, unless every row is right.

    `result` is an output or (output, LSE); if the operands hold `d_out`, the gradients, of which any may be None.
    """
    results = [result] if isinstance(result, Tensor) else result
    formula, rows = Formula(operands, settings), operands.q.shape[:-1]
    forms = [((*rows, operands.v.shape[-1]), formula.dtype), (rows[::-1] if formula.packed else rows, torch.float32)]
    if operands.d_out is not None:
        forms = [(tensor.shape, tensor.dtype) for tensor in differentiated(formula).values()]
    expected = expect(operands, settings, functions=functions)
    for wanted, got, (shape, dtype) in zip(expected.wanted, results, forms, strict=False):
        if got is not None and (got.shape, got.dtype) != (shape, dtype):
            raise AssertionError(f"{wanted.name} is {tuple(got.shape)} {got.dtype}, not {tuple(shape)} {dtype}")
    if fault := expected.judge(*(None if got is None else got.detach() for got in results)).fault:
        raise AssertionError(fault)


def isolated(tensor: Tensor, side: Side, alignment: int = 1) -> Tensor:
    """A copy with the same strides, at that side of a mapping. The gaps between its rows hold poison."""
    copy = Isolated(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, side, alignment).tensor
    return copy_into(copy, tensor)
