"""Internal: runs variants on one set of inputs, among guard bands, and finds what is wrong with them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.runtime.inputs.operands import Operands, Options, describe
from tunekit.runtime.launch.plan import Plan
from tunekit.tuning.check.check import Expected, distance, sample_rows, unravel
from tunekit.tuning.check.reference import Formula, Rows
from tunekit.tuning.workers.outcomes import Candidate, Finding

SAMPLED_SCORES = 2**25  # a few milliseconds of float64 on an H100
_GUARD_BYTES = 2**20
_POISON = 0xFF  # all ones is NaN in fp16, bf16, fp32 and e4m3


class Arena:
    """Dense tensors like the given ones in one poisoned buffer, with a guard band before and after each."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        steps = (_GUARD_BYTES + -(-tensor.nbytes // 512) * 512 for tensor in like)
        *starts, size = itertools.accumulate(steps, initial=_GUARD_BYTES)
        ends = [start + tensor.nbytes for start, tensor in zip(starts, like, strict=True)]
        self.bytes = torch.full((size,), _POISON, dtype=torch.uint8, device=device)
        self.guards = [self.bytes[end:start] for end, start in zip([0, *ends], [*starts, size], strict=True)]
        self.tensors = [
            self.bytes[start:end].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            for start, end, tensor in zip(starts, ends, like, strict=True)
        ]

    def checksum(self) -> Tensor:
        return self.bytes.view(torch.int64).sum()


class _Results(NamedTuple):
    out: Tensor
    lse: Tensor | None = None


class Harness:
    """The reference is computed once, on all rows or on a sample of them, and serves every variant."""

    def __init__(self, name: str, operands: Operands, options: Options, sample_seed: int | None) -> None:
        self.name = name
        given = {field: tensor for field, tensor in operands._asdict().items() if tensor is not None}
        self._inputs = Arena(list(given.values()), operands.q.device)
        copies = [copy.copy_(tensor) for copy, tensor in zip(self._inputs.tensors, given.values(), strict=True)]
        self.operands = Operands(**dict(zip(given, copies, strict=True)))
        self.call = describe(self.operands, options).call
        self._checksum = self._inputs.checksum()
        self._formula = Formula(self.operands, options)
        self._sample = None if sample_seed is None else sample_rows(self._formula, SAMPLED_SCORES, sample_seed)
        self.expected = Expected(self._formula, self._sample or self._formula.every_row())
        self._anchor: tuple[Candidate, _Results] | None = None  # the first to pass: the others are compared with it
        self.spoiled = False  # a variant wrote where it must not, so nothing in memory can be trusted

    def examine(self, candidate: Candidate, plan: Plan, thorough: bool) -> dict[Candidate, Finding]:
        """Its finding, and another candidate's too if comparing the two shows that one to be wrong."""
        results, fault = self._run(plan)
        error, used, mismatch = self.expected.judge(*results)
        finding = Finding(self.name, error, used, fault or mismatch)
        if finding.fault or not thorough:
            return {candidate: finding}
        again, fault = self._run(plan)
        if fault := fault or _unrepeatable(results, again):
            return {candidate: finding._replace(fault=fault)}
        if self._anchor is None or self._anchor[0] == candidate:
            self._anchor = (candidate, results)
            return {candidate: finding}
        return self._compare(candidate, results, finding, *self._anchor)

    def _run(self, plan: Plan) -> tuple[_Results, str | None]:
        outputs = Arena([result.empty("meta") for result in plan.results], plan.device)
        results = _Results(*outputs.tensors)
        plan.into(outputs.tensors, self.operands)

        trespass = torch.cat(outputs.guards).min() != _POISON
        # Drawn inputs have a finite output, so this finds poison in the rows that the reference skips.
        total = results.out.sum(dtype=torch.float32)
        blank = ~total.isfinite() if results.lse is None else ~total.isfinite() | results.lse.isnan().any()
        trespassed, changed, blanks = torch.stack([trespass, self._inputs.checksum() != self._checksum, blank]).tolist()
        self.spoiled |= trespassed or changed
        if trespassed or changed:
            return results, "it wrote outside its output" if trespassed else "it changed its inputs"
        return results, _not_finite(results) if blanks and self._sample else None

    def _compare(
        self, candidate: Candidate, results: _Results, finding: Finding, other: Candidate, theirs: _Results
    ) -> dict[Candidate, Finding]:
        """Where two variants differ most, on any row, the reference decides between them."""
        apart, where = distance(results.out, theirs.out).flatten().max(0)
        finding = finding._replace(apart=float(apart))
        if self._sample is None:
            return {candidate: finding}
        disputed = [unravel(int(where), results.out.shape)[:-1]] if apart > self.expected.allowed else []
        if results.lse is not None and theirs.lse is not None:
            apart, where = distance(results.lse, theirs.lse).flatten().max(0)
            if apart > self.expected.lse_allowed.min():
                disputed.append(unravel(int(where), results.lse.shape)[:: -1 if self._formula.packed else 1])
        if not disputed:
            return {candidate: finding}

        extra = [self._formula.row_at(index, self._sample.row.shape[1]) for index in disputed]
        expected = Expected(self._formula, Rows(*map(torch.cat, zip(self._sample, *extra, strict=True))))
        findings = {candidate: Finding(self.name, *expected.judge(*results), finding.apart)}
        if (verdict := expected.judge(*theirs)).fault:
            findings[other] = Finding(self.name, *verdict, finding.apart)
            self._anchor = None if findings[candidate].fault else (candidate, results)
        return findings


def _first(name: str, flagged: Tensor) -> str:
    return f"{name}{list(unravel(int(flagged.flatten().byte().argmax()), flagged.shape))}"


def _not_finite(results: _Results) -> str:
    blank = ~results.out.isfinite()
    where = _first("out", blank) if results.lse is None or blank.any() else _first("lse", results.lse.isnan())
    return f"{where} was not written, or is not finite"


def _unrepeatable(first: _Results, second: _Results) -> str | None:
    for name, one, other in zip(first._fields, first, second, strict=True):
        if one is not None and other is not None and (changed := one.view(_bits(one)) != other.view(_bits(one))).any():
            return f"{_first(name, changed)} differs between two runs"
    return None


def _bits(tensor: Tensor) -> torch.dtype:
    return torch.int16 if tensor.itemsize == 2 else torch.int32
