"""Random features, configs, sizes and strides against the reference. DIFFERENTIAL_SEEDS=200 tries more of them."""

import os
import random

import pytest

from tests.support.checks import SIDES, assert_right
from tests.support.contract import BACKWARD_EVERYWHERE, EVERYWHERE, FALLBACKS, WIDE_BACKWARD, Fallback, Kernel
from tunekit import TunekitError
from tunekit.kernels.build.binary import RejectedError
from tunekit.kernels.family import Variant
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import describe
from tunekit.runtime.launch.launcher import make_plan
from tunekit.tuning.check import variations as changes
from tunekit.tuning.check.harness import Inputs, Outputs
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.search.settings import SearchSettings

VARIATIONS = [
    name
    for name, member in vars(changes).items()
    if getattr(member, "__module__", None) == changes.__name__ and not name.startswith("_")
]
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", "8")))
KERNELS = [
    where for where in (*EVERYWHERE, *BACKWARD_EVERYWHERE, *WIDE_BACKWARD) if where.values[0][0] not in FALLBACKS
]
BY_PYTORCH = [where for where in (*EVERYWHERE, *BACKWARD_EVERYWHERE) if where not in KERNELS]


def random_features(rng, kernel):
    """The flags that fix a spec which the family serves, and whether its additive mask is in fp32."""
    dims = [8, 16, 32, 40, 64, 72, 80, 96, 128, 160, 192, 256, 320, 512] if kernel.on_gpu else [8, 16, 40, 64]
    choices = {
        "causal": [True],
        "window_left": [0],
        "alibi": [True],
        "softcap": [1.0],
        "ragged": ["packed", "padded"],
        "mask": ["bool", "additive"],
        "qk_dtype": ["int8", "e4m3"],
        "sinks": [True],
        "dropout": [0.1],
        "page": [1],
        "kv_dtype": ["e4m3"],
        "deterministic": [True],
    }
    while True:
        flags = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
        flags |= {"dim": rng.choice(dims), "dtype": rng.choice(["fp16", "bf16"])}
        flags |= {"v_dim": rng.choice([None, rng.choice(dims)]), "backward": kernel.backward}
        if head_dims := getattr(kernel.family, "head_dims", None):
            flags["dim"], flags["v_dim"] = rng.choice(head_dims)
            flags["latent"] = "latent" in kernel.family.required_features
        if kernel.backward and flags.get("mask") == "additive" and rng.random() < 0.7:
            flags["mask_gradient"] = True
        try:
            spec = Problem.of(seq=1, **flags).spec
        except TunekitError:
            continue
        if not (kernel.family.why_unsupported(spec, kernel.target) if kernel.family else spec.dropout):
            return flags, rng.random() < 0.3


def random_problem(rng, kernel, features):
    """Any call that the binary of these features can be asked."""
    longest, entries, groups = (1500, 5, [1, 2, 3, 4, 8, 20]) if kernel.on_gpu else (150, 2, [1, 2])

    def length():
        return rng.choice([1, rng.randint(1, 20), rng.randint(1, longest), 64 * rng.randint(1, longest // 64)])

    def side():
        return rng.choice([0, rng.randint(1, 40), rng.randint(1, longest)])

    kv_heads, batch = rng.randint(1, 3 if kernel.on_gpu else 2), rng.randint(1, entries)
    flags = features | {"heads": kv_heads * rng.choice(groups), "kv_heads": kv_heads}
    flags |= {"layout": rng.choice(["bhld", "blhd"]), "align": rng.choice(["top_left", "bottom_right"])}
    if "ragged" in flags or "page" in flags:
        requests = [f"1x{rng.choice([0, *[length()] * 4])}/{rng.choice([0, *[length()] * 4])}" for _ in range(batch)]
        requests[rng.randrange(batch)] = f"1x{length()}/{length()}"
        flags["requests"] = " ".join(requests)
    else:
        flags |= {"batch": batch, "seq": length(), "kv_seq": length()}
    values = {
        "window_left": {"window_left": side(), "window_right": rng.choice([None, side()])},
        "softcap": {"softcap": rng.choice([0.5, 30.0, 1e4])},
        "dropout": {"dropout": rng.choice([0.01, 0.1, 0.6])},
        "page": {"page": rng.choice([1, 3, 16, 48, 64, 256]), "align": None},
        "mask": {
            "mask_axes": "".join(axis for axis in "bhqk" if rng.random() < 0.6) or "one",
            "mask_hidden": rng.choice([None, 0.3, 0.8]),
        },
    }
    for feature in values.keys() & features.keys():
        flags |= values[feature]
    return Problem.of(**flags)


def random_variations(rng, problem, fp32_mask):
    # With scores in the billions, the LSE has too few bits left to give a backward pass its weights.
    barred = {"fp32_mask", "huge_scores"} if problem.backward else {"fp32_mask"}
    chosen = {name for name in VARIATIONS if name not in barred and rng.random() < 0.22}
    return [name for name in VARIATIONS if name in chosen or (name == "fp32_mask" and fp32_mask)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("where", KERNELS)
def test_one_random_binary_on_random_calls(where, seed):
    kernel = Kernel(*where)
    family, target, rng = kernel.family, kernel.target, random.Random(f"{kernel.family.name} {seed}")
    features, fp32_mask = random_features(rng, kernel)
    first = random_problem(rng, kernel, features)
    while family.why_unsupported(first.spec, target):
        first = random_problem(rng, kernel, features)
    (space,) = SearchSettings.of([family.name]).candidates(first, target).values()
    configs = [*space.sample(3, rng), family.default(first, target)]

    for _ in range(12 if kernel.on_gpu else 2):
        problem, kind = random_problem(rng, kernel, features), rng.choice(["normal", "peaked", "uniform"])
        variations = random_variations(rng, problem, fp32_mask)
        operands, settings = make_inputs(problem, kernel.device, kind, seed, variations=variations)
        settings = settings._replace(return_lse=rng.random() < 0.7)
        problem, call = describe(operands, settings)
        if family.why_unsupported(problem.spec, target):  # for what this call's mask gradient is summed over
            continue
        plan, side = first_that_fits(kernel, problem.spec, call, configs), rng.choice(SIDES)
        print(plan.variant, problem, kind, variations, side, sep="\n")  # shown if it fails
        inputs, outputs = Inputs(operands, side), Outputs(plan, side)
        plan.into(outputs.results, inputs.operands, outputs.workspace)
        assert not outputs.overrun()
        assert not inputs.changed()
        assert_right(outputs.results, operands, settings)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("where", BY_PYTORCH)
def test_the_fallback_on_random_calls(where, seed):
    kernel, rng = Fallback(*where), random.Random(f"{where[0]} {seed}")
    for _ in range(6):
        features, fp32_mask = random_features(rng, kernel)
        problem, kind = random_problem(rng, kernel, features), rng.choice(["normal", "peaked", "uniform"])
        # SDPA may scale Q and K before it multiplies them, and its rounding then ranks huge scores that are equal.
        variations = [name for name in random_variations(rng, problem, fp32_mask) if name != "huge_scores"]
        print(problem, kind, variations, sep="\n")  # shown if it fails
        kernel.check(*make_inputs(problem, kernel.device, kind, seed, variations=variations))


def first_that_fits(kernel, spec, call, configs):
    """Drops the configs that turn out too large for the card."""
    while True:
        try:
            if not kernel.family.why_not(spec, configs[0], kernel.target):
                return make_plan(Variant(kernel.family, spec, configs[0], kernel.target), call, kernel.device)
        except RejectedError:
            pass
        del configs[0]
