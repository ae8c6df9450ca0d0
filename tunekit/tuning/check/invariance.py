"""Whether a batch-invariant variant keeps its promise: the bits of its family's default, alone and in a batch."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tunekit.kernels.call import Call
from tunekit.kernels.tensors import RESULTS
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands, describe
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.plan import Plan
from tunekit.tuning.check.check import start_finding, unequal_bits

Planner = Callable[[Call], Plan]  # of one variant


def find_variance(
    problem: Problem, operands: Operands, settings: Settings, variant: Planner, default: Planner
) -> str | None:
    """The first difference in bits. The problem aligns bottom right, and its last sequence is its longest."""
    settings = settings._replace(return_lse=True)
    in_batch = _run(variant, operands, settings)
    unequal = map(unequal_bits, in_batch, _run(default, operands, settings))
    if fault := start_finding(RESULTS["forward"], unequal, "has other bits than with the family's default config")():
        return fault
    for queries in _chunks(problem):
        alone = _run(variant, *_last_sequence_alone(problem, operands, settings, queries))
        unequal = map(unequal_bits, alone, _of_last_sequence(problem, in_batch, queries))
        complaint = f"of queries {queries.start} to {queries.stop - 1} has other bits alone than in a batch"
        if fault := start_finding(RESULTS["forward"], unequal, complaint)():
            return fault
    return None


def _chunks(problem: Problem) -> Iterator[slice]:
    """The whole sequence, its last third and its last token. If it is causal, an early token too."""
    count = problem.seq
    yield from (slice(0, count), slice(count * 2 // 3, count), slice(count - 1, count))
    if problem.causal:
        yield slice(count // 7, count // 7 + 1)


def _run(planner: Planner, operands: Operands, settings: Settings) -> Sequence[Tensor]:
    out, lse = planner(describe(operands, settings).call)(*operands)
    return out, lse


def _last_sequence_alone(
    problem: Problem, operands: Operands, settings: Settings, queries: slice
) -> tuple[Operands, Settings]:
    """The call of these queries alone, before any later token has joined the keys."""

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=operands.q.device)

    count, keys = queries.stop - queries.start, problem.kv_seq - (problem.seq - queries.stop)
    if problem.ragged != "packed":
        k, v = operands.k[-1:, :, :keys], operands.v[-1:, :, :keys]
        lengths = {"q_lengths": integers(count), "kv_lengths": integers(keys)} if problem.ragged else {}
        return operands._replace(q=operands.q[-1:, :, queries], k=k, v=v, **lengths), settings

    operands = operands._replace(q=operands.q[-problem.seq :][queries], q_lengths=integers(0, count))
    if operands.page_table is not None:
        table = operands.page_table[-1:]
        settings = settings._replace(max_seqlens=(count, table.shape[1] * operands.k.shape[1]))
        return operands._replace(page_table=table, kv_lengths=integers(keys)), settings
    k, v = operands.k[-problem.kv_seq :][:keys], operands.v[-problem.kv_seq :][:keys]
    return operands._replace(k=k, v=v, kv_lengths=integers(0, keys)), settings._replace(max_seqlens=(count, keys))


def _of_last_sequence(problem: Problem, results: Sequence[Tensor], queries: slice) -> Sequence[Tensor]:
    out, lse = results
    if problem.ragged == "packed":
        return out[-problem.seq :][queries], lse[:, -problem.seq :][:, queries]
    return out[-1:, :, queries], lse[-1:, :, queries]
