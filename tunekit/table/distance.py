"""Which entries are evidence for a call, and how near they are. A unit is about a doubling of a size."""

from math import inf, log2

from tunekit.problem import Problem, Spec

BOUND = 3.0  # an entry whose sizes are further away than this does not serve
TILE = 128  # query rows of a typical tile
_WIDEST_RATIO = 1.6  # between the head dims of a call and of an entry that serves it
# A mask that varies along both queries and keys is loaded tile by tile; one that varies along the keys, once a block.
_MASK_AXES = (0.2, 0.4, 1.2, 1.2)  # batch, head, query, key

Point = tuple[float, ...]


def features(problem: Problem) -> Spec:
    """The spec without its head dims and its dtypes' widths, on which the order of the configs hardly depends."""
    return problem.spec._replace(dim=0, v_dim=0, dtype="", mask=problem.mask and problem.mask.removesuffix("_fp32"))


def is_alike(ours: Problem, theirs: Problem) -> bool:
    """Whether the two have the same head dims and features."""
    return (ours.dim, ours.v_dim, features(ours)) == (theirs.dim, theirs.v_dim, features(theirs))


def lacking(ours: Spec, theirs: Spec) -> float:
    """How many of a call's `features` an entry was measured without. Infinite if it has others, or cannot serve."""
    if (ours.causal, ours.backward, ours.latent) != (theirs.causal, theirs.backward, theirs.latent):
        return inf
    if ours.block_mask != theirs.block_mask:  # tiles must suit its blocks
        return inf
    return sum(inf if other else 1 for own, other in zip(ours, theirs, strict=True) if own != other)


def between_dims(ours: tuple[int, int], theirs: tuple[int, int]) -> float:
    """Between two (dim, v_dim). Any difference counts for much, and more where the entry's tiles may be too large."""
    if ours == theirs:
        return 0.0
    doublings = (abs(log2(ours[0] / theirs[0])) + abs(log2(ours[1] / theirs[1]))) / 2
    is_narrower = theirs[0] < ours[0] or theirs[1] < ours[1]
    return 2.5 + 3 * doublings + 0.4 * is_narrower if doublings <= log2(_WIDEST_RATIO) else inf


def point(problem: Problem, sms: int | None, kind: Spec | None = None) -> Point:
    """Where a problem lies among entries with the features of `kind`.

    `sms` is None for the interpreter, which runs tiles one by one and so does not care how many there are.
    """
    p, group = problem, problem.heads // problem.kv_heads
    short = p.seq < TILE  # a group's heads can then share a tile, and count as rows
    rows, heads = (p.seq * group, p.kv_heads) if short else (p.seq, p.heads)
    tiles = p.batch * heads * -(-rows // TILE)
    if p.requests and p.paged and not short:  # some prompts among many decode steps
        tiles = heads * sum(requests.entries * -(-requests.queries // TILE) for requests in p.groups)
    keys = _scale(_keys_of_a_tile(p), 16, 128, 1024, 16384)
    sizes = [
        _scale(tiles / sms, 1 / 16, 1 / 4, 4, 16) if sms else 0.0,
        _scale(min(rows, TILE) if short else rows, 16, 16, 512, 4096),
        keys / 2 if kind and kind.paged else keys,  # a call knows only the width of its page table
        min(log2(group), 3) * (0.5 if short else 0.15),
        0.25 * min(log2(p.seq), 4),  # a decode step, or tiny sequences
        # These break ties.
        0.1 * (p.layout == "blhd"),
        0.1 * (p.align == "bottom_right"),
        0.1 * (p.dtype == "bf16"),
        0.02 * log2(p.seq * p.kv_seq),
    ]
    if kind and kind.mask:
        sizes += [weight * (size > 1) for weight, size in zip(_MASK_AXES, p.mask_shape, strict=True)]
    if kind and kind.paged:  # pages under 16 tokens need another loader
        sizes += [0.35 * log2(min(p.page or 1, 16)), 0.7 * (p.seq > 1 and bool(p.requests))]
    return tuple(sizes)


def _keys_of_a_tile(p: Problem) -> int:
    """The most keys that one tile of queries visits."""
    keys = max(group.keys for group in p.groups) if p.requests else p.kv_seq
    right = 0 if p.causal else p.window_right
    if right is None:
        return keys
    if p.window_left is not None:
        return min(keys, p.window_left + min(p.seq, TILE) + right)
    return min(keys, p.seq + right) if p.align == "top_left" else keys


def _scale(size: float, least: float, low: float, high: float, most: float) -> float:
    """Doublings: whole ones from `low` to `high`, half ones out to `least` and `most`, none beyond."""
    return log2(min(max(size, least), most) * min(max(size, low), high)) / 2
