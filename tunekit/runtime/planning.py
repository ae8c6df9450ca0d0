"""From a described call to the plan that serves it."""

import torch

from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.call import MAX_DIM, Call
from tunekit.problem import SDPA_FEATURES, Problem
from tunekit.runtime.explanation import Explanation, by_pytorch
from tunekit.runtime.flash_backward import by_flash_attention
from tunekit.runtime.inputs.operands import Description
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.launch.launcher import make_plan
from tunekit.runtime.launch.plan import Plan
from tunekit.select.choice import Chooser
from tunekit.select.first_check import UncheckedError, require_sound
from tunekit.select.forms import twins
from tunekit.select.prediction import Pick
from tunekit.select.stale import refresh_command
from tunekit.select.untuned import guard_is_costly

TOO_WIDE = f"a head dim is above {MAX_DIM}"


def plan_for(
    chooser: Chooser, description: Description, device: torch.device, *, or_sdpa: bool = False
) -> tuple[Explanation, Plan | None]:
    """No plan means PyTorch. A backward pass follows a forward kernel, so SDPA takes it over only with `or_sdpa`.

    In a backward pass, `Call.lse` says that the LSE may have a gradient.
    """
    problem, call = description
    if handed_over := by_flash_attention(chooser, description, device):
        return by_pytorch("FlashAttention-2 has the faster backward pass for this packed batch"), handed_over
    while True:
        pick, binary = chooser.choose(problem, call.lse or (problem.backward and not or_sdpa), target_of(device))
        variant, match = pick.variant, None if pick.entry is None else pick.entry.match
        if variant is None:
            is_too_wide = problem.v_dim > MAX_DIM or (problem.dim > MAX_DIM and not problem.latent)
            reason = TOO_WIDE if is_too_wide else pick.reason
            return Explanation("torch", reason, match=match), None
        try:
            _check_with_room(pick, binary, device)
            plan = make_plan(variant, call, device, binary)
        except BuildError as error:
            chooser.give_up(variant, error)
            continue
        stale = chooser.is_stale(pick, binary)
        reason = pick.reason
        if stale and pick.entry:
            reason += f", which is stale: run `{refresh_command(pick.entry)}`"
        kernel = f"{variant} (stale)" if stale else str(variant)
        return Explanation("tunekit", reason, variant.family.name, dict(variant.config), match, stale, kernel), plan


def plan_for_training(
    chooser: Chooser, forward: Description, backward: Problem, device: torch.device, is_patched: bool = False
) -> tuple[Explanation, Plan | None]:
    """That of the forward pass, with the LSE, once a kernel for the backward pass has been loaded too."""
    problem, call = forward
    sdpa_can = not (call.lse or backward.deterministic) and problem.spec.features <= SDPA_FEATURES
    or_sdpa = sdpa_can and (is_patched or not guard_is_costly(backward, target_of(device)))
    for each in (backward, *twins(backward)):
        typical = Call.typical(each)._replace(lse=call.lse, scale=call.scale)
        explanation, plan = plan_for(chooser, Description(each, typical), device, or_sdpa=or_sdpa)
        if plan is None:
            return by_pytorch(f"for the backward pass, {explanation.reason}"), None
    return plan_for(chooser, Description(problem, call._replace(lse=True)), device)


def _check_with_room(pick: Pick, binary: Binary | None, device: torch.device) -> None:
    """The check's process needs memory of its own. On a full card, torch's allocator often has some to spare."""
    try:
        require_sound(pick, binary)
    except UncheckedError:
        reserved = torch.cuda.memory_reserved(device)
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()
        if torch.cuda.memory_reserved(device) == reserved:
            raise
        require_sound(pick, binary)
