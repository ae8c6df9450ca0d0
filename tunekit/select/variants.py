"""From a table's config to a variant that a family's rules accept."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol, TypeVar

from tunekit.errors import TunekitError
from tunekit.kernels.family import Config, Family, Value, Variant
from tunekit.kernels.registry import BUILT_IN, built_in
from tunekit.kernels.target import Target
from tunekit.problem import Spec

MAX_CONFIGS = 4096  # whose verdict under the rules is remembered: checking one takes about 0.1 ms


class Configured(Protocol):
    @property
    def family(self) -> str: ...
    @property
    def config(self) -> Config: ...


_Ranked = TypeVar("_Ranked", bound=Configured)


def best_of_each_kind(ranked: Iterable[_Ranked]) -> list[_Ranked]:
    """The first of each kind of tile, in order.

    These join a final, get the full check, stay in the entry, and can serve a near call.
    """
    best: dict[tuple[object, ...], _Ranked] = {}
    for each in ranked:
        kind = built_in(each.family).kind_of_tile(each.config) if each.family in BUILT_IN else ()
        best.setdefault((each.family, *kind), each)
    return list(best.values())


class Variants:
    """Of the built-in families and a user's own. Each method gives the variant, or why there is none."""

    def __init__(self, own_families: Iterable[Family]) -> None:
        self._own = {family.name: family for family in own_families}

    def as_stored(self, stored: Configured, spec: Spec, target: Target) -> Variant | str:
        family = self._own.get(stored.family) or (built_in(stored.family) if stored.family in BUILT_IN else None)
        if family is None:
            return "this tunekit has no such family"
        return _checked(family, spec, tuple(stored.config.items()), target)


@lru_cache(maxsize=MAX_CONFIGS)
def carried_over(measured: Variant, spec: Spec) -> Variant | None:
    """A measured variant for calls of other sizes, and maybe of another spec."""
    family, target = measured.family, measured.target
    if family.why_unsupported(spec, target):
        return None
    config = family.at_other_sizes(measured.config)
    has_more_features = spec.features != measured.spec.features
    for each in family.borrowed(spec, config, target) if has_more_features else [config]:
        if isinstance(variant := _checked(family, spec, tuple(each.items()), target), Variant):
            return variant
    return None


@lru_cache(maxsize=MAX_CONFIGS)
def _checked(family: Family, spec: Spec, knobs: tuple[tuple[str, Value], ...], target: Target) -> Variant | str:
    try:
        config = family.complete(dict(knobs))
    except TunekitError as error:
        return str(error)
    return family.why_not(spec, config, target) or Variant(family, spec, config, target)
