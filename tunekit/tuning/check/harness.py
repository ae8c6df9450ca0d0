"""Internal: runs variants on one set of inputs, with every tensor at the edge of a mapping, and finds what is wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.inputs.operands import Operands, Options, describe
from tunekit.runtime.launch.plan import Plan
from tunekit.tuning.check.cases import Case
from tunekit.tuning.check.check import Place, Verdict, distance, expect, unravel
from tunekit.tuning.check.isolated import POISON, Isolated, Side, copy_into
from tunekit.tuning.check.late_writer import write_late
from tunekit.tuning.workers.outcomes import Candidate, Finding

_WORKSPACE_ALIGNMENT = 256


class Inputs:
    """Copies of a call's operands, each at one side of a mapping of its own."""

    def __init__(self, operands: Operands, side: Side) -> None:
        given = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
        self._placed = {name: Isolated(x.shape, x.stride(), x.dtype, x.device, side) for name, x in given.items()}
        self.operands = Operands(**{name: copy_into(self._placed[name].tensor, x) for name, x in given.items()})
        self._checksums = self._sums()

    def changed(self) -> Tensor:
        return (self._sums() != self._checksums).any()

    def _sums(self) -> Tensor:
        return torch.stack([placed.bytes.view(torch.int64).sum() for placed in self._placed.values()])


class Outputs:
    """A plan's results and its workspace, poisoned, each at one side of a mapping of its own."""

    def __init__(self, plan: Plan, side: Side) -> None:
        device = plan.device
        self._placed = [Isolated(r.shape, r.strides, r.dtype, device, side, ALIGNMENT) for r in plan.results]
        self.results = [placed.tensor for placed in self._placed]
        self.workspace = None
        if plan.workspace_bytes:
            placed = Isolated((plan.workspace_bytes,), (1,), torch.uint8, device, side, _WORKSPACE_ALIGNMENT)
            self._placed.append(placed)
            self.workspace = placed.tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [placed.tensor for placed in self._placed]

    def overrun(self) -> Tensor:
        return torch.cat([part for placed in self._placed for part in placed.slack]).min() != POISON


class Harness:
    """The reference is computed once, on all rows or on a sample of them, and serves every variant."""

    def __init__(self, case: Case, operands: Operands, options: Options) -> None:
        self.case, self._inputs = case, Inputs(operands, case.side)
        self.operands = self._inputs.operands
        self.call = describe(self.operands, options._replace(return_lse=case.lse)).call
        self.expected = expect(self.operands, options, case.seed if case.sampled else None)
        self._first: tuple[Candidate, list[Tensor]] | None = None  # to pass: the others are compared with it
        self.spoiled = False  # a variant wrote where it must not, so nothing in memory can be trusted

    def examine(self, candidate: Candidate, plan: Plan, thorough: bool) -> dict[Candidate, Finding]:
        """Its finding, and another candidate's too if comparing the two shows that one to be wrong."""
        outputs = Outputs(plan, self.case.side)
        fault = self._run(plan, outputs)
        finding = self._finding(self.expected.judge(*outputs.results), fault)
        if finding.fault or not thorough:
            return {candidate: finding}
        results = [result.clone() for result in outputs.results]
        if fault := self._run_again(plan, outputs, results):
            return {candidate: finding._replace(fault=fault)}
        if self._first is None or self._first[0] == candidate:
            self._first = (candidate, results)
            return {candidate: finding}
        return self._compare(candidate, results, finding, *self._first)

    def _finding(self, verdict: Verdict, fault: str | None = None, apart: float | None = None) -> Finding:
        return Finding.of(self.case.name, verdict.measures, fault or verdict.fault, apart)

    def _run(self, plan: Plan, outputs: Outputs) -> str | None:
        plan.into(outputs.results, self.operands, outputs.workspace)
        flags = [outputs.overrun(), self._inputs.changed()]
        if self.expected.is_sample:  # drawn inputs have finite results, so this finds poison in the rows left out
            flags += [_blank(result).any() for result in outputs.results]
        overrun, changed, *blanks = torch.stack(flags).tolist()
        self.spoiled |= overrun or changed
        if overrun or changed:
            return "it wrote outside its output or workspace" if overrun else "it changed its inputs"
        for layout, result, blank in zip(plan.results, outputs.results, blanks, strict=False):
            if blank:
                return f"{_first_element(layout.name, _blank(result))} was not written, or is not finite"
        return None

    def _run_again(self, plan: Plan, outputs: Outputs, first: Sequence[Tensor]) -> str | None:
        """On the same buffers, which now hold what the first run left there."""
        held = None
        if self.case.after_a_kernel:
            held = write_late([tensor for tensor in self.operands if tensor is not None], outputs.tensors)
        fault = self._run(plan, outputs)
        if held or not plan.repeats_exactly:
            mismatch = self.expected.judge(*outputs.results).fault
            cause = "it does not wait for the kernel before it" if held else "in a second run on the same buffers"
            fault = fault or (mismatch and f"{cause}: {mismatch}")
        if fault or not plan.repeats_exactly:
            return fault
        for layout, one, other in zip(plan.results, first, outputs.results, strict=True):
            bits = torch.int16 if one.itemsize == 2 else torch.int32
            if (changed := one.view(bits) != other.view(bits)).any():
                return f"{_first_element(layout.name, changed)} differs between two runs"
        return None

    def _compare(
        self, candidate: Candidate, results: list[Tensor], finding: Finding, other: Candidate, theirs: list[Tensor]
    ) -> dict[Candidate, Finding]:
        """Where two variants differ most, on any row, the reference decides between them."""
        disputed: list[Place] = []
        apart = 0.0
        for wanted, one, another in zip(self.expected.wanted, results, theirs, strict=False):
            difference, where = distance(one, another).flatten().max(0)
            if wanted.name != "lse":
                apart = max(apart, float(difference))
            if self.expected.is_sample and difference > wanted.allowed.min():
                disputed.append((wanted.name, unravel(int(where), one.shape)))
        if not disputed:
            return {candidate: finding._replace(apart=apart)}

        expected = self.expected.widened(disputed)
        findings = {candidate: self._finding(expected.judge(*results), apart=apart)}
        if (verdict := expected.judge(*theirs)).fault:
            findings[other] = self._finding(verdict, apart=apart)
            self._first = None if findings[candidate].fault else (candidate, results)
        return findings


def _blank(result: Tensor) -> Tensor:
    """The LSE, which alone is fp32, is -inf for a row that sees no key."""
    return result.isnan() if result.dtype == torch.float32 else ~result.isfinite()


def _first_element(name: str, flagged: Tensor) -> str:
    return f"{name}{list(unravel(int(flagged.flatten().byte().argmax()), flagged.shape))}"
