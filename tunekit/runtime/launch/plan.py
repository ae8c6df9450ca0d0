"""Internal: a variant made ready for one call shape. The tuner times the very plans that production runs."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.runtime.inputs.operands import DTYPES


class Plan(ABC):
    """Runs on any operands with the call's sizes and strides, on the current stream of its device, in any thread."""

    def __init__(self, variant: Variant, call: Call, device: torch.device) -> None:
        self.variant, self.call, self.device = variant, call, device
        spec = variant.spec
        self.out_dtype = DTYPES[spec.dtype]
        self.out_shape: tuple[int, ...] = (call.batch, call.heads, call.seq, spec.v_dim)
        self.out_strides: tuple[int, ...] = (*call.out_strides, 1)
        self.lse_shape: tuple[int, ...] = (call.batch, call.heads, call.seq)
        if spec.ragged == "packed":
            self.out_shape = (call.q_rows, call.heads, spec.v_dim)
            self.out_strides = (call.out_strides[2], call.out_strides[1], 1)
            self.lse_shape = (call.heads, call.q_rows)

    @abstractmethod
    def into(self, out: Tensor, lse: Tensor | None, *operands: Tensor | None) -> None:
        """Write into given tensors. `operands` are the fields of `Operands`; trailing absent ones may be left out."""

    def __call__(self, *operands: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        out = torch.empty_strided(self.out_shape, self.out_strides, dtype=self.out_dtype, device=self.device)
        lse = torch.empty(self.lse_shape, dtype=torch.float32, device=self.device) if self.call.lse else None
        self.into(out, lse, *operands)
        return out if lse is None else (out, lse)


def make_plan(variant: Variant, call: Call, device: torch.device, binary: Binary | None = None) -> Plan:
    """Without `binary`, one already loaded is used, or else it is built. The CPU means Triton's interpreter."""
    if device.type == "cpu":
        from tunekit.runtime.launch.interpreter import InterpreterPlan

        return InterpreterPlan(variant, call, device)

    from tunekit.runtime.launch.launcher import DevicePlan

    return DevicePlan(variant, call, device, binary)
