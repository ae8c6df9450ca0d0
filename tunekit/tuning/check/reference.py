"""Internal: attention by its formula, in float64 and as an ideal kernel would round it, in bounded memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands, Options

# The most elements in a temporary, unless one head's K or V alone is larger.
CHUNK = {"cpu": 2**21, "cuda": 2**24}
_FP8_STEP, _FP8_BITS = 32, 14
_FP32_EXPONENT = 0x7F800000


class Rows(NamedTuple):
    """Some query rows of some heads. Each tensor has one row for each (batch entry, head) that is chosen."""

    entry: Tensor  # (n, 1)
    head: Tensor  # (n, 1)
    row: Tensor  # (n, r), counted from the start of the sequence; they may repeat


class Result(NamedTuple):
    out: Tensor
    lse: Tensor


class Formula:
    """One call, to be evaluated on any of its rows."""

    def __init__(self, operands: Operands, options: Options) -> None:
        self.operands, self.options = operands, options
        q, k = operands.q, operands.k
        self.device, self.packed = q.device, q.dim() == 3
        self.heads, self.group = q.shape[1], q.shape[1] // max(k.shape[1], 1)
        self.q_start, self.queries = self._extents(q, operands.q_lengths)
        self.kv_start, self.keys = self._extents(k, operands.kv_lengths)
        self.batch = len(self.queries)
        self.seq, self.kv_seq = (
            (max(self.queries.tolist(), default=0), max(self.keys.tolist(), default=0))
            if self.packed
            else (q.shape[2], k.shape[2])
        )

    def _extents(self, tensor: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each batch entry's first row and its number of rows."""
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

    def out_index(self, rows: Rows) -> tuple[Tensor, ...]:
        """Where these rows lie in Q and in the output."""
        return (self.q_start[rows.entry] + rows.row, rows.head) if self.packed else tuple(rows)

    def lse_index(self, rows: Rows) -> tuple[Tensor, ...]:
        return self.out_index(rows)[::-1] if self.packed else tuple(rows)

    def row_at(self, index: tuple[int, ...], repeats: int) -> Rows:
        """The row at this index of the output, listed several times."""
        if self.packed:
            entry = int((self.q_start <= index[0]).sum()) - 1
            index = (entry, index[1], index[0] - int(self.q_start[entry]))
        entries, heads, rows = (torch.tensor([[number]], device=self.device) for number in index)
        return Rows(entries, heads, rows.expand(1, repeats))

    @property
    def cost_of_a_score(self) -> int:
        """In elements of temporaries."""
        return _FP8_STEP if self.operands.q.dtype == torch.float8_e4m3fn else 1

    def evaluate(self, rows: Rows, *, ideal: bool = False) -> Result:
        """Output (n, r, v_dim) and LSE (n, r). `ideal` keeps scores in fp32, and rounds weights and output."""
        out = torch.zeros((*rows.row.shape, self.operands.v.shape[-1]), dtype=torch.float64, device=self.device)
        lse = torch.full(rows.row.shape, -math.inf, dtype=torch.float64, device=self.device)
        if self.kv_seq and self.operands.k.numel():
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                for pairs, span in self._chunks(rows.row.shape, self.cost_of_a_score if ideal else 1):
                    chunk = Rows(rows.entry[pairs], rows.head[pairs], rows.row[pairs, span])
                    out[pairs, span], lse[pairs, span] = self._attend(chunk, ideal)
        return Result(out, lse)

    def _chunks(self, shape: torch.Size, cost: int) -> Iterator[tuple[slice, slice]]:
        pairs, rows = shape
        width = max(self.operands.q.shape[-1], self.operands.v.shape[-1])
        room = CHUNK[self.device.type] // max(self.kv_seq, width)
        row_step = max(1, min(rows, room // cost))
        pair_step = max(1, room // max(row_step * cost, width))
        for pair in range(0, pairs, pair_step):
            for row in range(0, rows, row_step):
                yield slice(pair, pair + pair_step), slice(row, row + row_step)

    def _attend(self, rows: Rows, ideal: bool) -> Result:
        operands, dtype = self.operands, torch.float32 if ideal else torch.float64
        key = torch.arange(self.kv_seq, device=self.device)
        kv_head = rows.head // self.group
        kv_index: tuple[Tensor, ...] = (rows.entry[:, 0], kv_head[:, 0])
        if self.packed:
            kv_index = ((self.kv_start[rows.entry] + key).clamp(max=len(operands.k) - 1), kv_head)
        q = _gather(operands.q, self.out_index(rows)).to(dtype)
        k, v = _gather(operands.k, kv_index).to(dtype), operands.v[kv_index].to(dtype)
        if operands.kv_lengths is not None:
            v.masked_fill_((key >= self.keys[rows.entry])[..., None], 0)

        scores = _fp8_products(q, k) if ideal and self.cost_of_a_score > 1 else q @ k.mT
        for scale, head in ((operands.q_scale, rows.head), (operands.k_scale, kv_head)):
            if scale is not None:
                scores *= scale.flatten()[head % scale.numel(), None]
        self._modify(scores.mul_(self.options.scale), rows, key)

        top = scores.amax(-1, keepdim=True)
        top.masked_fill_(top == -math.inf, 0)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True)
        if ideal:
            weights = weights.to(operands.v.dtype).to(dtype)
        out = (weights @ v) / total.masked_fill(total == 0, 1)
        return Result(out.to(operands.v.dtype) if ideal else out, (top + total.log())[..., 0])

    def _modify(self, scores: Tensor, rows: Rows, key: Tensor) -> None:
        """Softcap, ALiBi, the mask, and -inf for every hidden key, in that order."""
        operands, options = self.operands, self.options
        queries, keys = self.queries[rows.entry], self.keys[rows.entry]
        position = (rows.row + (keys - queries if options.align == "bottom_right" else 0))[..., None]
        if options.softcap:
            scores.div_(options.softcap).tanh_().mul_(options.softcap)
        if operands.alibi_slopes is not None:
            slopes = operands.alibi_slopes.expand(self.batch, self.heads)[rows.entry, rows.head]
            scores -= slopes[..., None].to(scores.dtype) * (position - key).abs()
        if operands.mask is not None:
            mask = operands.mask.expand(self.batch, self.heads, self.seq, self.kv_seq)[tuple(rows)]
            if mask.dtype == torch.bool:
                scores.masked_fill_(~mask, -math.inf)
            else:
                scores += mask
        if (right := 0 if options.causal else options.window_right) is not None:
            scores.masked_fill_(key > position + right, -math.inf)
        if options.window_left is not None:
            scores.masked_fill_(key < position - options.window_left, -math.inf)
        if operands.q_lengths is not None or operands.kv_lengths is not None:
            scores.masked_fill_((key >= keys[..., None]) | (rows.row >= queries)[..., None], -math.inf)


def reference(operands: Operands, options: Options) -> Result:
    """The whole output and LSE in float64, shaped as a kernel returns them."""
    formula = Formula(operands, options)
    rows, shape = formula.every_row(), operands.q.shape[:-1]
    out = torch.zeros((*shape, operands.v.shape[-1]), dtype=torch.float64, device=formula.device)
    lse = out.new_full(shape[::-1] if formula.packed else shape, -math.inf)
    out[formula.out_index(rows)], lse[formula.lse_index(rows)] = formula.evaluate(rows)
    return Result(out, lse)


def _gather(tensor: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    """PyTorch does not index float8 tensors on every device."""
    return tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.itemsize == 1 else tensor[index]


def _fp8_products(q: Tensor, k: Tensor) -> Tensor:
    """`q @ k.mT` as the tensor cores of Ada and Hopper sum float8 products.

    Each instruction aligns 32 products and the running sum to the largest of them, and keeps 14 bits of each.
    """

    def cut(values: Tensor, largest: Tensor) -> Tensor:
        first_bit = (largest.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
        last_bit = (first_bit * 2.0 ** (1 - _FP8_BITS)).clamp_(min=torch.finfo(torch.float32).tiny)
        return values.div(last_bit, rounding_mode="trunc").mul_(last_bit)

    total = q.new_zeros((*q.shape[:2], k.shape[1], 1))
    for q_part, k_part in zip(q.split(_FP8_STEP, -1), k.split(_FP8_STEP, -1), strict=True):
        products = q_part[:, :, None] * k_part[:, None]
        largest = torch.maximum(products.abs().amax(-1, keepdim=True), total.abs())
        total = cut(total, largest) + cut(products, largest).sum(-1, keepdim=True)
        total = cut(total, total)
    return total[..., 0]
