"""What users' functions capture, kept in the cache beside their steps, where a search and later commands find it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.functions.program import path_of, program_of, slots_of
from tunekit.kernels.tensors import CAPTURED, Operands
from tunekit.paths import write_atomically
from tunekit.runtime.inputs.settings import Settings


def keep(digest: str, numbers: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    file = io.BytesIO()
    copies = [tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for tensor in tensors]
    torch.save((tuple(numbers), copies), file)
    write_atomically(_path(digest), file.getvalue(), durable=False)


def keep_those_of_call(operands: Operands, settings: Settings) -> None:
    numbers, tensors = settings.numbers, [getattr(operands, name) for name in CAPTURED]
    for digest in filter(None, (settings.score_mod, settings.mask_mod)):
        own_numbers, own_tensors = slots_of(program_of(digest))
        keep(digest, numbers[:own_numbers], tensors[:own_tensors])
        numbers, tensors = numbers[own_numbers:], tensors[own_tensors:]


def kept(digest: str, device: torch.device) -> tuple[tuple[Any, ...], list[Tensor]]:
    """The numbers and the tensors."""
    if not _path(digest).is_file():
        raise TunekitError(f"what the function {digest} captures is not known: give the function to tunekit.search")
    numbers, tensors = torch.load(_path(digest), map_location=device, weights_only=True)
    return numbers, tensors


def _path(digest: str) -> Path:
    return path_of(digest).with_suffix(".pt")
