"""A call that differs from an earlier one only in its lengths and strides is not checked and looked up all over again.

Every decode step is such a call, and this spares it over half of its host time.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from math import gcd

from tunekit.bounded import Bounded
from tunekit.kernels.call import ALIGNMENT, UNBOUNDED, Call
from tunekit.kernels.family import Variant
from tunekit.problem import resized
from tunekit.runtime import routes
from tunekit.runtime.explanation import Tally, tally_of
from tunekit.runtime.inputs.invariance import raw_variable
from tunekit.runtime.inputs.operands import Description, Operands, called_again, layout_of
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.launcher import make_plan
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.planning import plan_for
from tunekit.runtime.policy import Policy, chooser_for
from tunekit.runtime.torch_private import Guard, in_forward_ad


@dataclass(slots=True)
class _Checked:
    is_alike: Guard
    description: Description
    latest: tuple[Hashable, Variant, Tally] | None = None  # what the last choice depended on, and what it was


# By the settings, which operands are present, and the variable that asks for batch invariance.
_checked: Bounded[Hashable, tuple[_Checked, ...]] = Bounded(routes.MAX_KEYS)


def remember(given: Operands, settings: Settings, description: Description) -> None:
    """A forward call that a kernel serves with no copy. With a mask or a packed batch, more varies with a length."""
    if not description.problem.mask and settings.max_seqlens is None:
        key = settings, routes.for_guard(given)[1], raw_variable()
        earlier = _checked.get(key, ())[: routes.MAX_LAYOUTS - 1]
        _checked.keep(key, (_Checked(routes.guard(given, resizable=3), description), *earlier))


def planned(tensors: routes.Tensors, settings: Settings, policy: Policy) -> tuple[Tally, Plan] | None:
    """For the arguments of `routes.known`. None unless a kernel takes these operands as they are."""
    if (earlier := _one_like(tensors, settings)) is None:
        return None
    problem, call = earlier.description
    call = called_again(call, tensors)
    if not _suits_a_kernel(tensors, call):
        return None

    chooser, layout, device = chooser_for(policy, settings.table), layout_of(call.q_strides), tensors[0].device
    grounds, latest = (chooser, layout, chooser.class_of_lengths(problem, call.seq, call.kv_seq)), earlier.latest
    if latest is not None and latest[0] == grounds:
        return latest[2], make_plan(latest[1], call, device)
    explanation, plan = plan_for(chooser, Description(resized(problem, call.seq, call.kv_seq, layout), call), device)
    if plan is None:
        return None
    tally = tally_of(explanation, settings.interface)
    earlier.latest = grounds, plan.variant, tally
    return tally, plan


def _one_like(tensors: routes.Tensors, settings: Settings) -> _Checked | None:
    try:
        present, places = routes.for_guard(tensors)
        candidates = _checked.get((settings, places, raw_variable()), ())
    except (AttributeError, TypeError):  # not dense tensors, or not hashable
        return None
    for earlier in candidates:
        if earlier.is_alike(*present) and not in_forward_ad():
            return earlier
    return None


def _suits_a_kernel(tensors: routes.Tensors, call: Call) -> bool:
    q, k, v = tensors[:3]
    has_valid_lengths = 0 < call.seq < UNBOUNDED and 0 < call.kv_seq == v.shape[2] < UNBOUNDED
    qk_step = gcd(*call.q_strides, *call.k_strides) * q.itemsize
    v_step = gcd(*call.v_strides) * v.itemsize
    return has_valid_lengths and gcd(q.data_ptr(), k.data_ptr(), v.data_ptr(), qk_step, v_step) % ALIGNMENT == 0
