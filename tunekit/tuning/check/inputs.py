"""Internal: seeded inputs for any problem."""

import itertools
import math
import os

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import DTYPES, Operands, Options

# 8-bit values are the drawn ones times this, which spreads four standard deviations over the type's range.
_QUANTISE = {"int8": 32.0, "e4m3": 64.0}
# Of Q, K and V; None is the standard normal.
_RANGES: dict[str, tuple[tuple[float, float] | None, ...]] = {
    "normal": (None, None, None),
    "peaked": (None, None, None),
    "uniform": ((0, 2), (-2, 0), (-1, 1)),
}


def make_inputs(
    problem: Problem, device: torch.device | str, kind: str = "normal", seed: int = 0, padding: float = math.nan
) -> tuple[Operands, Options]:
    """Dense tensors in the problem's layout. Each kind of values shows faults that the others hide:

    normal    every key carries some weight, so a lost or an extra key shows
    uniform   all scores are well below 0, so a zero-filled key beyond the end takes over the softmax
    peaked    a few keys carry all the weight and the running maximum jumps, so rescaling matters
    """
    p, draw = problem, _Draw(problem, torch.device(device), seed)
    q_lengths, kv_lengths = zip(*p.lengths(), strict=True) if p.ragged else ((), ())
    ranges = _RANGES[kind]
    q = draw.rows(p.heads, p.seq, p.dim, q_lengths, ranges[0], padding)
    k = draw.rows(p.kv_heads, p.kv_seq, p.dim, kv_lengths, ranges[1], padding)
    v = draw.rows(p.kv_heads, p.kv_seq, p.v_dim, kv_lengths, ranges[2], padding)

    sharpness = 4.0 if kind == "peaked" else 1.0
    if p.qk_dtype:
        unit = 1 / _QUANTISE[p.qk_dtype]
        operands = Operands(_quantised(q, p.qk_dtype), _quantised(k, p.qk_dtype), v)._replace(
            q_scale=draw.values((p.heads,), (0.75, 1.25), torch.float32) * (unit * sharpness),
            k_scale=draw.values((p.kv_heads,), (0.75, 1.25), torch.float32) * unit,
        )
    else:
        operands = Operands(q.mul_(sharpness), k, v)
    if p.ragged:
        operands = operands._replace(q_lengths=draw.lengths(q_lengths), kv_lengths=draw.lengths(kv_lengths))
    if p.alibi:
        slopes = [2 ** (-8 * (head + 1) / p.heads) for head in range(p.heads)]
        operands = operands._replace(alibi_slopes=torch.tensor(slopes, dtype=torch.float32, device=device))
    if p.mask:
        noise = draw.values((p.batch, 1, p.seq, p.kv_seq), None, v.dtype)
        operands = operands._replace(mask=noise > -1 if p.mask == "bool" else noise.masked_fill_(noise < -1, -math.inf))

    longest = (p.seq, p.kv_seq) if p.ragged == "packed" else None
    return operands, Options(p.dim**-0.5, p.causal, p.align, p.window_left, p.window_right, p.softcap, False, longest)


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
    rows = (p.heads * p.seq + p.kv_heads * p.kv_seq) // (2 if p.ragged == "packed" else 1)
    return 2 * p.batch * (rows * (p.dim + p.v_dim) + (p.seq * p.kv_seq if p.mask else 0))


def _quantised(values: Tensor, name: str) -> Tensor:
    values = values * _QUANTISE[name]
    fitted = values.nan_to_num(127).clamp(-127, 127).round() if name == "int8" else values.clamp(-448, 448)
    return fitted.to(DTYPES[name])


class _Draw:
    def __init__(self, problem: Problem, device: torch.device, seed: int) -> None:
        self.problem, self.device = problem, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def values(self, shape: tuple[int, ...], between: tuple[float, float] | None, dtype: torch.dtype) -> Tensor:
        """Uniform `between` two bounds, or else standard normal."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if between:
            return tensor.uniform_(*between, generator=self.generator)
        return tensor.normal_(generator=self.generator)

    def lengths(self, lengths: tuple[int, ...]) -> Tensor:
        values = [0, *itertools.accumulate(lengths)] if self.problem.ragged == "packed" else lengths
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def rows(
        self,
        heads: int,
        rows: int,
        dim: int,
        lengths: tuple[int, ...],
        between: tuple[float, float] | None,
        padding: float,
    ) -> Tensor:
        p, dtype = self.problem, DTYPES[self.problem.dtype]
        if p.ragged == "packed":
            return self.values((sum(lengths), heads, dim), between, dtype)
        if p.layout == "blhd":
            tensor = self.values((p.batch, rows, heads, dim), between, dtype).transpose(1, 2)
        else:
            tensor = self.values((p.batch, heads, rows, dim), between, dtype)
        if p.ragged:
            beyond = torch.arange(rows, device=self.device) >= self.lengths(lengths)[:, None]
            tensor.masked_fill_(beyond[:, None, :, None], padding)
        return tensor
