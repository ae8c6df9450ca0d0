"""Internal: deciding what serves a call, once for each signature. Nothing here tunes, times or synchronises."""

import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.call import ALIGNMENT, UNBOUNDED, Call
from tunekit.kernels.family import Config, Family
from tunekit.runtime import routes
from tunekit.runtime.fallback import bare_sdpa, fallback, needs_gradients, nested
from tunekit.runtime.inputs.layout import for_kernel, is_ordinary
from tunekit.runtime.inputs.normalise import normalised, restored
from tunekit.runtime.inputs.operands import Description, Operands, Options, describe
from tunekit.runtime.inputs.settings import HALF, Result, Settings, accepted, check_table
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.launch.planner import make_plan
from tunekit.runtime.routes import ROUTES, Route, Tally
from tunekit.runtime.torch_private import in_dispatch_mode, in_forward_ad, in_function_transform, in_jit_trace
from tunekit.select.choice import Chooser, padded
from tunekit.shapes import read_shapes
from tunekit.table import Table, load_table

TableSource = str | os.PathLike[str] | Table
# ROCm calls its GPUs "cuda" too. Tests add "cpu", which Triton's interpreter then serves.
KERNEL_DEVICES = set() if torch.version.hip else {"cuda"}
OBSERVERS: list[Callable[[Operands, Options], None]] = []  # while there is one, no route is kept


class Explanation(NamedTuple):
    """What serves a call, and why."""

    backend: str  # "tunekit" or "torch"
    reason: str
    family: str | None = None
    config: Config | None = None
    match: str | None = None  # "exact" or "near" where an entry of the table decided
    stale: bool = False  # the entry was measured on other templates or with another compiler
    kernel: str | None = None  # the name under which `stats` counts it

    def __str__(self) -> str:
        return f"{self.kernel or 'PyTorch'}: {self.reason}"


@dataclass(frozen=True, eq=False)
class _Policy:
    table: Table | None = None  # None: the default one, read when it is first needed
    compile: bool = True
    families: tuple[Family, ...] = ()


_policy = _Policy()
_tallies: dict[tuple[str, str], Tally] = {}


def use_table(
    table: TableSource | None = None, compile: bool = True, *, families: Iterable[str | os.PathLike[str]] = ()
) -> Table:
    """Serve this process's calls from a table, a bundle or a results folder; None means the default table.

    With `compile=False` only the binaries of a bundle and of the cache are used, and PyTorch serves the rest.
    `families` are the paths of your own kernel families, which are run as code; a table alone never loads one.
    """
    global _policy
    own: tuple[Family, ...] = ()
    if families:
        from tunekit.kernels.user_family import resolve_family

        own = tuple(resolve_family(os.fspath(path)) for path in families)
    loaded = _loaded(table)
    policy = _Policy(loaded, compile, own)
    _chooser(policy, None)  # a damaged bundle is refused now, and the table in use stays
    with routes.LOCK:
        _policy = policy
        ROUTES.clear()
    return loaded


def stats(*, reset: bool = False) -> dict[str, dict[str, int]]:
    """Calls so far: {"kernels": {name: count}, "fallbacks": {reason: count}}. A graph's replays are not calls."""
    counts: dict[str, dict[str, int]] = {"kernels": {}, "fallbacks": {}}
    for (kind, name), tally in list(_tallies.items()):
        if tally.calls:
            counts[kind][name] = tally.calls
        if reset:
            tally.calls = 0
    return counts


def warmup(
    shapes_file: str | os.PathLike[str] | None = None, *, device: torch.device | str | int | None = None
) -> list[Explanation]:
    """Build and load what serves each row of a shapes file, or else each of the table's entries for this GPU."""
    problems = [shape.problem for shape in read_shapes(shapes_file)] if shapes_file is not None else None
    where = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    if where.type not in KERNEL_DEVICES:
        return [_by_pytorch(f"the tensors are on {where.type}")] * len(problems or ())
    if where.type == "cuda" and where.index is None:
        where = torch.device("cuda", torch.cuda.current_device())
    chooser = _chooser(_policy, None)
    if problems is None:
        gpu = target_of(where).gpu
        problems = [entry.problem for entry in chooser.table if chooser.table.get(entry.problem, gpu) is entry]
    explanations = []
    for problem in map(padded, problems):
        explanations.append(_planned(chooser, Description(problem, problem.spec, Call.typical(problem)), where)[0])
        if where.type == "cuda":
            for variant in chooser.stand_ins(chooser.choose(problem, problem.mask, False, target_of(where))[0]):
                chooser.binary(variant)
    return explanations


def serve(given: Operands, settings: Settings) -> Result:
    """Any eager call."""
    route = _known_route(given, settings)
    if route is None:
        given, settings = accepted(given, settings)
        if reason := _pytorchs_own(given):
            _tally(_by_pytorch(reason)).calls += 1
            return in_pytorch(given, settings)
        given = _at_aligned_addresses(given)
        route = _known_route(given, settings) or _new_route(given, settings)
    _, tally, run = route
    tally.calls += 1
    return run(*given[:3]) if _only_three(given) else run(*given)


def explanation_of(given: Operands, settings: Settings) -> Explanation:
    given, settings = accepted(given, settings)
    if reason := _pytorchs_own(given):
        return _by_pytorch(reason)
    return _decide(_at_aligned_addresses(given), settings, _policy)[0]


def in_pytorch(given: Operands, settings: Settings) -> Result:
    if any(tensor.is_nested for tensor in given[:3]):
        return nested(given, settings)
    operands, options, axes = normalised(given, settings)
    return restored(fallback(operands, options), axes)


def why_pytorch(operands: Operands, options: Options) -> str | None:
    """Why no kernel can serve these normalised operands, whatever the table holds. torch.compile traces this."""
    q, k, v = operands[:3]
    if q.device.type not in KERNEL_DEVICES:
        return f"the tensors are on {q.device.type}"
    if v.dtype not in HALF:
        return f"the tensors are {v.dtype}"
    if needs_gradients(operands):
        return "an input needs gradients"
    if options.dropout > 0:
        return "dropout is on"
    if q.numel() == 0 or k.numel() == 0 or v.numel() == 0:
        return "an input is empty"
    if options.max_seqlens is not None:
        assert operands.q_lengths is not None
        if operands.q_lengths.shape[0] == 1 or options.max_seqlens[0] == 0 or options.max_seqlens[1] == 0:
            return "an input is empty"
    return None


def _only_three(given: Operands) -> bool:
    return all(tensor is None for tensor in given[3:])


def _key(given: Operands, settings: Settings) -> routes.Key:
    """Only what guards do not check must be in it. `attention` spells out the key of a call with three tensors."""
    key = (given.q.numel(), given.k.numel(), *settings)
    return key if _only_three(given) else (key, *[tensor is None for tensor in given])


def _known_route(given: Operands, settings: Settings) -> Route | None:
    try:
        candidates = ROUTES.get(_key(given, settings), ())
    except (AttributeError, TypeError):  # not tensors, or not hashable
        return None
    for route in candidates:
        if route[0](*[tensor for tensor in given if tensor is not None]):
            return route if _aligned(given) and not in_forward_ad() else None
    return None


def _new_route(given: Operands, settings: Settings) -> Route:
    policy = _policy
    explanation, run = _decide(given, settings, policy)
    route = routes.guard([tensor for tensor in given if tensor is not None]), _tally(explanation), run
    with routes.LOCK:
        for observer in OBSERVERS:
            observer(*normalised(given, settings)[:2])
        if policy is _policy and not OBSERVERS:
            routes.remember(_key(given, settings), route)
    return route


def _pytorchs_own(given: Operands) -> str | None:
    """Why the call means more than its tensors' memory, so that only PyTorch's operators can carry it out."""
    if in_function_transform() or in_forward_ad():
        return "a function transform or forward-mode AD is active"
    if in_dispatch_mode() or in_jit_trace():
        return "a tracer or dispatch mode is active"
    if not all(tensor is None or is_ordinary(tensor) for tensor in given):
        return "an input is nested or a tensor subclass"
    return None


def _aligned(given: Operands) -> bool:
    return (given.q.data_ptr() | given.k.data_ptr() | given.v.data_ptr()) % ALIGNMENT == 0


def _at_aligned_addresses(given: Operands) -> Operands:
    if _aligned(given):
        return given
    return Operands._make([*(x.clone() if x.data_ptr() % ALIGNMENT else x for x in given[:3]), *given[3:]])


def _decide(given: Operands, settings: Settings, policy: _Policy) -> tuple[Explanation, Callable[..., Result]]:
    """The returned function holds no tensor, and serves any that a guard finds to be like the given ones."""
    chooser = _chooser(policy, settings.table)
    operands, options, axes = normalised(given, settings)
    reason = why_pytorch(operands, options) or _beyond_kernels(operands, options)
    if reason:
        explanation = _by_pytorch(reason)
    else:
        laid_out = for_kernel(operands)
        explanation, plan = _planned(chooser, describe(laid_out, options), operands.q.device)
        if plan is not None:
            as_given = axes is None and _same(laid_out, given)
            return explanation, plan if as_given else partial(_through_copies, plan, settings)
    if axes is None and _same(operands, given):
        run = bare_sdpa(operands, options)
        return explanation, run or (lambda *tensors: fallback(Operands(*tensors), options))
    return explanation, lambda *tensors: in_pytorch(Operands(*tensors), settings)


def _beyond_kernels(operands: Operands, options: Options) -> str | None:
    if not abs(options.scale) < 1e30:
        return "the scale is out of float32's range"
    if max(*operands.q.shape, *operands.k.shape, *(options.max_seqlens or ())) >= UNBOUNDED:
        return "a size is 2**30 or more"
    return None


def _same(ours: Operands, theirs: Operands) -> bool:
    return all(map(operator.is_, ours, theirs))


def _through_copies(plan: Plan, settings: Settings, *tensors: Any) -> Result:
    operands, _, axes = normalised(Operands(*tensors), settings)
    result = plan(*for_kernel(operands))
    v_dim = operands.v.shape[-1]
    if v_dim != plan.variant.spec.v_dim:
        out = (result if isinstance(result, Tensor) else result[0])[..., :v_dim].clone()
        result = out if isinstance(result, Tensor) else (out, result[1])
    return restored(result, axes)


def _planned(chooser: Chooser, description: Description, device: torch.device) -> tuple[Explanation, Plan | None]:
    problem, spec, call = description
    while True:
        pick, binary = chooser.choose(problem, spec.mask, call.lse, target_of(device))
        variant, match = pick.variant, None if pick.entry is None else pick.entry.match
        if variant is None:
            return Explanation("torch", pick.reason, match=match), None
        try:
            plan = make_plan(variant, call, device, binary)
        except BuildError as error:
            chooser.give_up(variant, error)
            continue
        stale = chooser.is_stale(pick, binary)
        reason = f"{pick.reason}, which is stale: run `tunekit refresh`" if stale else pick.reason
        kernel = f"{_name(variant)} (stale)" if stale else _name(variant)
        return Explanation("tunekit", reason, variant.family.name, dict(variant.config), match, stale, kernel), plan


_name = lru_cache(maxsize=1024)(str)


def _by_pytorch(reason: str) -> Explanation:
    return Explanation("torch", reason)


def _tally(explanation: Explanation) -> Tally:
    key = ("kernels", explanation.kernel) if explanation.kernel else ("fallbacks", explanation.reason)
    return _tallies.get(key) or _tallies.setdefault(key, Tally())


def _loaded(table: TableSource | None) -> Table:
    check_table(table)
    return table if isinstance(table, Table) else load_table() if table is None else load_table(table)


@lru_cache(maxsize=32)
def _chooser(policy: _Policy, table: TableSource | None) -> Chooser:
    """For a call's `table` argument. A path is read once, and again after `use_table`."""
    return Chooser(_loaded(policy.table if table is None else table), compile=policy.compile, families=policy.families)
