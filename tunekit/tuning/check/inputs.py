"""Seeded inputs for any problem."""

import itertools
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.kernels.call import ceil_div
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import DTYPES, Operands, with_latent_v
from tunekit.runtime.inputs.settings import Settings
from tunekit.tuning.check import variations as changes
from tunekit.tuning.check.block_masks import draw_lists
from tunekit.tuning.check.captured import with_captured
from tunekit.tuning.check.masks import draw_mask
from tunekit.tuning.check.reference import reference

# 8-bit values are the drawn ones times this, which spreads four standard deviations over the type's range.
_QUANTISE = {"int8": 32.0, "e4m3": 64.0}
_Range = tuple[float, float] | None  # None is the standard normal
# Of Q, K and V.
_RANGES: dict[str, tuple[_Range, _Range, _Range]] = {
    "normal": (None, None, None),
    "peaked": (None, None, None),
    "uniform": ((0, 2), (-2, 0), (-1, 1)),
}


def make_inputs(
    problem: Problem,
    device: torch.device | str,
    kind: str = "normal",
    seed: int = 0,
    padding: float = math.nan,
    variations: Sequence[str] = (),
    *,
    with_forward_pass: bool = True,
) -> tuple[Operands, Settings]:
    """Dense tensors in the problem's layout, changed by the named `variations`.

    A backward problem gets the results of its forward pass too, unless the caller will run that itself.

    Each kind of values shows faults that the others hide:

    normal    every key carries some weight, so a lost or an extra key shows
    uniform   all scores are well below 0, so a zero-filled key beyond the end takes over the softmax
    peaked    a few keys carry all the weight and the running maximum jumps, so rescaling matters
    """
    p, draw = problem, _Draw(problem, torch.device(device), seed, padding)
    operands = _with_features(_q_k_and_v(draw, kind), draw)
    settings = Settings.of(p)._replace(scale=p.dim**-0.5)
    if p.ragged == "packed":
        settings = settings._replace(max_seqlens=(p.seq, ceil_div(p.kv_seq, p.page or 1) * (p.page or 1)))
    operands, settings = with_captured(operands, settings, p)
    for name in variations:
        operands, settings = getattr(changes, name)(operands, settings)
    if p.latent:
        operands = with_latent_v(operands)
    if p.backward and with_forward_pass:
        operands = with_saved_results(operands, settings)
    return operands, settings


def with_saved_results(operands: Operands, settings: Settings) -> Operands:
    """With the output and the LSE of an ideal forward pass, laid out as a kernel's."""
    out, lse = reference(operands, settings, ideal=True)
    out, q = out.to(operands.q.dtype), operands.q
    if q.dim() == 4 and 0 < q.stride(1) < q.stride(2):
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return operands._replace(saved_out=out, saved_lse=lse.float())


def _q_k_and_v(draw: "_Draw", kind: str) -> Operands:
    p, (q_range, k_range, v_range) = draw.problem, _RANGES[kind]
    q = draw.rows(p.heads, p.seq, p.dim, draw.queries, q_range)
    if p.page:
        table = draw.page_table(p.page)
        k = draw.pages(table, p.page, p.dim, k_range)
        v = k[..., : p.v_dim] if p.latent else draw.pages(table, p.page, p.v_dim, v_range)
        operands = Operands(q, k, v, page_table=table)
    else:
        k = draw.rows(p.kv_heads, p.kv_seq, p.dim, draw.keys, k_range)
        operands = Operands(q, k, draw.rows(p.kv_heads, p.kv_seq, p.v_dim, draw.keys, v_range))

    sharpness = 4.0 if kind == "peaked" else 1.0
    if p.qk_dtype:
        q, q_scale = draw.quantised(q, p.qk_dtype, p.heads)
        operands = operands._replace(q=q, q_scale=q_scale * sharpness)
    else:
        q.mul_(sharpness)
    if name := p.qk_dtype or p.kv_dtype:
        k, k_scale = draw.quantised(k, name, p.kv_heads)
        operands = operands._replace(k=k, k_scale=k_scale)
    if p.kv_dtype:
        v, v_scale = draw.quantised(operands.v, p.kv_dtype, p.kv_heads)
        operands = operands._replace(v=v, v_scale=v_scale)
    return operands


def _with_features(operands: Operands, draw: "_Draw") -> Operands:
    p, more = draw.problem, {}
    if p.paged:
        more["kv_lengths"] = draw.integers(draw.keys)
        if set(draw.queries) != {p.seq}:
            more["q_lengths"] = draw.offsets(draw.queries)
    elif p.ragged:
        as_tensor = draw.offsets if p.ragged == "packed" else draw.integers
        more["q_lengths"], more["kv_lengths"] = as_tensor(draw.queries), as_tensor(draw.keys)
    if p.alibi:
        slopes = [2 ** (-8 * (head + 1) / p.heads) for head in range(p.heads)]
        more["alibi_slopes"] = torch.tensor(slopes, dtype=torch.float32, device=draw.device)
    if p.block_mask:
        more |= draw_lists(p, draw.generator)
    elif p.mask:
        more["mask"] = draw_mask(p, DTYPES[p.dtype], draw.generator)
    if p.sinks:  # each weighs about as much as all the keys together
        more["sinks"] = draw.values((p.heads,), (-2, 2), torch.float32) + math.log(p.kv_seq)
    if p.dropout:
        more["dropout_seed"] = torch.randint(2**62, (2,), generator=draw.generator, device=draw.device)
    if p.backward:
        more["d_out"] = draw.rows(p.heads, p.seq, p.v_dim, draw.queries, None)
    return operands._replace(**more)


def require_room(problem: Problem, device: torch.device) -> None:
    """Refuse at once a problem whose tensors cannot fit twice, as a check needs them to."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:  # where running out of memory gets a process killed, and not always the guilty one
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    if 2 * _tensor_bytes(problem) > memory:
        raise too_large(problem)


def too_large(problem: Problem) -> TunekitError:
    size = f"its tensors take {_tensor_bytes(problem) / 2**30:,.1f} GiB, and checking and timing need a few copies"
    return TunekitError(f"{problem} is too large for the device's free memory: {size}")


def _tensor_bytes(problem: Problem) -> int:
    p = problem
    mask = math.prod(p.mask_shape) * (4 if p.mask_gradient else 1) if p.mask and not p.block_mask else 0
    queries, keys = p.tokens if p.ragged == "packed" else (p.batch * p.seq, p.batch * p.kv_seq)
    elements = p.heads * queries * (p.dim + p.v_dim) + p.kv_heads * keys * (p.dim + (0 if p.latent else p.v_dim))
    return 2 * (mask + elements * (4 if p.backward else 1))  # the reference's gradients are whole, in float64


class _Draw:
    def __init__(self, problem: Problem, device: torch.device, seed: int, padding: float) -> None:
        self.problem, self.device, self.padding = problem, device, padding
        self.generator = torch.Generator(device).manual_seed(seed)
        lengths = problem.lengths() if problem.ragged else []
        self.queries, self.keys = [queries for queries, _ in lengths], [keys for _, keys in lengths]

    def values(self, shape: tuple[int, ...], between: _Range, dtype: torch.dtype | None = None) -> Tensor:
        """Uniform `between` two bounds, or else standard normal."""
        tensor = torch.empty(shape, dtype=dtype or DTYPES[self.problem.dtype], device=self.device)
        if between:
            return tensor.uniform_(*between, generator=self.generator)
        return tensor.normal_(generator=self.generator)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths: Sequence[int]) -> Tensor:
        return self.integers([0, *itertools.accumulate(lengths)])

    def rows(self, heads: int, rows: int, dim: int, lengths: Sequence[int], between: _Range) -> Tensor:
        p = self.problem
        if p.ragged == "packed":
            return self.values((sum(lengths), heads, dim), between)
        if p.layout == "blhd":
            tensor = self.values((p.batch, rows, heads, dim), between).transpose(1, 2)
        else:
            tensor = self.values((p.batch, heads, rows, dim), between)
        if p.ragged:
            beyond = torch.arange(rows, device=self.device) >= self.integers(lengths)[:, None]
            tensor.masked_fill_(beyond[:, None, :, None], self.padding)
        return tensor

    def page_table(self, page: int) -> Tensor:
        """Each request's pages lie scattered over the pool, and its row is padded with -1."""
        keys, shared = self.integers(self.keys)[:, None], self.problem.shared_prefix or 0
        first_keys = torch.arange(0, self.problem.kv_seq, page, device=self.device)
        is_shared = (first_keys < shared) & (keys >= shared)
        is_own = (first_keys < keys) & ~is_shared
        count = shared // page + int(is_own.sum())
        pages = torch.randperm(count, generator=self.generator, dtype=torch.int32, device=self.device)
        table = torch.full(is_own.shape, -1, dtype=torch.int32, device=self.device)
        table[is_own] = pages[shared // page :]
        table[is_shared.any(1), : shared // page] = pages[: shared // page]
        return table

    def pages(self, table: Tensor, page: int, dim: int, between: _Range) -> Tensor:
        """The pool. The end of each request's last page is padding."""
        used = table >= 0
        pool = self.values((int(table.max()) + 1, page, self.problem.kv_heads, dim), between)
        key = torch.arange(table.shape[1] * page, device=self.device).view(-1, page)
        beyond = torch.ones(pool.shape[:2], dtype=torch.bool, device=self.device)
        beyond[table[used]] = (key >= self.integers(self.keys)[:, None, None])[used]
        return pool.masked_fill_(beyond[..., None, None], self.padding)

    def quantised(self, values: Tensor, name: str, heads: int) -> tuple[Tensor, Tensor]:
        """The 8-bit values, and a scale for each head that brings them about back."""
        values = values * _QUANTISE[name]
        fitted = values.nan_to_num(127).clamp(-127, 127).round() if name == "int8" else values.clamp(-448, 448)
        return fitted.to(DTYPES[name]), self.values((heads,), (0.75, 1.25), torch.float32) / _QUANTISE[name]
