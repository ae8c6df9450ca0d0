"""Which table serves this process's calls, and whether it may compile."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import torch

from tunekit.kernels.family import Family
from tunekit.runtime import routes
from tunekit.runtime.explanation import Tally
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings, check_table
from tunekit.select.choice import Chooser
from tunekit.table import Table, serving_table
from tunekit.table.files import TableSource

# ROCm calls its GPUs "cuda" too. Tests add "cpu", which Triton's interpreter then serves.
KERNEL_DEVICES = set() if torch.version.hip else {"cuda"}
# Each is told of every forward call, on normalised operands. While there is one, no route is kept.
OBSERVERS: list[Callable[[Operands, Settings], None]] = []


@dataclass(frozen=True, eq=False)
class Policy:
    table: Table | None = None  # None: the default one, read when it is first needed
    compile: bool = True
    families: tuple[Family, ...] = ()
    shipped: bool = True  # whether the shipped table lies under one that is given by its path


_policy = Policy()


def use_table(
    table: TableSource | None = None,
    compile: bool = True,
    *,
    families: Iterable[str | os.PathLike[str]] = (),
    shipped: bool = True,
) -> Table:
    """Serve this process's calls from a table, a bundle or a results folder; None means `TUNEKIT_TABLE`, if set.

    It lies on top of the shipped table, so tuning only adds. `shipped=False`, or a `Table` object, gives it alone.
    With `compile=False` only the binaries of a bundle and of the cache are used, and PyTorch serves the rest.
    `families` are the paths of your own kernel families, which are run as code; a table alone never loads one.
    """
    global _policy
    own: tuple[Family, ...] = ()
    if families:
        from tunekit.kernels.user_family import resolve_family

        own = tuple(resolve_family(os.fspath(path)) for path in families)
    check_table(table)
    loaded = serving_table(table, shipped=shipped)
    policy = Policy(loaded, compile, own, shipped)
    chooser_for(policy, None)  # a damaged bundle is refused now, and the table in use stays
    with routes.LOCK:
        _policy = policy
        routes.ROUTES.clear()
    return loaded


def current_policy() -> Policy:
    return _policy


def keep_route(
    policy: Policy, tensors: routes.Tensors, signature: Hashable, tally: Tally, run: routes.Run
) -> routes.Route:
    """For calls like this one, unless the table has changed since it was decided under `policy`."""
    route = routes.guard(tensors), tally, run
    with routes.LOCK:
        if policy is _policy and not OBSERVERS:
            routes.remember(tensors, signature, route)
    return route


@lru_cache(maxsize=32)
def chooser_for(policy: Policy, table: TableSource | None) -> Chooser:
    """For a call's `table` argument. A path is read once, and again after `use_table`."""
    loaded = serving_table(policy.table if table is None else table, shipped=policy.shipped)
    return Chooser(loaded, compile=policy.compile, families=policy.families, ahead=True)
