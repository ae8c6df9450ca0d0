"""What PyTorch has on the cards where it lacks cuDNN, and where a default config beats that by half or more.

The bounds come from a Hopper card that posed as sm_80 and sm_86: see docs/benchmarks.md.
"""

from tunekit.kernels.target import Target
from tunekit.problem import Problem
from tunekit.select.forms import pytorch_fuses, simplified
from tunekit.table.gpus import HOPPER

_WIDEST_FLASH_HEAD = 256
_WIDEST_QUICK_BACKWARD = 128  # beyond this head dim, the efficient back end's backward pass is slow at any length
_NO_FLASH_BACKWARD = 193, 224  # bounds of the head dims for which PyTorch avoids it on cards with little shared memory
_MOST_FLASH_SEQUENCES = 65535  # they lie along an axis of its grid
_FLASH_PADDING_ROWS = 128  # its backward pass sums dQ in fp32, with so many more rows for each sequence
_MOST_FLASH_PADDING_BYTES = 2**30
_LEAST_LEAD, _LEAD_PER_DOUBLING, _BORROWED_LEAD = 1.1, 0.1, 0.15
_LEAST_TRAINING_KEYS, _LEAST_TRAINING_KEYS_ADDITIVE = 256, 1024


def sdpa_lacks_cudnn(target: Target) -> bool:
    """SDPA prefers cuDNN on sm_9x and sm_10x. Ampere, Ada and sm_12x get FlashAttention-2 or the efficient back end."""
    return target.capability // 10 in (8, 12)


def flash_attention_takes(problem: Problem) -> bool:
    return not problem.mask and problem.dim == problem.v_dim <= _WIDEST_FLASH_HEAD


def lead_over_flash(distance: float, is_borrowed: bool) -> float:
    """How far ahead of FlashAttention-2 a kernel must be predicted, by entries at this distance from the call.

    It has the instructions of our mma.sync kernels, and is seldom far behind. So the lead must exceed the error.
    """
    return _LEAST_LEAD + _LEAD_PER_DOUBLING * distance + _BORROWED_LEAD * is_borrowed


def sdpa_keeps_all_scores(problem: Problem) -> bool:
    """On a card where it lacks cuDNN. A search does not time that, as it repeats K and V for SDPA."""
    return not flash_attention_takes(problem) and problem.heads > problem.kv_heads > 1


def guard_is_costly(backward: Problem, target: Target) -> bool:
    """Whether the fallback's guard against a bias's huge rows costs more than a kernel can lose to bare SDPA.

    It waits for the GPU, or in a graph doubles the head dim. A patch takes no guard.
    """
    return sdpa_lacks_cudnn(target) and backward.spec.additive and backward.dtype == "bf16"


def flash_takes_heads(dim: int, v_dim: int, trains: bool) -> bool:
    """As they are, on any card."""
    if trains and _NO_FLASH_BACKWARD[0] <= dim <= _NO_FLASH_BACKWARD[1]:  # a graph's symbolic dim is in no range
        return False
    return dim == v_dim <= _WIDEST_FLASH_HEAD and dim % 8 == 0


def flash_takes_chunk(problem: Problem, target: Target) -> bool:
    """Whether the fallback gives this bottom-right causality to FlashAttention-2: see runtime/flash_chunk.py."""
    p = problem
    if target.capability < 80 or target.arch == HOPPER or not p.spec.features <= {"causal", "backward"}:
        return False
    return p.causal and p.align == "bottom_right" and p.seq < p.kv_seq and flash_takes_heads(p.dim, p.v_dim, p.backward)


def flash_takes_backward(problem: Problem, target: Target) -> bool:
    """Whether FlashAttention-2 can take over this packed backward pass after a kernel's forward pass."""
    p = problem
    if not (p.backward and p.ragged == "packed" and sdpa_lacks_cudnn(target)):
        return False
    if not p.spec.features <= {"backward", "packed", "causal", "window"}:
        return False
    if not flash_takes_heads(p.dim, p.v_dim, trains=True) or p.batch > _MOST_FLASH_SEQUENCES:
        return False
    if 4 * p.batch * _FLASH_PADDING_ROWS * p.heads * p.dim > _MOST_FLASH_PADDING_BYTES:
        return False
    if p.window and not p.causal and p.seq > p.kv_seq:  # it bounds the window's right side by the number of keys
        return False
    return p.align == "bottom_right" or not (p.causal or p.window)


def sdpa_serves(problem: Problem, target: Target, lse: bool = False) -> bool:
    """Whether PyTorch has a fused kernel for it, on any card."""
    plain = simplified(problem)
    by_flash = flash_takes_backward(plain, target) or flash_takes_chunk(plain, target)
    return pytorch_fuses(plain, lse) or (by_flash and not lse)


def default_beats_sdpa(problem: Problem) -> bool:
    """On a card where it lacks cuDNN. A backward problem stands for both passes."""
    p, width = problem, max(problem.dim, problem.v_dim)
    if flash_attention_takes(p):
        return False
    if sdpa_keeps_all_scores(p):
        return True
    if not p.backward:
        return width <= _WIDEST_FLASH_HEAD or p.heads != p.kv_heads
    if width > _WIDEST_QUICK_BACKWARD:
        return True
    if not p.spec.additive:
        return p.kv_seq >= _LEAST_TRAINING_KEYS
    _, heads, queries, _ = p.mask_shape
    hides_no_block = heads > 1 and queries > 1  # such a bias is not searched for any
    return p.kv_seq >= _LEAST_TRAINING_KEYS_ADDITIVE and not hides_no_block
