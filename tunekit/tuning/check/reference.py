"""Attention by its formula, in float64 and as an ideal kernel would round it, in bounded memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands, out_dtype
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.unpacking import gather
from tunekit.tuning.check.block_masks import visible_by_lists
from tunekit.tuning.check.captured import function_of, mask_mod_of
from tunekit.tuning.check.dropout import kept
from tunekit.tuning.check.rows import Rows, Sequences

# The most elements in a temporary, unless one head's K or V alone is larger.
CHUNK = {"cpu": 2**21, "cuda": 2**24}
_FP8_STEP, _FP8_BITS = 32, 14
_FP32_EXPONENT = 0x7F800000


class Result(NamedTuple):
    out: Tensor
    lse: Tensor


class Functions(NamedTuple):
    """A user's own, as `flex_attention` takes them. The reference calls them on float64 scores."""

    score_mod: Callable[..., Tensor] | None = None
    mask_mod: Callable[..., Tensor] | None = None

    @classmethod
    def of(cls, operands: Operands, settings: Settings) -> "Functions":
        """Those that a call's programs and lists stand for."""
        if operands.partial_blocks is None:
            return cls(function_of(operands, settings))
        visible = visible_by_lists(operands, settings, mask_mod_of(operands, settings))
        return cls(function_of(operands, settings), visible)


class Formula(Sequences):
    """One call, to be evaluated on any of its rows."""

    def __init__(self, operands: Operands, settings: Settings, functions: Functions | None = None) -> None:
        super().__init__(operands)
        self.settings, self.dtype = settings, out_dtype(operands)
        self.functions = functions or Functions.of(operands, settings)
        self.key = torch.arange(self.kv_seq, device=self.device)

    @property
    def cost_of_a_score(self) -> int:
        """In elements of temporaries."""
        return _FP8_STEP if self.operands.q.dtype == torch.float8_e4m3fn else 1

    def evaluate(self, rows: Rows, *, ideal: bool = False) -> Result:
        """Output (n, r, v_dim) and LSE (n, r). `ideal` keeps scores in fp32, and rounds weights and output."""
        out = torch.zeros((*rows.row.shape, self.operands.v.shape[-1]), dtype=torch.float64, device=self.device)
        lse = torch.full(rows.row.shape, -math.inf, dtype=torch.float64, device=self.device)
        with self.as_written():
            for place, chunk in self.chunks(rows, self.cost_of_a_score if ideal else 1):
                out[place], lse[place] = self._attend(chunk, ideal)
            if self.operands.sinks is not None:
                of_keys, lse = lse, self.with_sinks(lse, rows)
                out *= weights_from(of_keys[..., None], lse)
        return Result(out.to(self.dtype).double() if ideal else out, lse)

    @contextlib.contextmanager
    def as_written(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def chunks(self, rows: Rows, cost: int = 1) -> Iterator[tuple[tuple[slice, slice], Rows]]:
        """Parts of `rows` whose temporaries are bounded, each with its place. With no keys there are none."""
        if not (self.kv_seq and self.operands.k.numel()):
            return
        pairs, count = rows.row.shape
        width = max(self.operands.q.shape[-1], self.operands.v.shape[-1])
        room = CHUNK[self.device.type] // max(self.kv_seq, width)
        row_step = max(1, min(count, room // cost))
        pair_step = max(1, room // max(row_step * cost, width))
        for pair in range(0, pairs, pair_step):
            for row in range(0, count, row_step):
                heads, span = slice(pair, pair + pair_step), slice(row, row + row_step)
                yield (heads, span), Rows(rows.entry[heads], rows.head[heads], rows.row[heads, span])

    def _attend(self, rows: Rows, ideal: bool) -> Result:
        q, k, v = self.load(rows, torch.float32 if ideal else torch.float64)
        scores = self.biased(self.modified(self.products(q, k, rows), rows), rows)
        top = scores.amax(-1, keepdim=True)
        top.masked_fill_(top == -math.inf, 0)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True)
        if ideal:
            weights = weights.to(self.dtype).to(v.dtype)
        if self.settings.dropout_p:
            weights *= self.dropout_factors(rows, v.dtype)
        out = (weights @ v) / total.masked_fill(total == 0, 1)
        if self.operands.v_scale is not None:
            out *= _of_head(self.operands.v_scale, rows.head // self.group)
        return Result(out, (top + total.log())[..., 0])

    def load(self, rows: Rows, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Q (n, r, dim), and K and V (n, kv_seq, dim), with zeros for what a kernel must not use: it may be NaN."""
        index, keys = self.kv_index(rows), self.keys[rows.entry]
        k, v = gather(self.operands.k, index).to(dtype), gather(self.operands.v, index).to(dtype)
        if self.operands.kv_lengths is not None:
            unused = self.key >= keys
            if self.paged and self.settings.window_left is not None:  # a server frees the pages before the window
                unused |= self.key < keys - self.queries[rows.entry] - self.settings.window_left
            k.masked_fill_(unused[..., None], 0)
            v.masked_fill_(unused[..., None], 0)
        return self.load_rows(self.operands.q, rows, dtype), k, v

    def load_rows(self, tensor: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
        """Of a tensor that is laid out as Q, with zeros for padding."""
        values = gather(tensor, self.out_index(rows)).to(dtype)
        return values if self.operands.q_lengths is None else values.masked_fill_(self.is_padding(rows)[..., None], 0)

    def is_padding(self, rows: Rows) -> Tensor:
        return rows.row >= self.queries[rows.entry]

    def products(self, q: Tensor, k: Tensor, rows: Rows) -> Tensor:
        """q.k times all the scales."""
        scores = _fp8_products(q, k) if q.dtype == torch.float32 and self.cost_of_a_score > 1 else q @ k.mT
        for scale, head in ((self.operands.q_scale, rows.head), (self.operands.k_scale, rows.head // self.group)):
            if scale is not None:
                scores *= _of_head(scale, head)
        return scores.mul_(self.settings.scale)

    def modified(self, scores: Tensor, rows: Rows) -> Tensor:
        """By the softcap or the user's function."""
        if self.functions.score_mod:
            return self._on_each(self.functions.score_mod, rows, scores).to(scores.dtype).contiguous()
        cap = self.settings.softcap
        return (scores / cap).tanh_() * cap if cap else scores

    def biased(self, scores: Tensor, rows: Rows) -> Tensor:
        """In place: ALiBi, the mask, and -inf for every hidden key, in that order."""
        operands, settings, key = self.operands, self.settings, self.key
        queries, keys = self.queries[rows.entry], self.keys[rows.entry]
        position = (rows.row + (keys - queries if settings.align == "bottom_right" else 0))[..., None]
        if operands.alibi_slopes is not None:
            slopes = operands.alibi_slopes.expand(self.batch, self.heads)[rows.entry, rows.head]
            scores -= slopes[..., None].to(scores.dtype) * (position - key).abs()
        if operands.mask is not None:
            mask = operands.mask.expand(self.batch, self.heads, self.seq, self.kv_seq)[tuple(rows)]
            if mask.dtype == torch.bool:
                scores.masked_fill_(~mask, -math.inf)
            else:
                scores += mask
        if self.functions.mask_mod:
            scores.masked_fill_(~self._on_each(self.functions.mask_mod, rows), -math.inf)
        if (right := 0 if settings.is_causal else settings.window_right) is not None:
            scores.masked_fill_(key > position + right, -math.inf)
        if settings.window_left is not None:
            scores.masked_fill_(key < position - settings.window_left, -math.inf)
        if operands.q_lengths is not None or operands.kv_lengths is not None:
            scores.masked_fill_((key >= keys[..., None]) | self.is_padding(rows)[..., None], -math.inf)
        return scores

    def _on_each(self, function: Callable[..., Tensor], rows: Rows, *scores: Tensor) -> Tensor:
        """Of a function that takes one (score,) batch entry, head, query and key."""
        along = (0,) * len(scores)
        over_keys = torch.vmap(function, (*along, None, None, None, 0))
        over_rows = torch.vmap(over_keys, (*along, None, None, 0, None))
        over_heads = torch.vmap(over_rows, (*along, 0, 0, 0, None))
        values: Tensor = over_heads(*scores, rows.entry[:, 0], rows.head[:, 0], rows.row, self.key)
        return values

    def with_sinks(self, lse: Tensor, rows: Rows) -> Tensor:
        """The LSE of the keys and the sink together. Padding rows have no sink."""
        if self.operands.sinks is None:
            return lse
        sinks = self.operands.sinks.to(lse.dtype)[rows.head].expand_as(lse)
        return torch.logaddexp(lse, sinks.masked_fill(self.is_padding(rows), -math.inf))

    def dropout_factors(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        """0 for a weight that is dropped, and 1 / (1 - rate) for one that is kept."""
        seed, rate = self.operands.dropout_seed, self.settings.dropout_p
        assert seed is not None
        entry, head, row = (index[..., None] for index in rows)
        return kept(seed, rate, entry, head, row, self.key).to(dtype).div_(1 - rate)


def reference(operands: Operands, settings: Settings, *, ideal: bool = False) -> Result:
    """The whole output and LSE in float64, shaped as a kernel returns them."""
    formula = Formula(operands, settings)
    rows, shape = formula.every_row(), operands.q.shape[:-1]
    out = torch.zeros((*shape, operands.v.shape[-1]), dtype=torch.float64, device=formula.device)
    lse = out.new_full(shape[::-1] if formula.packed else shape, -math.inf)
    out[formula.out_index(rows)], lse[formula.lse_index(rows)] = formula.evaluate(rows, ideal=ideal)
    return Result(out, lse)


def weights_from(scores: Tensor, lse: Tensor) -> Tensor:
    """exp(scores - lse) in place, with zeros for a row whose LSE is -inf."""
    return scores.sub_(lse.masked_fill(lse == -math.inf, math.inf)[..., None]).exp_()


def _of_head(factors: Tensor, head: Tensor) -> Tensor:
    """From one factor for all heads, or one for each."""
    return factors.flatten()[head % factors.numel(), None]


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
