"""Runs variants on one set of inputs, with every tensor at the edge of a mapping, and finds what is wrong."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.inputs.operands import Operands, describe, is_latent, with_latent_v
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.plan import Plan
from tunekit.tuning.check.cases import Case
from tunekit.tuning.check.check import Place, Verdict, distance, expect, start_finding, unequal_bits, unravel
from tunekit.tuning.check.isolated import POISON, Isolated, Side, copy_into
from tunekit.tuning.check.late_writer import written_late
from tunekit.tuning.workers.outcomes import Candidate, Finding

_BUFFER_ALIGNMENT = 256  # of a workspace and of a mask's plan
_FindFault = Callable[[], str | None]  # reads what the device has been told to work out
_Run = tuple[Candidate, list[Tensor]]


class Inputs:
    """Copies of a call's operands, each at one side of a mapping of its own. A latent V stays within K."""

    def __init__(self, operands: Operands, side: Side) -> None:
        given = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
        if latent := is_latent(operands):
            del given["v"]
        self._placed = {
            name: Isolated(
                x.shape, x.stride(), x.dtype, x.device, side, _BUFFER_ALIGNMENT if name == "mask_plan" else 1
            )
            for name, x in given.items()
        }
        copies = operands._replace(**{name: copy_into(self._placed[name].tensor, x) for name, x in given.items()})
        self.operands = with_latent_v(copies) if latent else copies
        self._checksums = self._sums()

    def changed(self) -> Tensor:
        return (self._sums() != self._checksums).any()

    def _sums(self) -> Tensor:
        return torch.stack([placed.bytes.view(torch.int64).sum() for placed in self._placed.values()])


class Outputs:
    """A plan's results and its workspace, poisoned, each at one side of a mapping of its own."""

    def __init__(self, plan: Plan, side: Side) -> None:
        device = plan.device
        self._placed = [Isolated(*result.allocation, device, side, ALIGNMENT) for result in plan.results]
        self.results = [r.without_padding(placed.tensor) for r, placed in zip(plan.results, self._placed, strict=True)]
        self.workspace = None
        if plan.workspace_bytes:
            placed = Isolated((plan.workspace_bytes,), (1,), torch.uint8, device, side, _BUFFER_ALIGNMENT)
            self._placed.append(placed)
            self.workspace = placed.tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [placed.tensor for placed in self._placed]

    def overrun(self) -> Tensor:
        return torch.cat([part for placed in self._placed for part in placed.slack]).min() != POISON


class Harness:
    """The reference is computed once, on all rows or on a sample of them, and serves every variant."""

    def __init__(self, case: Case, operands: Operands, settings: Settings) -> None:
        self.case, self._inputs = case, Inputs(operands, case.side)
        self.operands, self.settings = self._inputs.operands, settings
        self.call = describe(self.operands, settings._replace(return_lse=case.lse)).call
        self.expected = expect(self.operands, settings, case.seed if case.sampled else None)
        self._first: _Run | None = None  # to pass: the others are compared with it
        self.spoiled = False  # a variant wrote where it must not, so nothing in memory can be trusted

    def examine(self, candidate: Candidate, plan: Plan, thorough: bool) -> dict[Candidate, Finding]:
        """Its finding, and another candidate's too if comparing the two shows that one to be wrong.

        The device is given all its work before anything is read, since each wait is long on a card that is shared.
        """
        outputs = Outputs(plan, self.case.side)
        plan.into(outputs.results, self.operands, outputs.workspace)
        results = [result.clone() for result in outputs.results] if thorough else outputs.results
        verdict, faults = self.expected.start_judging(*results), []
        if self.expected.is_sample:  # drawn inputs have finite results, so this finds poison in the rows left out
            faults.append(start_finding(plan.tensor_names, map(_blank, results), "was not written, or is not finite"))
        if thorough:
            faults += self._run_again(plan, outputs, results)
        other = self._first if thorough and self._first and self._first[0] != candidate else None
        pairs = zip(results, other[1], strict=True) if other else ()
        differences = [distance(ours, theirs).flatten().max(0) for ours, theirs in pairs]
        overrun, changed = torch.stack([outputs.overrun(), self._inputs.changed()]).tolist()

        finding = self._finding(verdict())
        if overrun or changed:
            self.spoiled = True
            fault = "it wrote outside its output or workspace" if overrun else "it changed its inputs"
            return {candidate: finding._replace(fault=fault)}
        finding = finding._replace(fault=finding.fault or next(filter(None, (find() for find in faults)), None))
        if finding.fault or not thorough:
            return {candidate: finding}
        if other is None:
            self._first = (candidate, results)
            return {candidate: finding}
        return self._compare((candidate, results), other, finding, differences)

    def _finding(self, verdict: Verdict, apart: float | None = None) -> Finding:
        return Finding.of(self.case.name, verdict.measures, verdict.fault, apart)

    def _run_again(self, plan: Plan, outputs: Outputs, first: Sequence[Tensor]) -> list[_FindFault]:
        """On the same buffers, which now hold what the first run left there."""
        late = self.case.after_a_kernel
        inputs = [tensor for tensor in self.operands if tensor is not None]
        with written_late(inputs, outputs.tensors) if late else contextlib.nullcontext():
            plan.into(outputs.results, self.operands, outputs.workspace)
        faults: list[_FindFault] = []
        if late or not plan.repeats_exactly:
            verdict = self.expected.start_judging(*outputs.results)
            cause = "it does not wait for the kernel before it" if late else "in a second run on the same buffers"
            faults.append(lambda: (fault := verdict().fault) and f"{cause}: {fault}")
        if plan.repeats_exactly:
            faults.append(
                start_finding(plan.tensor_names, map(unequal_bits, first, outputs.results), "differs between two runs")
            )
        return faults

    def _compare(
        self, ours: _Run, theirs: _Run, finding: Finding, differences: Sequence[tuple[Tensor, Tensor]]
    ) -> dict[Candidate, Finding]:
        """Where two variants differ most, on any row, the reference decides between them."""
        (candidate, results), (other, their_results) = ours, theirs
        disputed: list[Place] = []
        apart = 0.0
        for wanted, result, (difference, where) in zip(self.expected.wanted, results, differences, strict=False):
            if wanted.name != "lse":
                apart = max(apart, float(difference))
            if self.expected.is_sample and float(difference) > self._least_allowed[wanted.name]:
                disputed.append((wanted.name, unravel(int(where), result.shape)))
        if not disputed:
            return {candidate: finding._replace(apart=apart)}

        expected = self.expected.widened(disputed)
        findings = {candidate: self._finding(expected.judge(*results), apart)}
        if (verdict := expected.judge(*their_results)).fault:
            findings[other] = self._finding(verdict, apart)
            self._first = None if findings[candidate].fault else ours
        return findings

    @cached_property
    def _least_allowed(self) -> dict[str, float]:
        return {wanted.name: float(wanted.allowed.min()) for wanted in self.expected.wanted}


def _blank(result: Tensor) -> Tensor:
    """The LSE, which alone is fp32, is -inf for a row that sees no key."""
    return result.isnan() if result.dtype == torch.float32 else ~result.isfinite()
