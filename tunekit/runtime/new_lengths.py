"""A call that differs from an earlier one only in its lengths and strides is not checked all over again.

Every decode step is such a call.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

from tunekit.bounded import Bounded
from tunekit.kernels.call import ALIGNMENT, UNBOUNDED, Call
from tunekit.runtime import routes
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Description, Operands, describe, described_again
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.torch_private import Guard

# By the settings, and by which operands are present.
_checked: Bounded[tuple[object, ...], tuple[tuple[Guard, Description], ...]] = Bounded(routes.MAX_KEYS)


def remember(given: Operands, settings: Settings) -> None:
    """A forward call that a kernel serves with no copy. With a mask or a packed batch, more varies with a length."""
    if given.mask is None and given.d_out is None and settings.max_seqlens is None:
        key, description = _key(given, settings), describe(given, normalised(given, settings)[1])
        earlier = _checked.get(key, ())[: routes.MAX_LAYOUTS - 1]
        _checked.keep(key, ((routes.guard(given, resizable=3), description), *earlier))


def description_of(given: Sequence[Any], settings: Sequence[Any]) -> Description | None:
    """For the arguments of `routes.known`. None unless a kernel can take these operands as they are."""
    present = [tensor for tensor in given if tensor is not None]
    try:
        candidates = () if routes.any_nested(present) else _checked.get(_key(given, settings), ())
    except (AttributeError, TypeError):  # not tensors, or not hashable
        return None
    for is_alike, earlier in candidates:
        if is_alike(*present):
            description = described_again(earlier, given)
            call = description.call
            return description if _has_valid_lengths(given, call) and _is_aligned(given, call) else None
    return None


def _key(given: Sequence[Any], settings: Sequence[Any]) -> tuple[object, ...]:
    return (settings, *routes.places_present(given))


def _has_valid_lengths(given: Sequence[Any], call: Call) -> bool:
    return 0 < call.seq < UNBOUNDED and 0 < call.kv_seq == given[2].shape[2] < UNBOUNDED


def _is_aligned(given: Sequence[Any], call: Call) -> bool:
    q, k, v = given[:3]
    qk_step = gcd(*call.q_strides, *call.k_strides) * q.itemsize
    v_step = gcd(*call.v_strides) * v.itemsize
    return gcd(q.data_ptr(), k.data_ptr(), v.data_ptr(), qk_step, v_step) % ALIGNMENT == 0
