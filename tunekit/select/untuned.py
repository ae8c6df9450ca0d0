"""Where a family's default config beats SDPA on a card that nobody has tuned."""

from tunekit.kernels.target import Target
from tunekit.problem import Problem

_WIDEST_FLASH_HEAD = 256


def sdpa_lacks_cudnn(target: Target) -> bool:
    """SDPA prefers cuDNN on sm_9x and sm_10x. Ampere, Ada and sm_12x get FlashAttention-2 or the efficient back end."""
    return target.capability // 10 in (8, 12)


def flash_attention_takes(problem: Problem) -> bool:
    return not problem.mask and problem.dim == problem.v_dim <= _WIDEST_FLASH_HEAD


def default_beats_sdpa(problem: Problem, target: Target) -> bool:
    p = problem
    if not sdpa_lacks_cudnn(target) or flash_attention_takes(p):
        return False
    has_bias = p.spec.additive and min(p.mask_shape[1:3]) > 1
    return not (p.backward and has_bias and max(p.dim, p.v_dim) <= 128)
