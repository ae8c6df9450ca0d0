"""Packed and paged batches for PyTorch, which takes them gathered into a padded batch.

As in the kernels, a sequence with bad offsets or lengths computes nothing. Rows of no sequence are zero in both passes,
or NaN if the batch has such a sequence.
"""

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
    valid = _are_valid(q_offsets, operands.q.shape[0], queries)
    if operands.page_table is None:
        kv_offsets = kv_lengths
        valid = valid & _are_valid(kv_offsets, operands.k.shape[0], keys)
        k, v = (_Packing(x, kv_offsets, valid, keys).padded() for x in (operands.k, operands.v))
        kv_lengths = kv_offsets.diff()
    else:
        k, v, has_its_pages = _from_pages(operands, settings, q_offsets.diff())
        valid = valid & has_its_pages

    packing = _Packing(operands.q, q_offsets, valid, queries)
    lengths = {"q_lengths": q_offsets.diff() * valid, "kv_lengths": kv_lengths * valid}
    padded = operands._replace(q=packing.padded(), k=k, v=v, page_table=None, **lengths)
    result = attend(padded, settings._replace(max_seqlens=None))
    if isinstance(result, Tensor):
        return packing.packed(result, stray=0)
    return packing.packed(result[0], stray=0), packing.packed(result[1], stray=-math.inf).T.contiguous()


def _are_valid(offsets: Tensor, rows: int, longest: int) -> Tensor:
    starts, ends = offsets[:-1], offsets[1:]
    previous = torch.cat([starts[:1], starts[:-1]])
    has_fallen = (starts < previous) & (previous <= rows)
    return (starts >= 0) & (ends >= starts) & (ends <= rows) & (ends - starts <= longest) & ~has_fallen


class _Packing:
    """Where the rows of a packed tensor lie in the padded batch."""

    def __init__(self, tensor: Tensor, offsets: Tensor, valid: Tensor, longest: int) -> None:
        self.tensor, self.all_valid = tensor, valid.all()
        total = tensor.shape[0]
        rows = offsets[:-1, None].long() + torch.arange(longest if total else 0, device=tensor.device)
        in_use = valid[:, None] & (rows < offsets[1:, None])
        self.rows = rows.clamp(0, max(total - 1, 0))

        # Each token's row in the padded batch. One of no sequence gets the row after the last.
        beyond, places = rows.numel(), torch.arange(rows.numel(), device=tensor.device)
        places = torch.where(in_use.flatten(), places, beyond)
        self.places = places.new_full((total,), beyond).scatter_reduce(0, self.rows.flatten(), places, "amin")

    def padded(self) -> Tensor:
        tensor = self.tensor
        if tensor.requires_grad:  # a stray row's gradient of 0 is multiplied by this
            is_spoilt = (self.places == self.rows.numel()) & ~self.all_valid
            tensor = tensor * torch.where(is_spoilt, math.nan, 1.0).to(tensor.dtype)[:, None, None]
        return gather(tensor, self.rows).transpose(1, 2)

    def packed(self, result: Tensor, stray: float) -> Tensor:
        rows = result.transpose(1, 2).flatten(0, 1)
        stray_row = rows.new_full((1, *rows.shape[1:]), stray).masked_fill(~self.all_valid, math.nan)
        return torch.cat([rows, stray_row])[self.places]


def _from_pages(operands: Operands, settings: Settings, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K and V, and for each request whether the table and the pool hold every key that it uses."""
    table, keys, (pool, page_size) = operands.page_table, operands.kv_lengths, operands.k.shape[:2]
    assert table is not None and keys is not None
    key = torch.arange(table.shape[1] * page_size, device=table.device)
    in_use = key < keys[:, None]
    if settings.window_left is not None:  # pages before the window may have been freed, and hold NaN
        in_use = in_use & (key >= (keys - queries - settings.window_left)[:, None])
    is_missing = ((table < 0) | (table >= pool)).repeat_interleave(page_size, 1)
    has_its_pages = (keys <= key.shape[0]) & ~(in_use & is_missing).any(1)

    pages = table.clamp(0, pool - 1) if pool else table[:, :0]
    k, v = (gather(x, pages).flatten(1, 2).to(operands.q.dtype) for x in (operands.k, operands.v))
    if settings.window_left is not None and pool:
        k, v = (x.masked_fill(~in_use[:, :, None, None], 0) for x in (k, v))
    return k.transpose(1, 2), v.transpose(1, 2), has_its_pages


def gather(tensor: Tensor, indices: Tensor | tuple[Tensor, ...]) -> Tensor:
    """PyTorch does not index float8 tensors on every device."""
    return tensor.view(torch.uint8)[indices].view(tensor.dtype) if tensor.element_size() == 1 else tensor[indices]
