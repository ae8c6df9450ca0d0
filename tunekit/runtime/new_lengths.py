"""A call that differs from an earlier one only in its lengths and strides is not checked all over again.

Every decode step is such a call, and this spares it two fifths of its host time.
"""

from collections.abc import Hashable
from math import gcd

from tunekit.bounded import Bounded
from tunekit.kernels.call import ALIGNMENT, UNBOUNDED, Call
from tunekit.runtime import routes
from tunekit.runtime.inputs.invariance import raw_variable
from tunekit.runtime.inputs.operands import Description, Operands, described_again
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.torch_private import Guard, in_forward_ad

# By the settings, which operands are present, and the variable that asks for batch invariance.
_checked: Bounded[Hashable, tuple[tuple[Guard, Description], ...]] = Bounded(routes.MAX_KEYS)


def remember(given: Operands, settings: Settings, description: Description) -> None:
    """A forward call that a kernel serves with no copy. With a mask or a packed batch, more varies with a length."""
    if not description.problem.mask and settings.max_seqlens is None:
        key = settings, routes.for_guard(given)[1], raw_variable()
        earlier = _checked.get(key, ())[: routes.MAX_LAYOUTS - 1]
        _checked.keep(key, ((routes.guard(given, resizable=3), description), *earlier))


def description_of(tensors: routes.Tensors, settings: Hashable) -> Description | None:
    """For the arguments of `routes.known`. None unless a kernel can take these operands as they are."""
    try:
        present, places = routes.for_guard(tensors)
        candidates = _checked.get((settings, places, raw_variable()), ())
    except (AttributeError, TypeError):  # not dense tensors, or not hashable
        return None
    for is_alike, earlier in candidates:
        if is_alike(*present) and not in_forward_ad():
            description = described_again(earlier, tensors)
            return description if _suits_a_kernel(tensors, description.call) else None
    return None


def _suits_a_kernel(tensors: routes.Tensors, call: Call) -> bool:
    q, k, v = tensors[:3]
    has_valid_lengths = 0 < call.seq < UNBOUNDED and 0 < call.kv_seq == v.shape[2] < UNBOUNDED
    qk_step = gcd(*call.q_strides, *call.k_strides) * q.itemsize
    v_step = gcd(*call.v_strides) * v.itemsize
    return has_valid_lengths and gcd(q.data_ptr(), k.data_ptr(), v.data_ptr(), qk_step, v_step) % ALIGNMENT == 0
