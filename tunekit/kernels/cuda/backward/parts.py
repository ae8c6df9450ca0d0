"""What the parts in templates/cuda/backward need of any family: constants, parameters, and the steps around its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tunekit.kernels.call import Call, Strides, ceil_div
from tunekit.kernels.cuda.backward.work import (
    LEARNED_COPIES,
    MOST_COPIED_ELEMENTS,
    UNIT,
    Extents,
    Offsets,
    plans_mask,
    summed_mask_cells,
)
from tunekit.kernels.cuda.common.mask_plan import plan_constants, plan_steps
from tunekit.kernels.cuda.common.params import declarations, params
from tunekit.kernels.family import Family, Variant
from tunekit.kernels.functions.learned import learned_elements, learned_loads
from tunekit.kernels.functions.source import score_constants
from tunekit.kernels.launch import Pointer, Step, Struct
from tunekit.problem import Spec

_SWITCHES = ("causal", "window", "alibi", "softcap", "dropout")
FEATURES = frozenset({*_SWITCHES, "padded", "packed", "mask", "deterministic", "score_mod", "mask_gradient"})
FEATURES |= {"block_mask", "mask_mod"}
_ROW_THREADS = 256  # of `prepare`


class Matrix(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]
    strides: Strides


def unsupported(spec: Spec) -> Iterator[str]:
    if spec.dim % 8 or spec.v_dim % 8:
        yield "head dims must be multiples of 8"
    if spec.mask and spec.ragged == "packed":
        yield "a packed batch takes no mask"
    if spec.mask_gradient and spec.softcap:
        yield "under a softcap, dS is not the mask's gradient"
    if spec.mask_gradient == "keys_summed":
        yield "a mask's gradient must vary along the keys"
    if spec.mask_gradient == "summed" and spec.deterministic:
        yield "a mask's gradient is summed in any order"
    if spec.deterministic and learned_loads(spec.score_mod):
        yield "what a score_mod learns is summed in any order"


def needs_exact_factors(spec: Spec) -> bool:
    """Whether the factors of dS may not wait for dP in 16 bits. A score_mod's slope may be beyond the range of fp16."""
    score_mod = score_constants(spec.score_mod, "cuda")
    return score_mod is not None and bool(score_mod["learned"] or (score_mod["has_slope"] and spec.dtype == "fp16"))


def constants(family: Family, spec: Spec, own_fields: tuple[str, ...]) -> dict[str, Any]:
    return {
        **{name: getattr(spec, name) for name in ("dim", "v_dim", "dtype", "ragged", "mask", "mask_gradient", "paged")},
        **{name: name in spec.features for name in _SWITCHES},
        "additive": spec.additive,
        "can_swamp": spec.can_swamp,
        "ptx_type": "f16" if spec.dtype == "fp16" else "bf16",
        "params": declarations(family, spec, own_fields),
        "score_mod": score_constants(spec.score_mod, "cuda"),
        "learned_copies": LEARNED_COPIES,
        "most_copied_elements": MOST_COPIED_ELEMENTS,
        **plan_constants(spec),
        "row_threads": _ROW_THREADS,
    }


def matrices(spec: Spec, call: Call) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    """Q, K, V and dO. A packed batch counts as one sequence."""
    batches = 1 if spec.ragged == "packed" else call.batch
    queries, keys = (batches, call.heads, call.q_rows), (batches, call.kv_heads, call.kv_rows)
    return (
        Matrix("q", (*queries, spec.dim), call.q_strides),
        Matrix("k", (*keys, spec.dim), call.k_strides),
        Matrix("v", (*keys, spec.v_dim), call.v_strides),
        Matrix("d_out", (*queries, spec.v_dim), call.d_out_strides),
    )


def struct(variant: Variant, call: Call, space: Offsets, own: tuple[int, ...]) -> Struct:
    """`Params`, with the values of the family's own fields."""
    given = params(variant, call, own)
    if not plans_mask(variant.spec, call):
        return given
    return given.redirected("mask_plan", Pointer("workspace", UNIT * space.mask_plan_at))


def first_steps(variant: Variant, call: Call, extents: Extents, given: Struct) -> list[Step]:
    """Any mask's plan and visits, and `prepare`."""
    spec = variant.spec
    steps = plan_steps(variant, call, given) if plans_mask(spec, call) else []
    if spec.mask:
        steps.append(Step("list_visits", (extents.visit_columns, 1, 1), 32, 0, (given,), early=True))
    grid = (query_blocks(spec, call, extents), 1, 1)
    return [*steps, Step("prepare", grid, _ROW_THREADS, 0, (given,), early=True)]


def last_steps(spec: Spec, call: Call, given: Struct) -> list[Step]:
    """Those that round the summed gradients of a mask, or of what a score_mod learns."""
    threads = {
        "finish_mask_gradient": 32 * summed_mask_cells(spec, call),
        "finish_learned": learned_elements(spec.score_mod, call.numbers),
    }
    return [
        Step(kernel, (ceil_div(count, _ROW_THREADS), 1, 1), _ROW_THREADS, 0, (given,), early=True)
        for kernel, count in threads.items()
        if count
    ]


def query_blocks(spec: Spec, call: Call, extents: Extents) -> int:
    """Of all heads and sequences."""
    batches = 1 if spec.ragged == "packed" else call.batch
    return batches * call.heads * extents.query_blocks
