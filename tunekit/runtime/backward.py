"""The backward pass of a forward kernel, as a function and as an opaque operator of PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.functions.learned import learned_slots
from tunekit.kernels.tensors import CAPTURED, GRADIENTS
from tunekit.runtime import routes
from tunekit.runtime.eligibility import why_only_pytorch_can
from tunekit.runtime.explanation import tally_of
from tunekit.runtime.inputs.layout import as_wide_as, at_aligned_addresses, for_kernel, with_strides
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Operands, describe, strides_like
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.planning import plan_for
from tunekit.runtime.policy import chooser_for, current_policy, keep_route
from tunekit.runtime.schema import flattened, schema, unflattened
from tunekit.runtime.torch_private.custom_operators import shorten_calls_without_gradients


def serve_backward(operands: Operands, settings: Settings, *, or_by_operator: bool = False) -> tuple[Tensor, ...]:
    """On the forward call's normalised operands with the backward pass's own. Gives the kernel's results in order.

    `or_by_operator` is for callers above the dispatcher, whose tensors may be a tracer's, vmap's or a mode's.
    """
    if settings.deterministic is None:
        settings = settings._replace(deterministic=torch.are_deterministic_algorithms_enabled())
    route = routes.known(operands, settings)  # whose guard rules all those out
    if route is None and or_by_operator and why_only_pytorch_can(operands):
        return backward_op(*flattened(operands, settings))  # type: ignore[no-any-return]
    aligned = at_aligned_addresses(operands)
    if route is None or aligned is not operands:
        route = routes.known(aligned, settings) or _new_route(aligned, settings)
    _, tally, run = route
    tally.calls += 1
    return run(*aligned)  # type: ignore[no-any-return]


def _new_route(operands: Operands, settings: Settings) -> routes.Route:
    policy, laid_out = current_policy(), for_kernel(operands)
    description = describe(laid_out, normalised(operands, settings)[1])
    explanation, plan = plan_for(chooser_for(policy, settings.table), description, operands.q.device)
    if plan is None:
        raise TunekitError(
            f"a kernel served this call's forward pass, and none serves its backward: {explanation.reason}"
        )
    run = plan.__call__ if laid_out is operands else partial(_through_copies, plan)
    return keep_route(policy, operands, settings, tally_of(explanation, settings.interface), run)


def _through_copies(run: routes.Run, *tensors: Any) -> tuple[Tensor, ...]:
    operands = Operands(*tensors)
    results = run(*for_kernel(operands))
    return *map(as_wide_as, results, _differentiated(operands)), *results[len(GRADIENTS) :]


def _differentiated(operands: Operands) -> list[Tensor]:
    return [getattr(operands, name) for name in GRADIENTS]


def learned_tensors(operands: Operands, settings: Settings) -> dict[str, Tensor]:
    """Those that the score_mod learns, by their names, in the order in which `d_learned` holds their gradients."""
    return {CAPTURED[slot]: getattr(operands, CAPTURED[slot]) for slot in learned_slots(settings.score_mod)}


@torch.library.custom_op("tunekit::attention_backward", mutates_args=(), schema=schema(results=len(GRADIENTS) + 1))
def backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    """The last result is `d_mask` or `d_learned`, and empty if the call has neither."""
    operands, settings = unflattened(arguments)
    with torch.no_grad():
        results = serve_backward(operands, settings)
    pairs = zip(results, _differentiated(operands), strict=False)
    last = results[-1].contiguous() if len(results) > len(GRADIENTS) else operands.q.new_empty(0)
    return *(with_strides(gradient, strides_like(x, x.shape[-1])) for gradient, x in pairs), last


@backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    operands, settings = unflattened(arguments)
    last = operands.q.new_empty(0)
    if settings.mask_gradient and operands.mask is not None:
        last = operands.mask.new_empty(operands.mask.shape)
    if captured := learned_tensors(operands, settings):
        last = last.new_empty(sum(tensor.numel() for tensor in captured.values()), dtype=torch.float32)
    return *(x.new_empty_strided(x.shape, strides_like(x, x.shape[-1])) for x in _differentiated(operands)), last


def _refuse_second_derivative(ctx: Any, *_: Tensor) -> None:
    raise RuntimeError("the derivative for tunekit::attention_backward is not implemented, as for SDPA's fused kernels")


backward_op.register_autograd(_refuse_second_derivative)
shorten_calls_without_gradients(backward_op)
