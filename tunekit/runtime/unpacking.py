"""Packed and paged batches for PyTorch, which takes them gathered into a padded batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Result, Settings


def as_padded_batch(attend: Callable[[Operands, Settings], Result], operands: Operands, settings: Settings) -> Result:
    """Gathers the sequences, has `attend` compute them, and puts its result back into rows."""
    assert operands.kv_lengths is not None and settings.max_seqlens is not None
    queries, keys = settings.max_seqlens
    q_offsets, kv_lengths = operands.q_lengths, operands.kv_lengths
    if q_offsets is None:
        q_offsets = torch.arange(kv_lengths.shape[0] + 1, device=kv_lengths.device, dtype=torch.int32) * queries
    q, q_lengths = _sequences(operands.q, q_offsets, queries), q_offsets.diff()
    if operands.page_table is None:
        k, v = _sequences(operands.k, kv_lengths, keys), _sequences(operands.v, kv_lengths, keys)
        kv_lengths = kv_lengths.diff()
    else:
        k, v = (_pages(cache, operands.page_table).to(q.dtype) for cache in (operands.k, operands.v))
        if settings.window_left is not None:  # pages before the window may have been freed, and hold NaN
            first_seen = kv_lengths.clamp(0, keys) - q_lengths - settings.window_left
            freed = torch.arange(k.shape[2], device=k.device)[:, None] < first_seen.reshape(-1, 1, 1, 1)
            k, v = k.masked_fill(freed, 0), v.masked_fill(freed, 0)

    padded = operands._replace(q=q, k=k, v=v, q_lengths=q_lengths, kv_lengths=kv_lengths, page_table=None)
    result = attend(padded, settings._replace(max_seqlens=None))
    slots = _slots(operands.q.shape[0], q_offsets, q.shape[2])
    if isinstance(result, Tensor):
        return _rows(result, slots, stray=0)
    return _rows(result[0], slots, stray=0), _rows(result[1], slots, stray=-math.inf).T.contiguous()


def _sequences(tensor: Tensor, offsets: Tensor, longest: int) -> Tensor:
    total = tensor.shape[0]
    rows = offsets[:-1, None] + torch.arange(longest if total else 0, device=tensor.device)
    return tensor[rows.clamp(0, max(total - 1, 0))].transpose(1, 2)


def _pages(cache: Tensor, page_table: Tensor) -> Tensor:
    pages = page_table.clamp(0, cache.shape[0] - 1) if cache.shape[0] else page_table[:, :0]
    # PyTorch does not index float8 tensors on every device.
    gathered = cache.view(torch.uint8)[pages].view(cache.dtype) if cache.element_size() == 1 else cache[pages]
    return gathered.flatten(1, 2).transpose(1, 2)


def _slots(total: int, offsets: Tensor, longest: int) -> Tensor:
    """Each token's row in the padded batch. One that belongs to no sequence gets the row after the last."""
    token = torch.arange(total, device=offsets.device, dtype=torch.int32)
    entry = torch.searchsorted(offsets[1:], token, right=True)
    row = token - offsets[entry]
    beyond = (offsets.shape[0] - 1) * longest
    return torch.where((row >= 0) & (row < longest), entry * longest + row, beyond).clamp(max=beyond)


def _rows(tensor: Tensor, slots: Tensor, stray: float) -> Tensor:
    rows = tensor.transpose(1, 2).flatten(0, 1)
    return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), stray)])[slots]
