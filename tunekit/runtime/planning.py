"""From a described call to the plan that serves it, and `warmup`, which does that ahead of the calls."""

import os
from dataclasses import replace
from functools import lru_cache

import torch

from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.call import Call
from tunekit.kernels.cuda.forward.parts import MAX_DIM
from tunekit.problem import SDPA_FEATURES, Problem
from tunekit.runtime.explanation import Explanation, by_pytorch
from tunekit.runtime.inputs.operands import Description
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.launch.planner import make_plan
from tunekit.runtime.policy import KERNEL_DEVICES, chooser_for, current_policy
from tunekit.select.choice import Chooser
from tunekit.select.forms import padded, passes
from tunekit.shapes import read_shapes
from tunekit.table import SHIPPED_NAME

TOO_WIDE = f"a head dim is above {MAX_DIM}"
_name = lru_cache(maxsize=1024)(str)


def planned(
    chooser: Chooser, description: Description, device: torch.device, *, or_sdpa: bool = False
) -> tuple[Explanation, Plan | None]:
    """No plan means PyTorch. A backward pass follows a forward kernel, so SDPA takes it over only with `or_sdpa`."""
    problem, call = description
    while True:
        pick, binary = chooser.choose(problem, call.lse or (problem.backward and not or_sdpa), target_of(device))
        variant, match = pick.variant, None if pick.entry is None else pick.entry.match
        if variant is None:
            reason = TOO_WIDE if max(problem.dim, problem.v_dim) > MAX_DIM else pick.reason
            return Explanation("torch", reason, match=match), None
        try:
            plan = make_plan(variant, call, device, binary)
        except BuildError as error:
            chooser.give_up(variant, error)
            continue
        stale = chooser.is_stale(pick, binary)
        reason = f"{pick.reason}, which is stale: run `tunekit refresh`" if stale else pick.reason
        kernel = f"{_name(variant)} (stale)" if stale else _name(variant)
        return Explanation("tunekit", reason, variant.family.name, dict(variant.config), match, stale, kernel), plan


def why_pytorch_trains(
    chooser: Chooser, forward: Problem, lse: bool, deterministic: bool, device: torch.device
) -> str | None:
    """Why PyTorch serves both passes of this call, or None once a kernel for its backward pass has been loaded."""
    beyond_sdpa = lse or deterministic or not forward.spec.features <= SDPA_FEATURES  # SDPA has only a global switch
    backward = replace(forward, backward=True, deterministic=deterministic, sinks=False)
    explanation, plan = planned(chooser, Description(backward, Call.typical(backward)), device, or_sdpa=not beyond_sdpa)
    return None if plan else f"for the backward pass, {explanation.reason}"


def warmup(
    shapes_file: str | os.PathLike[str] | None = None, *, device: torch.device | str | int | None = None
) -> list[Explanation]:
    """Build and load what serves each row of a shapes file, or else each of your table's entries for this GPU.

    The shipped entries are loaded only where no other table has one for this GPU.
    """
    problems = [shape.problem for shape in read_shapes(shapes_file)] if shapes_file is not None else None
    where = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    if where.type not in KERNEL_DEVICES:
        return [by_pytorch(f"the tensors are on {where.type}")] * len(problems or ())
    if where.type == "cuda" and where.index is None:
        where = torch.device("cuda", torch.cuda.current_device())
    chooser = chooser_for(current_policy(), None)
    if problems is None:
        target = target_of(where)
        entries = chooser.table.serving(target.gpu, target.arch)
        own = [entry for entry in entries if entry.source != SHIPPED_NAME]
        problems = [entry.problem for entry in own or entries]
    return [_warm_up(chooser, padded(problem), where) for problem in problems]


def _warm_up(chooser: Chooser, problem: Problem, device: torch.device) -> Explanation:
    """A backward problem brings its forward pass along, which then gives the LSE."""
    if problem.backward:
        problem, forward = passes(problem)
        if reason := why_pytorch_trains(chooser, forward, False, problem.deterministic, device):
            return by_pytorch(reason)
        _load(chooser, forward, Call.typical(forward)._replace(lse=True), device)
    return _load(chooser, problem, Call.typical(problem), device)


def _load(chooser: Chooser, problem: Problem, call: Call, device: torch.device) -> Explanation:
    explanation, _ = planned(chooser, Description(problem, call), device)
    if device.type == "cuda":
        pick, _ = chooser.choose(problem, call.lse, target_of(device))
        for variant in chooser.stand_ins(pick):
            chooser.binary(variant)
    return explanation
