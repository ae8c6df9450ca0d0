"""The forms in which a call is posed to the table: simplified, with padded head dims, and pass by pass."""

from dataclasses import replace

from tunekit.kernels.call import ALIGNMENT, ceil_div
from tunekit.problem import SDPA_FEATURES, Problem

_TILE_ROWS = 64
_LEAST_SAVED_ELEMENTS = 24 * 2**20  # of K and V. Reading so many from L2 takes a little longer than a join


def reach(
    causal: bool, left: int | None, right: int | None, align: str, seq: int, kv_seq: int
) -> tuple[bool, int | None, int | None]:
    """Causality and the window's sides, less those that hide no key at these lengths or at shorter ones."""
    behind, ahead = (seq, kv_seq) if align == "top_left" else (kv_seq, seq)
    right = 0 if causal else right
    if left is not None and left >= behind - 1:
        left = None
    if right is not None and right >= ahead - 1:
        right = None
    return (True, left, None) if right == 0 else (False, left, right)


def simplified(problem: Problem) -> Problem:
    p = problem
    causal, left, right = reach(p.causal, p.window_left, p.window_right, p.align, p.seq, p.kv_seq)
    if (causal, left, right) == (p.causal, p.window_left, p.window_right):
        return p
    return replace(p, causal=causal, window_left=left, window_right=right)


def sharing_pays(problem: Problem) -> bool:
    """Whether reading the shared prefix once, for the tiles of the whole batch, is worth a join."""
    p, keys, group = problem, problem.shared_prefix or 0, problem.heads // problem.kv_heads
    if p.window_left is not None and p.window_left < 2 * keys:  # most requests would have outgrown it
        return False
    apart = sum(each.entries * ceil_div(each.queries * group, _TILE_ROWS) for each in p.groups if each.keys > keys)
    together = ceil_div(p.tokens[0] * group, _TILE_ROWS)
    saved_elements = (apart - together) * p.kv_heads * keys * (p.dim + p.v_dim)
    return apart >= 2 * together and saved_elements >= _LEAST_SAVED_ELEMENTS


def padded_dim(dim: int, element_bytes: int) -> int:
    return dim + -dim % (ALIGNMENT // element_bytes)


def padded(problem: Problem) -> Problem:
    """With the head dims that a kernel is given."""
    return replace(problem, dim=padded_dim(problem.dim, problem.spec.qk_bytes), v_dim=padded_dim(problem.v_dim, 2))


def passes(problem: Problem) -> list[Problem]:
    """What the runtime poses for a problem: itself, and after a backward one its forward pass and `twins`."""
    if not problem.backward:
        return [problem]
    backward = replace(problem, sinks=False, batch_invariant=False)  # these reach it only through the forward pass
    return [backward, problem.forward, *twins(backward)]


def twins(backward: Problem) -> list[Problem]:
    """Those that kernels must serve too, if they are to serve this one.

    Checkpointing runs a call with no gradients, when nothing shows that its bias is learned, and then with them. Both
    runs must drop the same weights, so with dropout a learned bias and a frozen one go the same way.
    """
    if not (backward.dropout and backward.spec.additive):
        return []
    return [replace(backward, mask_gradient=not backward.mask_gradient)]


def pytorch_fuses(problem: Problem, lse: bool) -> bool:
    """Whether SDPA's own arguments express this, so that it runs with no score matrix in memory."""
    spec = problem.spec
    if lse or not spec.features <= SDPA_FEATURES or spec.mask == "additive_fp32":
        return False
    return not spec.causal or (spec.mask is None and (problem.align == "top_left" or problem.seq == problem.kv_seq))
