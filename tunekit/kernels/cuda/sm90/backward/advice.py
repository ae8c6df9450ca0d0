"""Which working Hopper backward configs suit a problem: where a search starts, and what it leaves out."""

from collections import ChainMap
from collections.abc import Iterator
from typing import cast

from tunekit.kernels.block_mask import suiting
from tunekit.kernels.call import Call
from tunekit.kernels.cuda.backward.division import FROM_THE_CALL
from tunekit.kernels.cuda.backward.work import divide
from tunekit.kernels.cuda.sm90.backward.layout import stages_bias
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
# `eager` takes the registers that a mask, dropout or a change of the scores would need.
_PLAIN_FEATURES = frozenset({"backward", "deterministic", "causal", "window", "packed", "padded"})
_EAGER_LAYOUT: tuple[Value, ...] = (64, "batched", 2, 1, 2, True, 128, True)


def preferred(problem: Problem) -> Iterator[dict[str, Value]]:
    """Configs to take as the default, best first. Some do not fit; the last one always does."""
    fixed: dict[str, Value] = {
        "block_n": _BLOCK_N,
        "pipelined": False,
        "ping_pong": False,
        "blocks_per_sm": 1,
        "dq_group": False,
        "kv_in_registers": False,
        "eager": False,
        "dq_sum": "ordered",
        **FROM_THE_CALL,
    }
    if problem.spec.features <= _PLAIN_FEATURES and problem.dim > 64:
        yield fixed | dict(zip(_LAYOUT_KNOBS, _EAGER_LAYOUT, strict=True)) | {"eager": True}
    for layout in _LAYOUTS:
        yield fixed | dict(zip(_LAYOUT_KNOBS, layout, strict=True))


def over_lists(configs: Iterator[dict[str, Value]], problem: Problem) -> Iterator[dict[str, Value]]:
    """Those that suit a `BlockMask`. Its tiles meet unlike queries, and would wait long for their turns at dQ."""
    assert problem.mask_rows
    most_rows = suiting(128, problem.mask_rows, least=64)
    for config in configs:
        if int(config["block_m"]) <= most_rows:
            yield config if problem.deterministic else config | {"dq_sum": "unordered"}


def adapted(spec: Spec, config: Config, target: Target) -> Iterator[Config]:
    """A config that was tuned without a bias, dropout or determinism, with room made: the smallest changes first."""
    base = {**config, "dq_sum": "ordered"} if spec.deterministic else {**config}
    fewer_buffers = [base, base | {"kv_stages": 1}, base | {"kv_stages": 1, "stages": min(int(base["stages"]), 2)}]
    if spec.mask == "additive":
        fewest = fewer_buffers[-1]
        for changed in (*fewer_buffers, fewest | {"dq_columns": 64}, fewest | {"dq_staged": False}):
            if stages_bias(spec, changed, target):
                yield changed
    yield from fewer_buffers


def redundancies(problem: Problem, config: Config, target: Target) -> Iterator[str]:
    call = Call.typical(problem)
    work = divide(problem.spec, call, config, target)
    if int(config["fold_heads"]) > call.group:
        yield f"fold_heads={call.group} folds as many heads"
    for knob in FROM_THE_CALL:
        unpinned = ChainMap({knob: FROM_THE_CALL[knob]}, cast(dict[str, Value], config))
        if config[knob] and work == divide(problem.spec, call, unpinned, target):
            yield f"{knob}=0 divides the work in the same way"
    if config["dq_sum"] == "unordered" and problem.kv_seq <= int(config["block_n"]):
        yield "one tile holds all the keys, so there is nothing to sum"
    if config["eager"] and config["schedule"] == "two_passes":
        yield "eager has no bearing on two_passes"
    if config["dq_group"] and config["dq_lag"] != (int(config["ds_stages"]) > 1):
        yield "dq_lag has no bearing on dq_group"
    if int(config["dq_columns"]) >= 2 * max(problem.dim, 64):
        yield "fewer dq_columns hold the whole head too"
