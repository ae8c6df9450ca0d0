"""Where the queries and keys of a call lie in its tensors, whether dense, padded, packed or paged."""

from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands

Index = tuple[Tensor, ...]


class Rows(NamedTuple):
    """Some query rows of some heads. Each tensor has one row for each (batch entry, head) that is chosen."""

    entry: Tensor  # (n, 1)
    head: Tensor  # (n, 1)
    row: Tensor  # (n, r), counted from the start of the sequence; they may repeat


class Sequences:
    """Each batch entry's first row and its number of rows, for the queries and for the keys."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        q, k = operands.q, operands.k
        self.device, self.packed, self.paged = q.device, q.dim() == 3, operands.page_table is not None
        self.heads, self.kv_heads = q.shape[1], k.shape[2 if self.paged else 1]
        self.group = self.heads // max(self.kv_heads, 1)
        self.q_start, self.queries = self._query_extents()
        self.kv_start, self.keys = self._key_extents()
        self.batch = len(self.queries)
        self.seq = max(self.queries.tolist(), default=0) if self.packed else q.shape[2]
        self.kv_seq = max(self.keys.tolist(), default=0) if self.packed else k.shape[2]

    def _query_extents(self) -> tuple[Tensor, Tensor]:
        q, lengths, table = self.operands.q, self.operands.q_lengths, self.operands.page_table
        if table is not None and lengths is None:
            lengths = torch.arange(len(table) + 1, device=self.device) * (len(q) // max(len(table), 1))
        return self._extents(q, lengths)

    def _key_extents(self) -> tuple[Tensor, Tensor]:
        k, lengths, table = self.operands.k, self.operands.kv_lengths, self.operands.page_table
        if table is None:
            return self._extents(k, lengths)
        assert lengths is not None
        keys = lengths.long().clamp(0, table.shape[1] * k.shape[1])
        return torch.zeros_like(keys), keys

    def _extents(self, tensor: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.packed:
            assert lengths is not None
            return lengths[:-1].long(), lengths.diff().long()
        full = torch.full(tensor.shape[:1], tensor.shape[2], device=self.device)
        return torch.zeros_like(full), full if lengths is None else lengths.long().clamp(0, tensor.shape[2])

    def rows(self, pairs: Tensor, row: Tensor) -> Rows:
        """`pairs` counts through batch entries and heads. What a packed batch does not hold is left out."""
        entry, head = pairs[:, None] // self.heads, pairs[:, None] % self.heads
        row = row.expand(len(pairs), -1)
        if not self.packed:
            return Rows(entry, head, row)
        held = self.queries[entry[:, 0]] > 0
        return Rows(entry[held], head[held], row[held] % self.queries[entry[held]])

    def every_row(self) -> Rows:
        pairs = torch.arange(self.batch * self.heads, device=self.device)
        return self.rows(pairs, torch.arange(self.seq, device=self.device))

    def out_index(self, rows: Rows) -> Index:
        """Where these rows lie in Q and in the output."""
        if not self.packed:
            return tuple(rows)
        return (self.q_start[rows.entry] + rows.row).clamp(max=len(self.operands.q) - 1), rows.head

    def lse_index(self, rows: Rows) -> Index:
        return self.out_index(rows)[::-1] if self.packed else tuple(rows)

    def kv_index(self, rows: Rows) -> Index:
        """Where these heads' `kv_seq` keys lie in K and V. Those beyond a sequence's end are given any valid place."""
        k, table, kv_head = self.operands.k, self.operands.page_table, rows.head // self.group
        if not self.packed:
            return rows.entry[:, 0], kv_head[:, 0]
        key = torch.arange(self.kv_seq, device=self.device)
        if table is None:
            return (self.kv_start[rows.entry] + key).clamp(max=len(k) - 1), kv_head
        pages, page_size = k.shape[:2]
        return table[rows.entry, key // page_size].long().clamp(0, pages - 1), key % page_size, kv_head

    def locate(self, index: tuple[int, ...], starts: Tensor) -> tuple[int, ...]:
        """The batch entry, head and row at this index of a tensor whose packed sequences have these `starts`."""
        if not self.packed:
            return index
        entry = max(int((starts <= index[0]).sum()) - 1, 0)
        return entry, index[1], index[0] - int(starts[entry])
