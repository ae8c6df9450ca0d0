"""What hides keys or adds to scores in a problem, in the forms that PyTorch's functions take."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands


def hides_later_keys(problem: Problem) -> bool:
    """A causal mask hides nothing from one query at the bottom right."""
    return problem.causal and not (problem.seq == 1 and problem.align == "bottom_right")


class Visibility:
    """As functions of indices, for `flex_attention`. A packed batch counts as the same batch padded."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        p = self._problem = problem
        self._operands = operands
        self.mask = None if operands.mask is None else operands.mask.expand(p.batch, p.heads, p.seq, p.kv_seq)
        self._right = 0 if hides_later_keys(p) else p.window_right
        self.hides = self._right is not None or p.window_left is not None or bool(p.ragged) or p.mask == "bool"
        if p.ragged:
            self._queries, self._keys = torch.tensor(p.lengths(), device=operands.q.device).T.contiguous()

    def position(self, entry: Tensor, row: Tensor) -> Tensor:
        p = self._problem
        if p.align == "top_left":
            return row
        return row + (self._keys[entry] - self._queries[entry] if p.ragged else p.kv_seq - p.seq)

    def by_position(self, entry: Tensor, row: Tensor, key: Tensor) -> list[Tensor]:
        """The conditions that a visible key meets, apart from the mask's."""
        p, conditions = self._problem, []
        if self._right is not None:
            conditions.append(key <= self.position(entry, row) + self._right)
        if p.window_left is not None:
            conditions.append(key >= self.position(entry, row) - p.window_left)
        if p.ragged:
            conditions.append((key < self._keys[entry]) & (row < self._queries[entry]))
        return conditions

    def mask_mod(self) -> Callable[..., Tensor]:
        def visible(entry: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            conditions = self.by_position(entry, row, key)
            if self.mask is not None and self.mask.dtype == torch.bool:
                conditions.append(self.mask[entry, head, row, key])
            seen = conditions[0]
            for condition in conditions[1:]:
                seen = seen & condition
            return seen

        return visible

    def bias(self) -> Tensor | None:
        """All that hides keys or adds to scores, as one additive mask with no axis that it does not need."""
        p, operands = self._problem, self._operands
        entry, head, row, key = (
            torch.arange(size, dtype=torch.int32, device=operands.q.device).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate((p.batch, p.heads, p.seq, p.kv_seq))
        )
        conditions = self.by_position(entry, row, key)
        terms: list[Tensor] = []
        if operands.mask is not None:
            if p.mask == "bool":
                conditions.append(operands.mask)
            else:
                terms.append(operands.mask.to(operands.v.dtype))  # SDPA's fused back ends take no other
        if operands.alibi_slopes is not None:
            terms.append((-operands.alibi_slopes[head] * (self.position(entry, row) - key).abs()).to(operands.v.dtype))
        zero = operands.v.new_zeros(())
        terms += [torch.where(condition, zero, -math.inf) for condition in conditions]
        if not terms:
            return None
        total = sum(terms[1:], terms[0])
        return total[(None,) * (4 - total.dim())].expand(-1, -1, -1, p.kv_seq).contiguous()
