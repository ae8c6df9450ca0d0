"""Runs calls for the contract suite, which holds every family and the fallback to the same results."""

import pytest
import torch

from tests.support.checks import SIDES, assert_right
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import BACKWARD, FORWARD, built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.runtime.fallback import fallback
from tunekit.runtime.inputs.operands import Operands, describe
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.launch.launcher import make_plan
from tunekit.tuning.check.harness import Inputs, Outputs
from tunekit.tuning.check.inputs import make_inputs

FALLBACKS = ("fallback", "fallback_backward")


def _on_a_gpu(*names):
    return [pytest.param((name, "cuda"), id=name, marks=pytest.mark.gpu) for name in names]


def _on_the_cpu(*names):
    return [pytest.param((name, "cpu"), id=f"{name}-{'cpu' if name in FALLBACKS else 'interpreter'}") for name in names]


ON_A_GPU = _on_a_gpu(*FORWARD, "fallback")
EVERYWHERE = [*_on_the_cpu("triton", "fallback"), *ON_A_GPU]
gpu_only = pytest.mark.parametrize("kernel", ON_A_GPU, indirect=True)
_WIDE = "cuda_sm90_wide_backward"  # it takes none of the usual cases' head dims
WIDE_BACKWARD = _on_a_gpu(_WIDE)
BACKWARD_ON_A_GPU = _on_a_gpu(*(name for name in BACKWARD if name != _WIDE), "fallback_backward")
BACKWARD_EVERYWHERE = [*_on_the_cpu("triton_backward", "fallback_backward"), *BACKWARD_ON_A_GPU]

# The flags and knobs that tests use and a family lacks. A test of any other fails if the family drops or renames it.
_TRITONS_KNOBS = {"loads", "separate_loops"}
LACKING = {
    "cuda_sm90": {"page", *_TRITONS_KNOBS},
    "cuda_sm90_paged": {"latent"},
    "cuda_sm90_backward": {"keys_summed", "learned_softcap", "ordered_mask_sum", "slice_columns"},
    "cuda_sm80": {"page", "qk_dtype", *_TRITONS_KNOBS},
    "cuda_sm80_decode": {"latent", "batch_invariant", "page_loads", "split_keys"},
    # It drops the weights that PyTorch draws.
    **{name: {"family", "dropout", "plan_bias", "block_mask"} for name in FALLBACKS},
    "triton": {"page_loads", "plan_bias"},
}

# Smaller than the interpreter's default, so that short sequences still span several tiles.
_INTERPRETER_TILES = {"block_m": 64, "block_n": 64}


def can_run(name, needs):
    """Whether a family can run a case that uses these flags and knobs."""
    if "shared_prefix" in needs and (name in FALLBACKS or "shared_prefix" not in built_in(name).features):
        return False
    if name == "cuda_sm90_wide":
        return "wide" in needs
    if name == "cuda_sm80_decode" and "page" not in needs:  # test_decode.py has its contiguous cases
        return False
    required = () if name in FALLBACKS else built_in(name).required_features
    lacks_required = ("paged" in required and "page" not in needs) or ("latent" in required and "latent" not in needs)
    return not lacks_required and LACKING.get(name, set()).isdisjoint(needs)


class Kernel:
    """One family on one device, in its default config but for the knobs that a test sets."""

    def __init__(self, name, device):
        self.family = None if name in FALLBACKS else built_in(name)
        self.backward = name in (*BACKWARD, "fallback_backward")
        self.on_gpu = device == "cuda"
        self.device = torch.device("cuda", 0) if self.on_gpu else torch.device("cpu")
        self.target = target_of(self.device)
        if self.target.arch != "sm_90" and "sm90" in name:
            pytest.skip("needs a Hopper GPU")

    def inputs(self, kind="normal", variations=(), **flags):
        """Operands and settings: one head of 64 columns unless the flags say more. The LSE is asked for."""
        usual = {"batch": 1, "heads": 1, "dim": 64, "backward": self.backward}
        operands, settings = make_inputs(Problem.of(**usual | flags), self.device, kind, variations=variations)
        return operands, settings._replace(return_lse=True)

    def tensor(self, values, dtype=torch.int32):
        return torch.as_tensor(values).to(self.device, dtype)

    def plan(self, operands, settings, **knobs):
        family, (problem, call) = self.family, describe(operands, settings)
        spec = problem.spec
        if reason := family.why_unsupported(spec, self.target):
            assert self.on_gpu and family.why_unsupported(spec, for_arch("sm_90")) is None, reason
            pytest.skip(reason)
        default = {**family.default(problem, self.target), **({} if self.on_gpu else _INTERPRETER_TILES)}
        config = default | family.pinned(spec) | family.checked(knobs)
        if reason := family.why_not(spec, config, self.target):
            assert self.on_gpu and self.target.arch != "sm_90" and knobs, reason
            pytest.skip(f"needs a Hopper GPU: {reason}")
        return make_plan(Variant(family, spec, family.complete(config), self.target), call, self.device)

    def run(self, operands, settings, **knobs):
        """(out, lse) or the gradients, written over NaN, with every tensor at the edge of a mapping.

        A GPU runs the call at both edges. The interpreter is slow, and runs it at the end of the mappings alone.
        """
        plan = self.plan(operands, settings, **knobs)
        for side in SIDES if self.on_gpu else ["end"]:
            inputs, outputs = Inputs(operands, side), Outputs(plan, side)
            plan.into(outputs.results, inputs.operands, outputs.workspace)
            assert not outputs.overrun(), "a write went beyond its tensor"
            assert not inputs.changed(), "an input was written to"
        return (*outputs.results, None) if len(outputs.results) == 1 else tuple(outputs.results)

    def check(self, operands, settings, **knobs):
        """`run`, and the result is that of the float64 reference."""
        results = self.run(operands, settings, **knobs)
        assert_right(results, operands, settings)
        return results


class Fallback(Kernel):
    """PyTorch in a kernel's place. It has no knobs, and ignores them.

    The LSE takes it through the formula, so each call also runs without one, through SDPA.
    """

    def plan(self, operands, settings, **knobs):
        return lambda *tensors: self._each_way(Operands(*tensors), settings)[-1]

    def run(self, operands, settings, **knobs):
        return self._each_way(Inputs(operands, "end").operands, settings)[-1]

    def check(self, operands, settings, **knobs):
        inputs = Inputs(operands, "end")
        for results in self._each_way(inputs.operands, settings):
            assert_right(results, operands, settings)
        assert not inputs.changed(), "an input was written to"
        return results

    def _each_way(self, operands, settings):
        with_lse, without = settings._replace(return_lse=True), settings._replace(return_lse=False)
        if self.backward:
            ways = [with_lse] if operands.d_lse is not None else [with_lse, without]
            return [self._gradients(operands, way) for way in ways]
        out, lse = fallback(operands, with_lse)
        return [(out, lse), (fallback(operands, without), lse if settings.return_lse else None)]

    def _gradients(self, operands, settings):
        leaves = [tensor.detach().requires_grad_() for tensor in operands[: 4 if settings.mask_gradient else 3]]
        forward = Operands(*leaves, *operands[len(leaves) :])
        forward = forward._replace(saved_out=None, saved_lse=None, d_out=None, d_lse=None)
        result = fallback(forward, settings)
        if operands.d_lse is not None:
            return torch.autograd.grad(result, leaves, (operands.d_out, operands.d_lse))
        return torch.autograd.grad(result[0] if settings.return_lse else result, leaves, operands.d_out)


def named(value):
    """A test id for a dict of flags or knobs."""
    if isinstance(value, dict):
        return ",".join(f"{name}={item}" for name, item in value.items()) or "default"
    return None
