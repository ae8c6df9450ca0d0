"""The calls that an engine's steps can make, so that their binaries are built while it loads the model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform

from tunekit.errors import TunekitError
from tunekit.flags import Requests
from tunekit.problem import Problem
from tunekit.runtime.builds import Builds
from tunekit.runtime.inputs.invariance import is_invariant
from tunekit.runtime.inputs.operands import DTYPE_NAMES

_MOST_DRAFT_TOKENS = 16


def is_batch_invariant() -> bool:
    return envs.VLLM_BATCH_INVARIANT or is_invariant()


def query_bound(longest: int) -> int:
    """A `max_seqlen_q` that many steps share, so that they share a plan too. A decode's is exact."""
    return max(longest, 1) if longest <= _MOST_DRAFT_TOKENS else 1 << (longest - 1).bit_length()


def start_builds(*, paged: bool, most_queries: int | None = None, **flags: Any) -> Builds:
    """For the layer that the engine is making, by its problem flags. Raises if no kernel can serve it."""
    config: VllmConfig = get_current_vllm_config()
    most_tokens = config.scheduler_config.max_num_batched_tokens
    largest = Problem.of(
        batch=config.scheduler_config.max_num_seqs,
        seq=query_bound(min(most_queries or most_tokens, most_tokens, config.model_config.max_model_len)),
        kv_seq=config.model_config.max_model_len,
        dtype=DTYPE_NAMES[config.model_config.dtype],
        ragged="packed",
        page=config.cache_config.block_size if paged else None,
        batch_invariant=is_batch_invariant(),
        **flags,
    )
    return _builds_up_to(largest, torch.device(current_platform.device_type))


@cache  # a model's layers are of few kinds
def _builds_up_to(largest: Problem, device: torch.device) -> Builds:
    builds = Builds(_steps_up_to(largest), device)
    if not builds.are_all_served:
        raise TunekitError(f"no kernel serves `{largest}` on this GPU: choose another attention backend")
    return builds


def _steps_up_to(largest: Problem) -> Iterator[Problem]:
    """Batches of equal requests, and those of one prompt among decodes."""
    for batch in _doublings(largest.batch):
        for seq in _doublings(largest.seq):
            step = replace(largest, batch=batch, seq=seq)
            yield step
            if not largest.paged:
                yield replace(step, kv_seq=seq)
            elif batch > 1 and seq > 1:
                prompt, decodes = Requests(1, seq, step.kv_seq), Requests(batch - 1, 1, step.kv_seq)
                yield replace(step, requests=f"{prompt} {decodes}")


def _doublings(last: int) -> list[int]:
    return [2**power for power in range((last - 1).bit_length())] + [last]
