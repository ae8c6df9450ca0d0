"""Opening what release 0.2.0 stored, when `cuda_sm90` held the paged kernel too and had the knobs of both."""

from collections.abc import Mapping
from typing import TypeVar

from tunekit.problem import Spec

_Setting = TypeVar("_Setting")

HEIRS = {"cuda_sm90": ("cuda_sm90_paged",)}  # the further families that a search space of this name is for
# The knobs of the other kernel, which never had an effect on this one.
_FOREIGN_KNOBS = {
    "cuda_sm90": ("page_loads",),
    "cuda_sm90_paged": ("share_kv", "tile_order", "bias_stages", "plan_bias"),
}


def migrated(family: str, config: Mapping[str, _Setting], spec: Spec) -> tuple[str, Mapping[str, _Setting]]:
    """Today's family and config for a stored one of this spec. Today's own come back as they are."""
    if family == "cuda_sm90" and spec.paged:
        family = "cuda_sm90_paged"
    return family, without_foreign_knobs(family, config)


def without_foreign_knobs(family: str, knobs: Mapping[str, _Setting]) -> Mapping[str, _Setting]:
    foreign = _FOREIGN_KNOBS.get(family, ())
    return {name: value for name, value in knobs.items() if name not in foreign}
