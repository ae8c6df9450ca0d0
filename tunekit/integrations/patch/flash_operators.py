"""Serving the operators at which torch's `varlen_attn` and the functions of flash-attn 2.7 and later end.

Their Python functions, autograd and graphs stay as they are. Each pass is decided alone: the forward one saves what
the original would, an output and an LSE that is +inf for a row with no key.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.patch import state
from tunekit.integrations.patch.cards import OTHER_CARD, is_known_to_gain
from tunekit.integrations.patch.flash_calls import (
    UNUSUAL,
    head_major,
    may_have_rows_without_keys,
    operands_of,
    route_key,
    translated,
)
from tunekit.kernels.call import ALIGNMENT, ceil_div
from tunekit.runtime import routes
from tunekit.runtime.eligibility import why_pytorch, why_too_large
from tunekit.runtime.explanation import Explanation, by_pytorch, tally_of
from tunekit.runtime.inputs.invariance import refuse_if_invariant
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Operands, describe
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.plan import Layout, Plan
from tunekit.runtime.planning import plan_for
from tunekit.runtime.policy import OBSERVERS, Policy, chooser_for, current_policy, keep_route
from tunekit.runtime.torch_private.custom_operators import Original, intercept
from tunekit.runtime.torch_private.sdpa_operator import UNPATCHED

Named = dict[str, Any]
Pass = Callable[[Any, Named], Any]  # of a plan. It gives the operator's results

_TILE = 128  # to which flash-attn pads the sums that its backward operators return


def _forward(plan: Plan, named: Named, q: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(q), plan.results[1].empty(plan.device)
    _run_into(plan, [head_major(out), lse], operands_of(named))
    if may_have_rows_without_keys(named):
        lse.nan_to_num_(math.nan, posinf=math.inf, neginf=math.inf)
    return out, lse


def _backward(plan: Plan, named: Named, gradients: Sequence[Tensor]) -> None:
    operands = operands_of(named)
    if operands.saved_lse is not None and may_have_rows_without_keys(named):
        lse = operands.saved_lse.nan_to_num(math.nan, posinf=-math.inf, neginf=-math.inf)
        operands = operands._replace(saved_lse=lse)
    _run_into(plan, [head_major(gradient) for gradient in gradients], operands)


def _varlen_attn_forward(plan: Plan, named: Named) -> tuple[Tensor, ...]:
    q = named["query"]
    return *_forward(plan, named, q), q.new_empty(2, dtype=torch.uint64)  # the last is for dropout


def _varlen_attn_backward(plan: Plan, named: Named) -> tuple[Tensor, ...]:
    gradients = tuple(torch.empty_like(named[name]) for name in ("query", "key", "value"))
    _backward(plan, named, gradients)
    return gradients


def _flash_attn_forward(plan: Plan, named: Named) -> tuple[Tensor, ...]:
    q = named["q"]
    weights, rng_state = q.new_empty(0), q.new_empty(2, dtype=torch.int64)  # both are for dropout
    return *_forward(plan, named, q), weights, rng_state


def _flash_attn_backward(plan: Plan, named: Named) -> Tensor:
    """The result is the scratch space of flash-attn's kernels, which its functions drop. NaN shows any other use."""
    _backward(plan, named, [named["dq"], named["dk"], named["dv"]])
    call = plan.call
    q: Tensor = named["q"]
    shape: tuple[int, ...] = (call.batch, call.heads, ceil_div(call.q_rows, _TILE) * _TILE)
    if q.ndim == 3:
        shape = (call.heads, call.q_rows + _TILE * call.batch)
    return q.new_full(shape, math.nan, dtype=torch.float32)


_OPERATORS: dict[str, tuple[str, Pass]] = {
    "torch_attn::_varlen_attn": ("varlen_attn", _varlen_attn_forward),
    "torch_attn::_varlen_attn_backward": ("varlen_attn", _varlen_attn_backward),
    "flash_attn::_flash_attn_forward": ("flash-attn", _flash_attn_forward),
    "flash_attn::_flash_attn_varlen_forward": ("flash-attn", _flash_attn_forward),
    "flash_attn::_flash_attn_backward": ("flash-attn", _flash_attn_backward),
    "flash_attn::_flash_attn_varlen_backward": ("flash-attn", _flash_attn_backward),
}


@cache
def install() -> None:
    """It imports neither library. While no patch asks for them, calls are passed on."""
    for name, (interface, by_kernel) in _OPERATORS.items():
        intercept(name, partial(_serve, interface, by_kernel))


def _serve(interface: str, by_kernel: Pass, original: Original, named: Named) -> Any:
    if not state.serving_all or UNPATCHED.get() or named["q" if "q" in named else "query"].is_meta:
        return original()
    tensors, signature = route_key(named)
    _, tally, plan = routes.known(tensors, signature) or _new_route(interface, named)
    result = by_kernel(plan, named) if tally.by_kernel else original()
    tally.calls += 1
    return result


def _new_route(interface: str, named: Named) -> routes.Route:
    policy, call = current_policy(), translated(named)
    plan: Any
    explanation, plan = (_kept(interface, call), None) if isinstance(call, str) else _decide(interface, *call, policy)
    if plan is None and "out" not in named:  # no promise covers a backward pass
        refuse_if_invariant(explanation.reason)
    if isinstance(call, str):  # perhaps for what no guard sees, such as an address
        return routes.never, tally_of(explanation, interface), routes.never
    return keep_route(policy, *route_key(named), tally_of(explanation, interface), plan)


def _decide(interface: str, operands: Operands, settings: Settings, policy: Policy) -> tuple[Explanation, Any]:
    """Tables hold no time of the original. So kernels serve only where they are known to be well ahead of it.

    Where batch invariance is asked for, they serve at any speed.
    """
    try:
        _, settings, _ = normalised(operands, settings)
    except TunekitError:
        return _kept(interface, UNUSUAL), None
    device = operands.q.device
    if min(settings.max_seqlens or (0,)) < 0:
        return _kept(interface, UNUSUAL), None
    if reason := why_pytorch(operands, settings) or why_too_large(operands, settings):
        return by_pytorch(reason), None
    if not (is_known_to_gain(device) or settings.batch_invariant):
        return _kept(interface, OTHER_CARD), None
    for observer in OBSERVERS:
        observer(operands, settings)
    explanation, plan = plan_for(chooser_for(policy, None), describe(operands, settings), device)
    if plan is not None and explanation.match is None and not settings.batch_invariant:
        return _kept(interface, "no entry of the table near them"), None
    return explanation, plan


def _kept(interface: str, cause: str) -> Explanation:
    return by_pytorch(f"{interface} keeps the calls with {cause}")


def _run_into(plan: Plan, results: Sequence[Tensor], operands: Operands) -> None:
    pairs = zip(results, plan.results, strict=True)
    written = [result if _has_layout(result, layout) else layout.empty(plan.device) for result, layout in pairs]
    plan.into(written, operands)
    for result, source in zip(results, written, strict=True):
        if result is not source:
            result.copy_(source)


def _has_layout(tensor: Tensor, layout: Layout) -> bool:
    return tensor.stride() == layout.strides and tensor.data_ptr() % ALIGNMENT == 0
