"""A chunk of a prompt by FlashAttention-2, whose causality aligns bottom right. SDPA would take a mask for it.

It is what SDPA runs for `causal_lower_right`. On Hopper a kernel serves these calls, so this is for the other cards.
"""

import torch
from torch import Tensor

from tunekit.runtime.cudnn_faults import guard_gradient
from tunekit.runtime.eligibility import needs_gradients
from tunekit.runtime.inputs.layout import PLAIN_TYPES, readable, unexpanded
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import HALF, Settings
from tunekit.runtime.torch_private import in_function_transform
from tunekit.runtime.torch_private.sdpa_operator import causal_flash_sdpa
from tunekit.select.untuned import flash_takes_heads
from tunekit.table.gpus import posed_arch


def is_flash_chunk(operands: Operands, settings: Settings) -> bool:
    """Of a call whose scores SDPA can compute."""
    q, k, v = operands[:3]
    if not (q.is_cuda and q.dtype in HALF and type(q) in PLAIN_TYPES) or in_function_transform():
        return False
    if not (torch.compiler.is_dynamo_compiling() or torch.backends.cuda.flash_sdp_enabled()):
        return False
    if not (settings.is_causal and settings.align == "bottom_right" and q.shape[2] < k.shape[2]):
        return False
    if any(each is not None for each in (operands.mask, operands.q_lengths, operands.kv_lengths, settings.window_size)):
        return False
    if settings.dropout_p > 0 or not settings.scale > 0:
        return False
    major = torch.cuda.get_device_properties(q.device).major
    is_other_card = major == 8 or major > 9 or posed_arch() is not None
    return is_other_card and flash_takes_heads(q.shape[3], v.shape[3], needs_gradients(operands))


def flash_chunk(operands: Operands, scale: float | None) -> Tensor:
    q, k, v = (readable(unexpanded(each)) for each in operands[:3])
    return guard_gradient(causal_flash_sdpa(q, k, v, scale))
