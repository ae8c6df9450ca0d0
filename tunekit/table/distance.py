"""How alike two problems are to a kernel.

A problem is a point, and distance is Euclidean. One unit is a doubling of a size where that size decides which config
wins. Beyond that range a doubling counts half, and further out nothing.
"""

from functools import lru_cache
from math import inf, log2

from tunekit.problem import Problem, Spec

BOUND = 3.0  # an entry further away than this does not serve
OTHER_DIMS = 1.75  # the least distance between problems of different head dims
OTHER_MODEL = 1.0  # how much nearer an entry of another GPU model must be, to come before one of this model
TILE = 128  # query rows of a typical tile
_WIDEST_RATIO = 4 / 3  # between the head dims of a call and of an entry that serves it
_FEW_KEYS = 64
# A mask that varies along both queries and keys is loaded tile by tile; one that varies along the keys, once a block.
_MASK_AXES = {"b": 0.2, "h": 0.4, "q": 1.2, "k": 1.2}
_HIDDEN_SHARE = 0.3  # only breaks ties: the host never reads a call's mask, so only tuned problems know their share
# Features that change what a kernel loads. The others only change its arithmetic.
_LOADING = ("window", "ragged", "mask", "qk_dtype", "paged", "kv_dtype")
_PLAIN = Spec(0, 0, "fp16")
_OTHER_DTYPE = {"fp16": "bf16", "bf16": "fp16"}

Point = tuple[float, ...]


def features(problem: Problem) -> Spec:
    """What must be equal between a problem and its own entries: the spec without head dims or a mask's width."""
    return lenders(problem.spec)[0]


@lru_cache(maxsize=1024)
def lenders(spec: Spec) -> tuple[Spec, ...]:
    """The `features` of the entries whose configs a call may borrow: its own first, and the plain problem's last."""
    own = spec._replace(dim=0, v_dim=0, mask=spec.mask and spec.mask.removesuffix("_fp32"))
    plain = Spec(0, 0, spec.dtype, causal=spec.causal, backward=spec.backward)
    same_loads = plain._replace(**{name: getattr(own, name) for name in _LOADING})
    only_pages = plain._replace(ragged=spec.ragged, paged=True) if spec.paged else plain
    kinds = []
    for kind in (own, same_loads, only_pages, plain):
        kinds.append(kind)
        if kind != plain or spec.backward:  # the shipped table has both dtypes only for plain forward problems
            kinds.append(kind._replace(dtype=_OTHER_DTYPE[spec.dtype]))
    return tuple(dict.fromkeys(kinds))


def point(problem: Problem, sms: int | None, kind: Spec = _PLAIN) -> Point:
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
    sizes: Point = (
        _scale(tiles / sms, 1 / 16, 1 / 4, 4, 16) if sms else 0.0,
        _scale(min(rows, TILE) if short else rows, 16, 16, 512, 4096),
        keys / 2 if kind.paged else keys,  # a call knows only the width of its page table
        min(log2(group), 3) * (0.5 if short else 0.15),
        min(log2(p.seq), 4) / 4 if short and p.kv_seq <= _FEW_KEYS else 0.0,  # tiny sequences, or a decode's start
        0.1 * (p.layout == "blhd"),
        0.1 * (p.align == "bottom_right"),
        # Among entries that are otherwise alike, the closest sizes win.
        0.02 * log2(p.seq),
        0.02 * log2(p.kv_seq),
        0.02 * log2(p.batch * p.heads),
    )
    if kind.mask:
        sizes += _of_mask(p)
    if kind.ragged:
        sizes += _of_requests(p)
    return sizes


def between_dims(ours: tuple[int, int], theirs: tuple[int, int]) -> float:
    """The distance between two (dim, v_dim). Any difference counts for much: registers and tile shapes follow them."""
    if ours == theirs:
        return 0.0
    ratio = max(ours[0] / theirs[0], theirs[0] / ours[0], ours[1] / theirs[1], theirs[1] / ours[1])
    return OTHER_DIMS + log2(ratio) if ratio <= _WIDEST_RATIO else inf


def _of_mask(p: Problem) -> Point:
    varying = "" if p.mask_axes == "one" else p.mask_axes or "bqk"
    sizes = {"b": p.batch, "h": p.heads, "q": p.seq, "k": p.kv_seq}
    axes = [weight * (axis in varying and sizes[axis] > 1) for axis, weight in _MASK_AXES.items()]
    return (*axes, _HIDDEN_SHARE * (p.mask_hidden or 0.0))


def _of_requests(p: Problem) -> Point:
    """Pages under 16 tokens need another loader. A call's lengths are on the GPU, but it shows if it is a mixed one."""
    page, mixed = p.page or 1, p.paged and p.seq > 1
    return (0.35 * log2(min(page, 16)), 0.1 * log2(min(page, 256)), (0.7 if mixed else 0.1) * bool(p.requests))


def _keys_of_a_tile(p: Problem) -> int:
    """The most keys that one tile of queries visits."""
    right = 0 if p.causal else p.window_right
    if right is None:
        return p.kv_seq
    if p.window_left is not None:
        return min(p.kv_seq, p.window_left + min(p.seq, TILE) + right)
    return min(p.kv_seq, p.seq + right) if p.align == "top_left" else p.kv_seq


def _scale(size: float, least: float, low: float, high: float, most: float) -> float:
    """Doublings: whole ones from `low` to `high`, half ones out to `least` and `most`, none beyond."""
    outer = least if size < least else most if size > most else size
    inner = low if size < low else high if size > high else size
    return log2(outer * inner) / 2
