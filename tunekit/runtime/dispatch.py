"""Deciding what serves a call, once for each signature. Nothing here tunes, times or synchronises."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime import new_lengths, routes
from tunekit.runtime.autograd import Gradients, Training
from tunekit.runtime.eligibility import needs_gradients, why_only_pytorch_can, why_pytorch, why_too_large
from tunekit.runtime.explanation import Explanation, Tally, by_pytorch, tally_of
from tunekit.runtime.fallback import bare_sdpa, fallback, nested
from tunekit.runtime.inputs.layout import at_aligned_addresses, for_kernel
from tunekit.runtime.inputs.normalise import normalised, restored
from tunekit.runtime.inputs.operands import Operands, describe
from tunekit.runtime.inputs.settings import Result, Settings, accepted
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.planning import planned, why_pytorch_trains
from tunekit.runtime.policy import Policy, chooser_for, current_policy
from tunekit.runtime.routes import Route
from tunekit.runtime.torch_private import in_forward_ad
from tunekit.select.choice import Chooser

# Each is told of every forward call, on normalised operands. While there is one, no route is kept.
OBSERVERS: list[Callable[[Operands, Settings], None]] = []

Run = Callable[..., Any]  # takes the fields of `Operands`; absent last ones may be left out


def serve(given: Operands, settings: Settings, out: Tensor | None = None) -> Result:
    """Any eager call. With `out`, which has the output's shape and dtype, the output is written there."""
    (_, tally, run), operands = route_of(given, settings)
    tally.calls += 1
    if out is None:
        return run(*operands)  # type: ignore[no-any-return]
    if isinstance(run, Plan) and out.stride() == run.results[0].strides and out.data_ptr() % ALIGNMENT == 0:
        others = [result.empty(out.device) for result in run.results[1:]]
        run.into([out, *others], operands)
        return (out, *others) if others else out  # type: ignore[return-value]
    result = run(*operands)
    return out.copy_(result) if isinstance(result, Tensor) else (out.copy_(result[0]), result[1])


def route_of(tensors: Sequence[Any], settings: Sequence[Any]) -> tuple[Route, Sequence[Any]]:
    """What serves the call, and the operands to give it. The caller counts the call, and runs it.

    The arguments are those of `routes.known`.
    """
    if not in_forward_ad() and (route := routes.known(tensors, settings) or _at_new_lengths(tensors, settings)):
        return route, tensors
    given, settings = accepted(Operands(*tensors), Settings(*settings))
    if reason := why_only_pytorch_can(given):
        return (routes.never, tally_of(by_pytorch(reason)), partial(_in_pytorch, settings)), given
    given = at_aligned_addresses(given)
    return routes.known(given, settings) or _new_route(given, settings), given


def serve_backward(operands: Operands, settings: Settings) -> Gradients:
    """The backward pass of a forward kernel, on that call's normalised operands with the backward pass's own."""
    if settings.deterministic is None:
        settings = settings._replace(deterministic=torch.are_deterministic_algorithms_enabled())
    operands = at_aligned_addresses(operands)
    _, tally, run = routes.known(operands, settings) or _new_route(operands, settings)
    tally.calls += 1
    return run(*operands)  # type: ignore[no-any-return]


def explanation_of(given: Operands, settings: Settings) -> Explanation:
    given, settings = accepted(given, settings)
    if reason := why_only_pytorch_can(given):
        return by_pytorch(reason)
    return _decide(at_aligned_addresses(given), settings, current_policy())[0]


def in_pytorch(given: Operands, settings: Settings) -> Result:
    if any(tensor.is_nested for tensor in given[:3]):
        return nested(given, settings)
    operands, settings, axes = normalised(given, settings)
    return restored(fallback(operands, settings), axes)


def _in_pytorch(settings: Settings, *tensors: Any) -> Result:
    return in_pytorch(Operands(*tensors), settings)


def _at_new_lengths(tensors: Sequence[Any], settings: Sequence[Any]) -> Route | None:
    if (description := new_lengths.description_of(tensors, settings)) is None:
        return None
    settings, policy = Settings(*settings), current_policy()
    explanation, plan = planned(chooser_for(policy, settings.table), description, tensors[0].device)
    return None if plan is None else _kept(tensors, settings, policy, tally_of(explanation), plan)


def _new_route(given: Operands, settings: Settings) -> Route:
    policy = current_policy()
    explanation, run = _decide(given, settings, policy)
    tally = tally_of(explanation)
    if not tally.by_kernel and needs_gradients(given):
        run = partial(_counting_the_backward_pass, run, tally)
    if isinstance(run, Plan):
        new_lengths.remember(given, settings)
    return _kept(given, settings, policy, tally, run)


def _kept(tensors: Sequence[Any], settings: Settings, policy: Policy, tally: Tally, run: Run) -> Route:
    route = routes.guard(tensors), tally, run
    with routes.LOCK:
        if OBSERVERS and (given := Operands(*tensors)).d_out is None:
            for observer in OBSERVERS:
                observer(*normalised(given, settings)[:2])
        if policy is current_policy() and not OBSERVERS:
            routes.remember(tensors, settings, route)
    return route


def _decide(given: Operands, settings: Settings, policy: Policy) -> tuple[Explanation, Run]:
    """The returned function holds no tensor, and serves any that a guard finds to be like the given ones."""
    chooser = chooser_for(policy, settings.table)
    operands, settings, axes = normalised(given, settings)
    if reason := why_pytorch(operands, settings) or why_too_large(operands, settings):
        explanation = by_pytorch(reason)
    else:
        laid_out = for_kernel(operands)
        if _trains(operands, settings):
            explanation, run = _plan_training(chooser, laid_out, settings)
        else:
            explanation, run = planned(chooser, describe(laid_out, settings), operands.q.device)
        if run is not None:
            as_given = axes is None and _same(laid_out, given)
            return explanation, run if as_given else partial(_through_copies, run, settings)
    if given.d_out is not None or given.dropout_seed is not None:
        cause = "kernels were chosen for both passes of this call, and now none serves one of them"
        raise TunekitError(f"{cause}: {explanation.reason}")
    if axes is None and _same(operands, given):
        return explanation, bare_sdpa(operands, settings) or (lambda *tensors: fallback(Operands(*tensors), settings))
    return explanation, partial(_in_pytorch, settings)


def _trains(operands: Operands, settings: Settings) -> bool:
    """Dropout counts also with no gradients: checkpointing runs a call both ways, and must drop the same weights."""
    if operands.d_out is not None or operands.dropout_seed is not None:
        return False
    return settings.dropout_p > 0 or needs_gradients(operands)


def _plan_training(chooser: Chooser, operands: Operands, settings: Settings) -> tuple[Explanation, Run | None]:
    description, device = describe(operands, settings._replace(return_lse=True)), operands.q.device
    if reason := why_pytorch_trains(
        chooser, description.problem, settings.return_lse, bool(settings.deterministic), device
    ):
        return by_pytorch(reason), None
    explanation, plan = planned(chooser, description, device)
    if plan is None:
        return explanation, None
    return explanation, Training(plan, _backward, settings._replace(enable_gqa=True))


def _backward(operands: Operands, settings: Settings) -> Gradients:
    """As an operator where more than numbers is asked for: under vmap or a mode, or for a second derivative."""
    if torch.is_grad_enabled() or why_only_pytorch_can(operands):
        from tunekit.runtime.operators import backward_by_operator

        return backward_by_operator(operands, settings)
    return serve_backward(operands, settings)


def _same(ours: Operands, theirs: Operands) -> bool:
    return ours is theirs or all(map(operator.is_, ours, theirs))


def _through_copies(run: Run, settings: Settings, *tensors: Any) -> Any:
    """Kernels get aligned copies with whole head dims, and their results lose the columns that were added."""
    operands, _, axes = normalised(Operands(*tensors), settings)
    result = run(*for_kernel(operands))
    if operands.d_out is not None:
        return tuple(map(_as_wide_as, result, operands[:3]))
    if isinstance(result, Tensor):
        return restored(_as_wide_as(result, operands.v), axes)
    return restored((_as_wide_as(result[0], operands.v), result[1]), axes)


def _as_wide_as(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if tensor.shape[-1] == other.shape[-1] else tensor[..., : other.shape[-1]].clone()


def _counting_the_backward_pass(run: Run, tally: Tally, *tensors: Any) -> Any:
    result = run(*tensors)
    count_backward_pass(result if isinstance(result, Tensor) else result[0], tally)
    return result


def count_backward_pass(out: Tensor, tally: Tally) -> None:
    """That of an output which PyTorch has computed, when it comes."""

    def count(_: object) -> None:
        tally.calls += 1

    if node := out.grad_fn:
        node.register_prehook(count)
