"""Which working Hopper backward configs suit a problem: where a search starts, and what it leaves out."""

from collections.abc import Iterator

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.backward.work import divide, folded_heads
from tunekit.kernels.family import Config, Value
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec

_LAYOUT_KNOBS = ("block_m", "schedule", "stages", "kv_stages", "ds_stages", "dq_lag", "dq_columns", "dq_staged")
# By falling need of registers and shared memory. The last fits every head.
_LAYOUTS = (
    (128, "batched", 2, 2, 2, True, 64, True),
    (128, "batched", 2, 1, 2, True, 64, True),
    (64, "overlapped", 2, 1, 2, True, 128, True),
    (64, "overlapped", 2, 1, 2, True, 64, True),
    (64, "frugal", 2, 1, 1, False, 64, True),
    (64, "frugal", 2, 1, 1, False, 64, False),
    (64, "two_passes", 2, 1, 1, False, 64, False),
    (64, "two_passes", 1, 1, 1, False, 128, False),
    (64, "two_passes", 1, 1, 1, False, 64, False),
)
_BLOCK_N = 128
_ENOUGH_WAVES = 3
_FEW_QUERIES = 1024


def preferred(problem: Problem, target: Target) -> Iterator[dict[str, Value]]:
    """Configs to take as the default, best first. Some do not fit; the last one always does."""
    fixed: dict[str, Value] = {
        "block_n": _BLOCK_N,
        "pipelined": False,
        "ping_pong": False,
        "dq_sum": "ordered",
        "fold_heads": _heads_to_fold(problem, target),
        "split_queries": 1,
        "stagger": 2 if problem.seq <= _FEW_QUERIES else 4,
    }
    for layout in _LAYOUTS:
        yield fixed | dict(zip(_LAYOUT_KNOBS, layout, strict=True))


def _heads_to_fold(problem: Problem, target: Target) -> int:
    """As many as leave the card enough tiles to even out their lengths."""
    unfolded_tiles = problem.batch * problem.heads * ceil_div(problem.kv_seq, _BLOCK_N)
    most = max(1, min(unfolded_tiles // (_ENOUGH_WAVES * target.sms), 64))
    return folded_heads(problem.heads // problem.kv_heads, most)


def adapted(spec: Spec, config: Config) -> Iterator[Config]:
    """A config that was tuned without dropout, softcap or determinism, with room made: the smallest changes first."""
    base = {**config, "dq_sum": "ordered"} if spec.deterministic else {**config}
    yield base
    yield base | {"kv_stages": 1}
    yield base | {"kv_stages": 1, "stages": min(int(base["stages"]), 2)}


def redundancies(problem: Problem, config: Config, target: Target) -> Iterator[str]:
    work = divide(problem.spec, Call.typical(problem), config, target.sms)
    if int(config["fold_heads"]) != work.fold:
        yield f"fold_heads={work.fold} folds as many heads"
    if config["split_queries"] != 1 and work.query_splits == 1:
        yield "there are too many tiles of keys, or too few queries, to split"
    if config["dq_sum"] == "unordered" and problem.kv_seq <= int(config["block_n"]):
        yield "one tile holds all the keys, so there is nothing to sum"
    if int(config["dq_columns"]) >= 2 * max(problem.dim, 64):
        yield "fewer dq_columns hold the whole head too"
