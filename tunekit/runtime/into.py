"""Writing a call's output into the caller's `out`. A kernel does that itself where it can."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tunekit.errors import TunekitError
from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime.dispatch import Fields, route_of
from tunekit.runtime.inputs.layout import is_ordinary
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Result, Settings
from tunekit.runtime.launch.plan import Plan
from tunekit.runtime.routes import Run, Tensors


def serve_into(out: Tensor, given: Tensors, settings: Fields) -> Result:
    """For packed operands."""
    if is_dynamo_compiling():
        from tunekit.runtime.compiled import traced

        result = traced(Operands(*given), Settings(*settings))
        check_out(out, given[0], given[2])
    else:
        (_, tally, run), operands = route_of(given, settings)
        check_out(out, operands[0], operands[2])
        tally.calls += 1
        if (plan := plan_of(run)) and kernels_can_write(out):
            return into_last(plan, *operands, out)
        result = run(*operands)
    return out.copy_(result) if isinstance(result, Tensor) else (out.copy_(result[0]), result[1])


def check_out(out: Tensor, q: Tensor, v: Tensor) -> None:
    shape = (*q.shape[:-1], v.shape[-1]) if isinstance(v, Tensor) and v.ndim else q.shape
    dtype = v.dtype if isinstance(v, Tensor) and q.dtype.itemsize == 1 else q.dtype
    if not isinstance(out, Tensor) or out.shape != shape or out.dtype != dtype or out.device != q.device:
        raise TunekitError(f"out must be a {dtype} tensor of shape {tuple(shape)} on {q.device}")


def plan_of(run: Run) -> Plan | None:
    """None unless `run` is no more than a kernel. A route holds a plan's bound method, which is quicker to call."""
    plan = getattr(run, "__self__", None)
    return plan if isinstance(plan, Plan) else None


def kernels_can_write(out: Tensor) -> bool:
    return is_ordinary(out) and out.is_contiguous()


def into_last(plan: Plan, *tensors: Any) -> Result:
    """The last tensor is `out`."""
    out, operands = tensors[-1], tensors[:-1]
    aligned = plan.results[0].empty(plan.device) if out.data_ptr() % ALIGNMENT else out
    results = [aligned] if len(plan.results) == 1 else [aligned, plan.results[1].empty(plan.device)]
    plan.into(results, operands)
    if aligned is not out:
        out.copy_(aligned)
    return out if len(results) == 1 else (out, results[1])  # type: ignore[no-any-return]
