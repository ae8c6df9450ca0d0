"""What torch's `flex_attention` does under a patch. torch.compile traces this module."""

from typing import Any

import torch
from torch import Tensor

from tunekit.integrations.patch.cards import OTHER_CARD, is_known_to_gain
from tunekit.runtime.eligibility import is_exporting
from tunekit.runtime.flex.entry import by_kernel_or, count_for_torch
from tunekit.runtime.flex.fallback import FlexCall
from tunekit.runtime.torch_private import flex_function

_is_known_to_gain = torch.compiler.assume_constant_result(is_known_to_gain)
_is_exporting = torch.compiler.assume_constant_result(is_exporting)


def attend(*given: Any) -> Any:
    """Takes the fields of `FlexCall`."""
    arguments = FlexCall(*given)
    if _is_exporting():  # an exported program must run without tunekit
        return _by_the_original(arguments)
    if cause := _why_kept(*arguments[:3]):
        return count_for_torch(f"flex_attention keeps the calls with {cause}", _by_the_original, arguments)
    return by_kernel_or(_by_the_original, arguments)


def _why_kept(q: Any, k: Any, v: Any) -> str | None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return "arguments that are invalid"
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):  # under autocast too
        return "inputs of unlike dtypes or devices"
    if flex_function.is_being_debugged():
        return "its debugging switch on"
    return None if _is_known_to_gain(q.device) else OTHER_CARD


def _by_the_original(arguments: FlexCall) -> Any:
    return flex_function.original(*arguments[:-1], return_aux=arguments.return_aux)
