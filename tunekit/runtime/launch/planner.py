"""The kind of plan that a device needs."""

import torch

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.runtime.launch.launcher import DevicePlan
from tunekit.runtime.launch.plan import Plan


def make_plan(variant: Variant, call: Call, device: torch.device, binary: Binary | None = None) -> Plan:
    """Without `binary`, one already loaded is used, or else it is built. The CPU means Triton's interpreter."""
    if device.type != "cpu":
        return DevicePlan(variant, call, device, binary)

    from tunekit.runtime.launch.interpreter import InterpreterPlan  # serving a bundle imports no Triton

    return InterpreterPlan(variant, call, device)
