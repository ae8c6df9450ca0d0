"""Deciding what serves a forward call, once for each signature. Nothing here tunes, times or synchronises."""

import operator
from functools import partial
from typing import Any

from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.runtime import new_lengths, routes
from tunekit.runtime.autograd import with_gradients
from tunekit.runtime.eligibility import (
    computes_nothing,
    may_train,
    needs_gradients,
    why_only_pytorch_can,
    why_pytorch,
    why_too_large,
)
from tunekit.runtime.explanation import Explanation, Tally, by_pytorch, tally_of
from tunekit.runtime.fallback import bare_sdpa, fallback, nested
from tunekit.runtime.inputs.invariance import is_invariant, refuse_if_invariant
from tunekit.runtime.inputs.layout import as_wide_as, at_aligned_addresses, for_kernel, is_ordinary
from tunekit.runtime.inputs.normalise import normalised, restored
from tunekit.runtime.inputs.operands import Operands, backward_of, describe, learns_mask
from tunekit.runtime.inputs.settings import Result, Settings, accepted
from tunekit.runtime.planning import plan_for, plan_for_training
from tunekit.runtime.policy import OBSERVERS, Policy, chooser_for, current_policy, keep_route
from tunekit.runtime.routes import Route, Run, Tensors, known
from tunekit.runtime.torch_private import FakeTensor, in_dispatch_mode, in_function_transform

Fields = tuple[Any, ...]  # those of `Settings`; last ones at their defaults may be left out
_COUNTED_BY_THE_OPERATOR = Tally("", by_kernel=True)


def serve(tensors: Tensors, settings: Fields) -> Any:
    """Any eager call."""
    route = known(tensors, settings)
    if route is None:
        route, tensors = _first_route(tensors, settings)
    _, tally, run = route
    tally.calls += 1
    return run(*tensors)


def route_of(given: Tensors, settings: Fields) -> tuple[Route, Tensors]:
    """What serves the call, and the operands to give it. The caller counts the call, and runs it."""
    route = known(given, settings)
    return (route, given) if route else _first_route(given, settings)


def explanation_of(given: Operands, settings: Settings) -> Explanation:
    given, settings = accepted(given, settings)
    if reason := why_only_pytorch_can(given):
        if not _goes_through_the_operator(given, settings):
            refuse_if_invariant(reason, settings.batch_invariant)
            return by_pytorch(reason)
        if isinstance(given.q, FakeTensor):
            return Explanation("tunekit", "it chooses a kernel when it gets real tensors", kernel="tunekit::attention")
    return _decide(at_aligned_addresses(given), settings, current_policy())[0]


def in_pytorch(settings: Settings, *tensors: Any) -> Result:
    given = Operands(*tensors)
    if any(tensor.is_nested for tensor in given[:3]):
        return nested(given, settings)
    operands, settings, axes = normalised(given, settings)
    return restored(fallback(operands, settings), axes)


def _goes_through_the_operator(given: Operands, settings: Settings) -> bool:
    """Under a dispatch mode or on fake tensors, where PyTorch would serve any call but a batch-invariant one."""
    if not is_invariant(settings.batch_invariant) or in_function_transform():
        return False
    if isinstance(given.q, FakeTensor):
        return True
    return in_dispatch_mode() and all(tensor is None or is_ordinary(tensor) for tensor in given)


def _as_operator(settings: Settings, *tensors: Any) -> Result:
    """Which a dispatch mode can see, as selective checkpointing must, and which still ends in a kernel."""
    from tunekit.runtime.compiled import traced

    return traced(Operands(*tensors), settings)


def _first_route(tensors: Tensors, fields: Fields) -> tuple[Route, Tensors]:
    policy, settings = current_policy(), Settings(*fields)
    if not OBSERVERS and (again := new_lengths.planned(tensors, settings, policy)):
        tally, plan = again
        return keep_route(policy, tensors, fields, tally, plan.__call__), tensors

    given, settings = accepted(Operands(*tensors), settings)
    if reason := why_only_pytorch_can(given):
        if _goes_through_the_operator(given, settings):
            return (routes.never, _COUNTED_BY_THE_OPERATOR, partial(_as_operator, settings)), given
        refuse_if_invariant(reason, settings.batch_invariant)
        return (routes.never, tally_of(by_pytorch(reason)), partial(in_pytorch, settings)), given
    given = at_aligned_addresses(given)
    signature = settings[: len(fields)]
    if route := known(given, signature):  # autocast, or a copy, has made it a known call
        return route, given
    for observer in OBSERVERS:
        observer(*normalised(given, settings)[:2])
    explanation, run = _decide(given, settings, policy)
    tally = tally_of(explanation, settings.interface)
    if not tally.by_kernel and needs_gradients(given):
        run = partial(_counting_the_backward_pass, run, tally)
    return keep_route(policy, given, signature, tally, run), given


def _decide(given: Operands, as_given: Settings, policy: Policy) -> tuple[Explanation, Run]:
    """The returned function holds no tensor, and serves any that a guard finds to be like the given ones."""
    chooser = chooser_for(policy, as_given.table)
    operands, settings, axes = normalised(given, as_given)
    is_normal = axes is None and all(map(operator.is_, operands, given))
    trains = operands.dropout_seed is None and may_train(operands, settings.dropout_p)
    if reason := why_pytorch(operands, settings) or why_too_large(operands, settings):
        explanation, plan = by_pytorch(reason), None
    else:
        laid_out = for_kernel(operands)
        description, device = describe(laid_out, settings), operands.q.device
        if trains:
            mask_shape = None if operands.mask is None else operands.mask.shape
            backward = backward_of(description.problem, bool(settings.deterministic), learns_mask(operands), mask_shape)
            explanation, plan = plan_for_training(chooser, description, backward, device, settings.is_patched)
        else:
            explanation, plan = plan_for(chooser, description, device)

    if plan is None:
        if not computes_nothing(operands, settings):
            refuse_if_invariant(explanation.reason, settings.batch_invariant)
        if given.dropout_seed is not None:
            raise TunekitError(f"kernels were chosen for this call's dropout, and none serves it: {explanation.reason}")
        if not is_normal:
            return explanation, partial(in_pytorch, settings)
        return explanation, bare_sdpa(operands, settings) or (lambda *tensors: fallback(Operands(*tensors), settings))
    run: Run = partial(with_gradients, plan, settings._replace(enable_gqa=True)) if trains else plan.__call__
    if not is_normal or laid_out is not operands:
        return explanation, partial(_through_copies, run, settings)
    if not trains:
        new_lengths.remember(given, as_given, description)
    return explanation, run


def _through_copies(run: Run, settings: Settings, *tensors: Any) -> Result:
    """Kernels get aligned copies with whole head dims, and their results lose the columns that were added."""
    operands, _, axes = normalised(Operands(*tensors), settings)
    result = run(*for_kernel(operands))
    if isinstance(result, Tensor):
        return restored(as_wide_as(result, operands.v), axes)
    return restored((as_wide_as(result[0], operands.v), result[1]), axes)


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
