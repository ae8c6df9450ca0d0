"""The inputs that a variant is checked on.

A problem's own cases have its sizes. But one binary serves every call of its spec, so the full check adds small cases
that depend on the spec alone, and between them ask all that the binary can be asked.
"""

import itertools
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tunekit.flags import MASK_AXES, NO_AXES, Requests
from tunekit.kernels.call import ceil_div
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.problem import Problem, Spec

Sizes = tuple[int, int, int, int, int]  # batch, heads, K/V heads, queries, keys
_SIZE_NAMES = ("batch", "heads", "kv_heads", "seq", "kv_seq")


class Case(NamedTuple):
    name: str
    problem: Problem
    kind: str = "normal"  # as `make_inputs` takes it
    seed: int = 0
    lse: bool = True
    file: Path | None = None  # a user's tensors, in place of drawn ones
    variations: tuple[str, ...] = ()
    side: Literal["start", "end"] = "end"  # of their memory mappings, at which all tensors lie
    sampled: bool = True  # if it is large, the reference covers only a sample of its rows
    after_a_kernel: bool = False  # it also runs behind a kernel that is still writing its inputs
    of_binary: bool = False
    same_bits: bool = False  # its results must have the bits of the family's default, and of a sequence alone


def gate_cases(problem: Problem) -> list[Case]:
    """The first is the very call that is timed, which asks for no LSE."""
    return [
        Case("normal", problem, lse=False, side="start"),
        Case("peaked", problem, "peaked", seed=1, variations=("lse_gradient",)),
    ]


def problem_cases(problem: Problem) -> list[Case]:
    return [*gate_cases(problem), Case("uniform", problem, "uniform", seed=2)]


class _Recipe(NamedTuple):
    """A case for any spec. The values of features are used where the spec has them."""

    name: str
    on_gpu: Sizes
    interpreted: Sizes | None  # the interpreter takes milliseconds for each tile
    variations: str = ""
    kind: str = "normal"
    align: str = "bottom_right"
    layout: str = "bhld"
    window: tuple[int, int | None] = (70, 20)
    softcap: float = 30.0
    mask: tuple[str | None, float | None] = (None, None)  # its axes, and the share that it hides
    page: int = 16
    unequal: bool = True  # the lengths of a ragged batch
    waves: bool = False  # the batch grows with the card, to several tiles for each SM
    after_a_kernel: bool = False


_RECIPES = (
    _Recipe(
        "normal off-tile",
        (2, 6, 2, 203, 333),
        (1, 4, 2, 21, 75),
        "larger_scale patchy_mask slopes_by_entry freed_pages lse_gradient",
        layout="blhd",
        mask=("bhqk", None),
    ),
    # With more queries than keys, the first rows of a causal or windowed call see no key.
    _Recipe(
        "peaked off-tile",
        (3, 4, 1, 333, 203),
        (2, 1, 1, 75, 21),
        "negative_scale gaps",
        "peaked",
        window=(5, 3),
        softcap=1.5,
        page=48,
    ),
    _Recipe(
        "uniform off-tile",
        (2, 2, 2, 77, 141),
        (1, 1, 1, 35, 69),
        "fewer_operands",
        "uniform",
        "top_left",
        window=(0, None),
        mask=("bk", 0.4),
        page=1,
    ),
    _Recipe("one query and key", (2, 2, 1, 1, 1), (1, 1, 1, 1, 1), mask=("k", None), page=256),
    _Recipe(
        "many keys",
        (2, 18, 1, 1, 17_003),
        (1, 2, 1, 1, 270),
        "freed_pages",
        "peaked",
        window=(16_500, 0),
        mask=("bk", 0.3),
        page=64,
    ),
    _Recipe(
        "zero scale",
        (2, 4, 2, 256, 256),
        (2, 1, 1, 16, 16),
        "zero_scale no_key_lengths broadcast",
        align="top_left",
        mask=("qk", 0.6),
        unequal=False,
    ),
    _Recipe("extreme scores", (1, 4, 2, 35, 600), (1, 1, 1, 9, 70), "huge_scores", window=(400, 9), page=32),
    _Recipe("many short sequences", (67, 3, 3, 13, 19), None, layout="blhd", mask=("hqk", None), page=5),
    _Recipe(
        "several waves", (0, 12, 4, 260, 392), None, align="top_left", window=(150, 130), mask=(None, 0.7), waves=True
    ),
    _Recipe("after another kernel", (2, 4, 2, 70, 300), None, window=(290, 20), after_a_kernel=True),
    # Only here does a causal row reach beyond the last key, where a zero-filled one would outweigh all the others.
    _Recipe("low scores", (1, 2, 1, 150, 70), None, "low_scores", align="top_left", window=(100, 9)),
)
_OF_MASKS = _Recipe("", (2, 4, 2, 70, 197), (2, 2, 1, 5, 49), window=(150, 20), unequal=False)
_OF_BLOCK_MASKS = [
    _Recipe("lists for each head", (2, 4, 2, 300, 700), (2, 2, 1, 5, 140), "larger_scale", mask=("hqk", 0.5)),
    # With two heads and only partial blocks, the bits that are worked out ahead run out of room.
    _Recipe("no full lists", (1, 2, 1, 1500, 1600), (1, 1, 1, 135, 9), "no_full_lists", mask=("qk", 0.1)),
]
_EMPTY_SEQUENCES = _Recipe("empty sequences", (0, 2, 1, 0, 0), (0, 1, 1, 0, 0), "spare_rows lse_gradient")
# It has enough keys to be split, enough rows to fill a card, and scores that make some rows move their maximum.
_SAME_BITS = _Recipe(
    "same bits", (5, 8, 2, 300, 4700), (2, 2, 1, 9, 140), "larger_scale", "peaked", window=(2500, 20), page=48
)
_SHARED_PREFIX = (
    _Recipe("a prefix that some share", (37, 8, 2, 3, 900), None, "spare_rows", "peaked", window=(1000, 0)),
    _Recipe("a prefix that all share", (150, 4, 4, 1, 1700), None, window=(2000, 0), page=48, unequal=False),
)
_LEARNED_AXES = ("bhqk", "hqk", "qk", "k", "bhq")
_EMPTY_REQUESTS = "1x0/4 1x5/0 1x7/1 1x0/0 1x33/40 1x0/3"


@lru_cache(maxsize=64)
def binary_cases(spec: Spec, target: Target) -> tuple[Case, ...]:
    of_masks = _OF_BLOCK_MASKS if spec.block_mask else _of_masks() if spec.mask else []
    recipes = [*_RECIPES, *([_EMPTY_SEQUENCES] if spec.ragged else []), *of_masks]
    recipes += [_SAME_BITS] if spec.batch_invariant else []
    recipes += _SHARED_PREFIX if spec.shared_prefix else ()
    cases = []
    for number, recipe in enumerate(recipes):
        sizes = recipe.interpreted if target == INTERPRETER else recipe.on_gpu
        if sizes is None or (recipe.after_a_kernel and target.capability < 90):  # older cards start none early
            continue
        variations = recipe.variations.split()
        # An LSE in the billions has too few bits left to give the weights back, and a score_mod may add to scores.
        if spec.backward or spec.score_mod:
            variations = ["low_scores" if name == "huge_scores" else name for name in variations]
        problem = _problem(spec, recipe, (ceil_div(target.sms, 6), *sizes[1:]) if recipe.waves else sizes)
        # What a mask's gradient is summed over is part of the spec, so a recipe may need other axes.
        other_axes = _LEARNED_AXES if spec.mask_gradient and recipe in (*_RECIPES, _EMPTY_SEQUENCES) else ()
        forms = [problem, *(replace(problem, mask_axes=axes) for axes in other_axes)]
        if not (fitting := [form for form in forms if form.spec.mask_gradient == spec.mask_gradient]):
            continue
        cases.append(
            Case(
                recipe.name,
                fitting[0],
                recipe.kind,
                seed=3 + number,
                lse=recipe.kind != "uniform",
                variations=tuple(variations),
                side="end" if number % 2 else "start",
                sampled=recipe.waves or recipe is _SAME_BITS,
                after_a_kernel=recipe.after_a_kernel,
                of_binary=True,
                same_bits=recipe is _SAME_BITS,
            )
        )
    return tuple(cases)


def _of_masks() -> list[_Recipe]:
    """A mask along each set of axes. Some are transposed, some sliced, and some planned beforehand."""
    sets = ["".join(axes) for count in range(5) for axes in itertools.combinations(MASK_AXES, count)]
    strides = itertools.cycle(("transposed_mask", "gaps", "", "transposed_mask gaps"))
    recipes = []
    for axes in sets:
        variations = f"patchy_mask {next(strides)}" if "qk" in axes else "gaps"
        if axes in ("bk", "hqk", "bhqk"):
            variations += " planned_mask"
        name = f"mask along {axes}" if axes else "mask of one value"
        recipes.append(_OF_MASKS._replace(name=name, variations=variations, mask=(axes or NO_AXES, 0.4)))
    return recipes


def _problem(spec: Spec, recipe: _Recipe, sizes: Sizes) -> Problem:
    shared = ("dim", "v_dim", "dtype", "causal", "alibi", "ragged", "qk_dtype", "sinks", "kv_dtype", "score_mod")
    switches = ("backward", "deterministic", "batch_invariant", "latent")
    flags: dict[str, Any] = {name: getattr(spec, name) for name in (*shared, *switches)}
    flags |= dict(zip(_SIZE_NAMES, sizes, strict=True)) | {"align": recipe.align, "layout": recipe.layout}
    if spec.window:
        flags["window_left"], flags["window_right"] = recipe.window
    if spec.softcap:
        flags["softcap"] = recipe.softcap
    if spec.dropout:
        flags["dropout"] = 0.5 if recipe.kind == "peaked" else 0.1
    if spec.mask:
        flags |= {"mask": spec.mask, "mask_gradient": bool(spec.mask_gradient)}
        flags["mask_axes"], flags["mask_hidden"] = recipe.mask
    if spec.block_mask:
        flags |= {"mask_rows": spec.block_mask[0], "mask_keys": spec.block_mask[1], "mask_mod": spec.mask_mod}
    if spec.paged:
        flags |= {"page": recipe.page, "align": "bottom_right"}
    if spec.shared_prefix:  # the shorter requests end within it
        flags["shared_prefix"] = max(sizes[4] - sizes[3], 0) * 2 // 3 // recipe.page * recipe.page
    if spec.ragged:
        flags |= {"requests": _requests(recipe, sizes), "batch": None, "seq": None, "kv_seq": None}
    return Problem.of(**flags)


def _requests(recipe: _Recipe, sizes: Sizes) -> str:
    """The longest come last, so that they reach the end of their tensors."""
    batch, _, _, queries, keys = sizes
    if recipe is _EMPTY_SEQUENCES:
        return _EMPTY_REQUESTS
    shorter = batch // 2 if recipe.unequal else 0
    groups = (Requests(shorter, queries // 3 + 1, keys // 2 + 1), Requests(batch - shorter, queries, keys))
    return " ".join(str(group) for group in groups if group.entries)
