"""The backward pass of a packed batch by FlashAttention-2, which PyTorch has built in.

On a card with no backward family in CUDA, it is up to three times as fast as Triton's. It takes the output and the LSE
of tunekit's forward pass, and two small kernels around it keep the promises about offsets and rows of no sequence.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.call import Call
from tunekit.kernels.cuda.backward.guards import guards
from tunekit.problem import Problem
from tunekit.runtime.inputs.layout import unexpanded, with_strides
from tunekit.runtime.inputs.operands import Description, Operands
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.launch.launcher import make_plan
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.torch_private import flash_attention_backward
from tunekit.select.choice import Chooser
from tunekit.select.forms import simplified
from tunekit.select.untuned import flash_takes_backward


def by_flash_attention(chooser: Chooser, description: Description, device: torch.device) -> Plan | None:
    """None where it cannot express the call, where the table has a faster kernel, or where its guards are not built."""
    (problem, call), target = description, target_of(device)
    if call.lse or call.scale <= 0 or not problem.backward or not flash_takes_backward(simplified(problem), target):
        return None
    if not torch.backends.cuda.is_flash_attention_available() or chooser.choose(problem, False, target)[0].variant:
        return None
    guard = guards(problem.spec, target)[0]
    try:
        binary = chooser.binary(guard)
        return FlashBackward(problem, call, device, binary) if binary else None
    except BuildError as error:
        chooser.give_up(guard, error)
        return None


class FlashBackward(Plan):
    workspace_bytes = 0

    def __init__(self, problem: Problem, call: Call, device: torch.device, binary: Binary) -> None:
        variants = guards(problem.spec, target_of(device))
        super().__init__(variants[0], call, device)
        self._check_offsets, self._fill_spare_rows = (make_plan(each, call, device, binary) for each in variants)
        plain = simplified(problem)
        left, right = plain.window_left, 0 if plain.causal else plain.window_right
        self._window = -1 if left is None else left, -1 if right is None else right

    def __call__(self, q: Any, k: Any, v: Any, *others: Any) -> tuple[Tensor, ...]:
        given: Any = Operands(q, k, v, *others)
        call = self.call
        offsets = torch.empty((2, call.batch + 1), dtype=torch.int32, device=self.device)
        self._check_offsets.into((q, k, v), given, offsets)  # it writes only its workspace

        q, k, v = map(unexpanded, (q, k, v))
        saved = given.d_out, q, k, v, given.saved_out, given.saved_lse
        found = flash_attention_backward(saved, offsets, (call.seq, call.kv_seq), call.scale, self._window)
        gradients = tuple(with_strides(each, layout.strides) for each, layout in zip(found, self.results, strict=True))
        self._fill_spare_rows.into(gradients, given, offsets)
        return gradients

    def into(
        self, results: Sequence[Tensor], operands: Sequence[Tensor | None], workspace: Tensor | None = None
    ) -> None:
        for result, gradient in zip(results, self(*operands), strict=True):
            result.copy_(gradient)
