"""Building and loading kernels ahead of the calls."""

import os

import torch

from tunekit.kernels.call import Call
from tunekit.problem import Problem
from tunekit.runtime.explanation import Explanation, by_pytorch
from tunekit.runtime.inputs.operands import Description
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.planning import plan_for, plan_for_training
from tunekit.runtime.policy import KERNEL_DEVICES, chooser_for, current_policy
from tunekit.select.choice import Chooser
from tunekit.select.forms import padded, passes
from tunekit.shapes import read_shapes
from tunekit.table import SHIPPED_NAME, TABLE_FILE
from tunekit.table.files import standard_folder


def warmup(
    shapes_file: str | os.PathLike[str] | None = None, *, device: torch.device | str | int | None = None
) -> list[Explanation]:
    """Build and load what serves each row of a shapes file, or else each of your table's entries for this GPU.

    This machine's standard entries, or else the shipped ones, are loaded only where yours have none for this GPU.
    """
    problems = [shape.problem for shape in read_shapes(shapes_file)] if shapes_file is not None else None
    where = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    if where.type not in KERNEL_DEVICES:
        return [by_pytorch(f"the tensors are on {where.type}")] * len(problems or ())
    chooser = chooser_for(current_policy(), None)
    if problems is None:
        target = target_of(where)
        entries = chooser.table.serving(target.gpu, target.arch)
        own = [entry for entry in entries if entry.source != SHIPPED_NAME]
        standard = str(standard_folder() / TABLE_FILE)
        named = [entry for entry in own if entry.source != standard]
        problems = [entry.problem for entry in named or own or entries]
    return [_warm_up(chooser, padded(problem), where) for problem in problems]


def _warm_up(chooser: Chooser, problem: Problem, device: torch.device) -> Explanation:
    """A backward problem brings its forward pass along, which then gives the LSE."""
    if problem.backward:
        problem, forward, *_ = passes(problem)
        description = Description(forward, Call.typical(forward))
        explanation, plan = plan_for_training(chooser, description, problem, device)
        if plan is None:
            return explanation
        _build_stand_ins(chooser, forward, True, device)
    _build_stand_ins(chooser, problem, problem.backward, device)
    return plan_for(chooser, Description(problem, Call.typical(problem)), device)[0]


def _build_stand_ins(chooser: Chooser, problem: Problem, lse: bool, device: torch.device) -> None:
    if device.type == "cuda":
        pick, _ = chooser.choose(problem, lse, target_of(device))
        for variant in chooser.stand_ins(pick):
            chooser.binary(variant)
