"""SDPA as it runs on the cards before Hopper, and on a Hopper card that poses as one."""

import torch

from tunekit.problem import Problem
from tunekit.runtime.launch.driver import target_of
from tunekit.select.untuned import flash_attention_takes, sdpa_lacks_cudnn
from tunekit.table.gpus import posed_arch


def hold_sdpa_to_the_pose() -> None:
    """For the whole process. On the posed cards, SDPA never reaches cuDNN."""
    if posed_arch():
        torch.backends.cuda.enable_cudnn_sdp(False)


def needs_repeated_heads(problem: Problem, has_mask: bool, device: torch.device) -> bool:
    """Whether SDPA would keep all scores in memory for grouped heads, so that models repeat K and V for it."""
    if problem.heads == problem.kv_heads or not sdpa_lacks_cudnn(target_of(device)):
        return False
    return has_mask or not flash_attention_takes(problem)
