"""The calls that no kernel can serve, whatever the table holds. torch.compile traces `why_pytorch`."""

import torch

from tunekit.kernels.call import UNBOUNDED
from tunekit.kernels.tensors import CAPTURED, GRADIENTS
from tunekit.runtime.inputs.layout import is_ordinary, is_readable_in_place
from tunekit.runtime.inputs.operands import Operands, out_dtype
from tunekit.runtime.inputs.settings import HALF, Settings
from tunekit.runtime.policy import KERNEL_DEVICES
from tunekit.runtime.torch_private import in_dispatch_mode, in_forward_ad, in_function_transform

DIFFERENTIABLE = (*GRADIENTS, "mask", *CAPTURED, "sinks")  # the last by PyTorch, from the kernels' LSE


def needs_gradients(operands: Operands) -> bool:
    return torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in operands if tensor is not None]


def may_train(operands: Operands, dropout_p: float) -> bool:
    """Dropout counts also with no gradients: checkpointing runs a call both ways, and must drop the same weights."""
    return dropout_p > 0 or needs_gradients(operands)


def why_only_pytorch_can(given: Operands) -> str | None:
    """Why the call means more than its tensors' memory, so that only PyTorch's operators can carry it out."""
    if in_function_transform() or in_forward_ad():
        return "a function transform or forward-mode AD is active"
    if in_dispatch_mode() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "a tracer or dispatch mode is active"
    for tensor in given:
        if tensor is not None and not is_ordinary(tensor):
            return "an input is nested or a tensor subclass"
    return None


def may_read_on_host(device: torch.device | str) -> bool:
    """A tensor that is being traced or captured cannot be read, and may hold anything."""
    if torch.compiler.is_compiling() or in_function_transform():
        return False
    kind = torch.device(device).type
    return kind != "meta" and not (kind == "cuda" and torch.cuda.is_current_stream_capturing())


def is_exporting() -> bool:
    """To be asked outside a trace: within one, torch 2.11 says yes under torch.compile too."""
    return torch.compiler.is_exporting()


def why_pytorch(operands: Operands, settings: Settings) -> str | None:
    """For normalised operands."""
    q, k, v = operands[:3]
    if q.device.type not in KERNEL_DEVICES:
        return f"the tensors are on {q.device.type}"
    if out_dtype(operands) not in HALF:
        return f"the tensors are {v.dtype}"
    if _is_empty(operands, settings):
        return "an input is empty"
    if operands.page_table is not None and not (is_readable_in_place(k) and is_readable_in_place(v)):
        return "the paged cache's rows are not contiguous, or its head dim or a stride is no multiple of 16 bytes"
    if settings.dropout_p == 1:
        return "dropout drops every weight"
    if settings.batch_invariant and (reason := _why_not_invariant(operands, settings)):
        return reason
    return why_no_gradients(operands) if needs_gradients(operands) else None


def _why_not_invariant(operands: Operands, settings: Settings) -> str | None:
    if operands.mask is not None or operands.partial_blocks is not None:
        return "the keys that a mask hides move the others. Use is_causal, kv_lengths or attention_varlen in its place"
    if settings.dropout_p > 0 or settings.score_mod:
        return "dropout and a score_mod depend on a token's place in the batch"
    return None


def computes_nothing(operands: Operands, settings: Settings) -> bool:
    """Then PyTorch's result has the same bits in any batch."""
    return operands.q.is_meta or _is_empty(operands, settings)


def why_too_large(operands: Operands, settings: Settings) -> str | None:
    if not abs(settings.scale) < 1e30:
        return "the scale is out of float32's range"
    if max(*operands.q.shape, *operands.k.shape, *(settings.max_seqlens or ())) >= UNBOUNDED:
        return "a size is 2**30 or more"
    return None


def _is_empty(operands: Operands, settings: Settings) -> bool:
    if operands.q.numel() == 0 or operands.k.numel() == 0 or operands.v.numel() == 0:
        return True
    if settings.max_seqlens is None:
        return False
    no_sequences = operands.q_lengths is not None and operands.q_lengths.shape[0] == 1
    return no_sequences or settings.max_seqlens[0] == 0 or settings.max_seqlens[1] == 0


def why_no_gradients(operands: Operands) -> str | None:
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None and tensor.requires_grad and name not in DIFFERENTIABLE:
            return f"the {name} tensor needs a gradient"
    if operands.page_table is not None or operands.k.element_size() == 1:
        return "an input needs gradients, and K is paged or 8-bit"
    return None
