"""What the worker process of a survey does."""

import contextlib
import gc
import os
from collections.abc import Iterator
from functools import cache

import torch

from tunekit.problem import Problem
from tunekit.runtime.explanation import stats
from tunekit.runtime.policy import use_table
from tunekit.table import Table
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.measure.bench import current_device, race
from tunekit.tuning.measure.effort import BRIEF
from tunekit.tuning.measure.peers import PEERS
from tunekit.tuning.measure.survey import Serving
from tunekit.tuning.workers.outcomes import Row

_WIDEST_VARLEN_HEAD = 256


@contextlib.contextmanager
def _freeing_memory() -> Iterator[None]:
    """For the card's other workers. As a decorator, it acts once the function's tensors are gone."""
    try:
        yield
    finally:
        gc.collect(1)  # the young generations: a loaded table would take longer to walk than a race
        torch.cuda.empty_cache()


@_freeing_memory()
def warm_peer(problem: Problem) -> None:
    """SDPA takes longer to plan for a new shape than to be raced on it."""
    operands, _ = make_inputs(problem, current_device(), padding=0, with_forward_pass=False)
    peer = PEERS[_peer_of(problem)](problem, operands)
    (peer.both_passes if problem.backward else peer.forward)(operands)()


@_freeing_memory()
def race_briefly(problem: Problem, serving: Serving) -> Row:
    stats(reset=True)
    row = race(problem, [_peer_of(problem)], _table(serving), current_device(), effort=BRIEF)
    return row._replace(kernels="; ".join(name for counts in stats().values() for name in counts))


def _peer_of(problem: Problem) -> str:
    """A packed batch is padded for SDPA only where `varlen_attn` cannot take it."""
    suits_varlen = problem.dim == problem.v_dim <= _WIDEST_VARLEN_HEAD and torch.cuda.is_available()
    return "varlen" if problem.ragged == "packed" and not problem.paged and suits_varlen else "sdpa"


@cache
def _table(serving: Serving) -> Table:
    os.environ["TUNEKIT_BUILD_CORES"] = "0"  # no other sizes will follow
    os.environ["TUNEKIT_FIRST_CHECK"] = "0"  # each race checks its own call
    return use_table(serving.table, families=serving.families, shipped=serving.shipped)
