"""Attention while torch.compile traces it. The graph gets tunekit's operators, or else PyTorch's."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value

from tunekit.kernels.call import Call
from tunekit.problem import Problem
from tunekit.runtime.autograd import with_dropout_seed
from tunekit.runtime.cudnn_faults import guard_gradient
from tunekit.runtime.dispatch import in_pytorch
from tunekit.runtime.eligibility import computes_nothing, may_train, why_pytorch
from tunekit.runtime.inputs.invariance import is_invariant, refuse_if_invariant
from tunekit.runtime.inputs.layout import PLAIN_TYPES, readable
from tunekit.runtime.inputs.normalise import normalised, restored
from tunekit.runtime.inputs.operands import Description, Operands, backward_of, feature_flags, learns_mask, sizes_of
from tunekit.runtime.inputs.settings import Result, Settings, accepted
from tunekit.runtime.operators import attention_op
from tunekit.runtime.planning import plan_for, plan_for_training
from tunekit.runtime.policy import chooser_for, current_policy
from tunekit.runtime.schema import flattened, table_name, table_named
from tunekit.runtime.torch_private import FakeTensor, in_function_transform
from tunekit.select.forms import padded

# What stands for a number that the graph leaves open, when it is decided who serves a call with gradients.
_USUAL_SIZES = {"batch": 8, "heads": 16, "kv_heads": 16, "seq": 1024, "kv_seq": 1024}
_USUAL_FEATURES = {"window_left": 256, "window_right": 256, "softcap": 30.0, "dropout": 0.1}

# Dynamo can neither ask for a storage offset nor hook an intermediate's gradient. The tracer after it can.
torch.compiler.allow_in_graph([readable, guard_gradient])


def traced(given: Operands, settings: Settings) -> Result:
    result = traced_by_kernel(given, settings)
    if result is not None:
        return result
    given, settings = accepted(given, settings)
    if settings.max_seqlens is not None:  # PyTorch pads to them, so one from `.item()` gives way to the number of rows
        pairs = zip(settings.max_seqlens, (given.q.shape[0], given.k.shape[0]), strict=True)
        queries, keys = (longest if guard_or_false(longest <= rows) else rows for longest, rows in pairs)
        settings = settings._replace(max_seqlens=(queries, keys))
    return in_pytorch(settings, *given)


def traced_by_kernel(given: Operands, settings: Settings) -> Result | None:
    """The result as tunekit's operator, or None where the call is PyTorch's."""
    given, settings = accepted(given, settings)
    invariant = is_invariant(settings.batch_invariant)  # the operator is left to read the environment when it runs
    plain_types = (*PLAIN_TYPES, FakeTensor) if invariant else PLAIN_TYPES
    if in_function_transform() or any(x is not None and type(x) not in plain_types for x in given):
        refuse_if_invariant("a function transform is active, or an input is a tensor subclass", invariant)
        return None
    operands, _, axes = normalised(given, settings)
    # The longest sequences may come from `.item()`, and be unknown until the operator runs.
    any_lengths = settings._replace(max_seqlens=None, batch_invariant=invariant)
    if reason := why_pytorch(operands, any_lengths):
        refuse_if_invariant(reason, invariant and not computes_nothing(operands, any_lengths))
        return None
    trains = may_train(operands, settings.dropout_p)
    if (trains or settings.kernels_only) and not _has_kernels(operands, settings, trains):
        refuse_if_invariant("none serves both of its passes", invariant)
        return None
    if settings.dropout_p > 0:
        operands = with_dropout_seed(operands)
    passed = settings._replace(enable_gqa=True, return_lse=settings.return_lse or trains)
    out, lse = attention_op(*flattened(operands, passed))
    return restored((out, lse) if settings.return_lse else out, axes)


def _has_kernels(operands: Operands, settings: Settings, trains: bool) -> bool:
    """Decided while tracing, with no guard: the two passes stay together, and a `score_mod` is not there later."""
    flags = feature_flags(operands, settings)
    for name in _USUAL_FEATURES:
        flags[name] = flags[name] is not None
    for name, size in zip(_USUAL_SIZES, sizes_of(operands, settings)[:5], strict=True):
        flags[name] = guard_scalar(size) if has_static_value(size) else None
    flags["dim"], flags["v_dim"] = guard_scalar(operands.q.shape[-1]), guard_scalar(operands.v.shape[-1])
    flags |= {"deterministic": bool(settings.deterministic), "mask_gradient": learns_mask(operands), "trains": trains}
    mask_shape = None
    if operands.mask is not None:  # only its axes of size 1 count
        mask_shape = tuple([guard_scalar(size) if has_static_value(size) else 2 for size in operands.mask.shape])
    return _kernels_serve(table_name(settings.table), operands.q.device, settings.return_lse, mask_shape, **flags)  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kernels_serve(
    table: str | None, device: torch.device, lse: bool, mask_shape: tuple[int, ...] | None, **flags: Any
) -> bool:
    flags |= {name: usual if flags[name] else None for name, usual in _USUAL_FEATURES.items()}
    flags |= {name: flags[name] or usual for name, usual in _USUAL_SIZES.items()}
    if flags["heads"] % flags["kv_heads"]:  # only one of them is known
        flags["kv_heads"] = flags["heads"]
    deterministic, learned, trains = flags.pop("deterministic"), flags.pop("mask_gradient"), flags.pop("trains")
    chooser, problem = chooser_for(current_policy(), table_named(table)), padded(Problem(**flags))
    description = Description(problem, Call.typical(problem)._replace(lse=lse))
    if not trains:
        return plan_for(chooser, description, device)[1] is not None
    backward = backward_of(problem, deterministic, learned, mask_shape)
    return plan_for_training(chooser, description, backward, device)[1] is not None
