"""What a score_mod captures. A search keeps it in the cache, where its workers and later commands find it."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.functions.program import path_of, program_of, register
from tunekit.kernels.tensors import CAPTURED
from tunekit.paths import write_atomically
from tunekit.runtime.flex.entry import traced_for_kernel
from tunekit.runtime.flex.evaluate import evaluate
from tunekit.runtime.flex.trace import UntranslatableError
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings


def flags_of(score_mod: Callable[..., Tensor] | str | None, block_mask: Any) -> dict[str, Any]:
    """The problem flags that `flex_attention` poses for these. The search draws a mask that hides the same share."""
    flags: dict[str, Any] = {}
    if score_mod is not None:
        flags["score_mod"] = _kept(score_mod) if callable(score_mod) else score_mod
    if block_mask is not None:
        batches, heads, seq, kv_seq = block_mask.shape
        axes = "b" * (batches > 1) + "h" * (heads > 1) + "qk"
        hidden = min(max(round(block_mask.sparsity() / 100, 2), 0.0), 0.99)
        flags |= {"seq": seq, "kv_seq": kv_seq, "mask": "bool", "mask_axes": axes, "mask_hidden": hidden}
    return flags


def with_captured(operands: Operands, settings: Settings, digest: str) -> tuple[Operands, Settings]:
    if not _path(digest).is_file():
        raise TunekitError(f"what the score_mod {digest} captures is not known: give the function to tunekit.search")
    numbers, tensors = torch.load(_path(digest), map_location=operands.q.device, weights_only=True)
    operands = operands._replace(**dict(zip(CAPTURED, tensors, strict=False)))
    return operands, settings._replace(score_mod=digest, numbers=numbers)


def function_of(operands: Operands, settings: Settings) -> Callable[..., Tensor] | None:
    """The call's score_mod, as a function of tensors."""
    if settings.score_mod is None:
        return None
    tensors = [getattr(operands, name) for name in CAPTURED]
    return partial(evaluate, program_of(settings.score_mod), settings.numbers, tensors)


def _kept(score_mod: Callable[..., Tensor]) -> str:
    try:
        traced = traced_for_kernel(score_mod, device=None)
    except UntranslatableError as error:
        raise TunekitError(f"no kernel can be generated for {error}, so there is nothing to tune") from None
    digest, file = register(traced.text), io.BytesIO()
    tensors = [tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for tensor in traced.tensors]
    torch.save((traced.numbers, tensors), file)
    write_atomically(_path(digest), file.getvalue(), durable=False)
    return digest


def _path(digest: str) -> Path:
    return path_of(digest).with_suffix(".pt")
