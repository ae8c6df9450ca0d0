"""Finding families by name."""

import importlib
from functools import cache

from tunekit.errors import unknown
from tunekit.kernels.family import Family
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec

# Fastest first, where several serve a problem.
_FORWARD = {
    "cuda_sm90_latent": "cuda.sm90.latent.family",
    "cuda_sm90_wide": "cuda.sm90.wide.family",
    "cuda_sm90": "cuda.sm90.forward.family",
    "cuda_sm90_paged": "cuda.sm90.paged.family",
    "cuda_sm80": "cuda.sm80.forward.family",
    "cuda_sm80_decode": "cuda.sm80.decode.family",
    "triton": "triton.forward",
}
_BACKWARD = {
    "cuda_sm90_wide_backward": "cuda.sm90.wide_backward.family",
    "cuda_sm90_backward": "cuda.sm90.backward.family",
    "triton_backward": "triton.backward",
}
_MODULES = _FORWARD | _BACKWARD
FORWARD, BACKWARD, BUILT_IN = tuple(_FORWARD), tuple(_BACKWARD), tuple(_MODULES)
# What a name stands for on a problem with some feature, as `--family cuda_sm90 --page 16` has.
SPECIALISTS = {
    "cuda_sm90": {"backward": "cuda_sm90_backward", "latent": "cuda_sm90_latent", "paged": "cuda_sm90_paged"},
    "cuda_sm90_wide": {"backward": "cuda_sm90_wide_backward"},
    "triton": {"backward": "triton_backward"},
}


@cache
def built_in(name: str) -> Family:
    """A family of the package. Names read from a table come here, since a table must never run code."""
    if name not in _MODULES:
        raise unknown("family", name, BUILT_IN)
    family: Family = importlib.import_module(f"tunekit.kernels.{_MODULES[name]}").FAMILY
    return family


def specialised(name: str, spec: Spec) -> str:
    """The family that this name stands for on this spec."""
    specialists = SPECIALISTS.get(name, {})
    return next((specialists[feature] for feature in specialists if feature in spec.features), name)


def supporting(spec: Spec, target: Target) -> list[Family]:
    """The built-in families that serve this spec on this card, fastest first."""
    if spec.batch_invariant:
        return [family] if (family := invariant_family(spec, target)) else []
    return _able(spec, target)


def fastest_suited(problem: Problem, target: Target) -> Family | None:
    """The first of the supporting families that is meant for these sizes."""
    return next((family for family in supporting(problem.spec, target) if family.suits(problem)), None)


def _able(spec: Spec, target: Target) -> list[Family]:
    return [family for family in map(built_in, BUILT_IN) if family.why_unsupported(spec, target) is None]


def invariant_family(spec: Spec, target: Target) -> Family | None:
    """The only family that may serve a batch-invariant spec on this card.

    Built-in families of one language share their arithmetic. The simplest call that this one must agree with chooses
    the language, so that the choice does not depend on how tokens are batched, nor on whether a window hides any.
    """
    simplest = spec._replace(causal=False, window=False)
    if not (spec.latent or spec.kv_dtype):  # these exist only in pages
        simplest = simplest._replace(ragged=None, paged=False)
    languages = [family.language for family in _able(simplest, target)][:1]
    return next((family for family in _able(spec, target) if family.language in languages), None)
