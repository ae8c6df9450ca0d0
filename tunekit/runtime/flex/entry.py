"""`flex_attention`, which turns the user's functions into operands of the usual dispatch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention as torch_flex

from tunekit.kernels.call import MAX_DIM
from tunekit.kernels.functions.program import parse, register
from tunekit.kernels.tensors import CAPTURED
from tunekit.runtime.dispatch import count_backward_pass, explanation_of, route_of
from tunekit.runtime.eligibility import needs_gradients, why_only_pytorch_can
from tunekit.runtime.explanation import Explanation, by_pytorch, tally_of
from tunekit.runtime.flex.block_plan import Blocks
from tunekit.runtime.flex.fallback import Arguments, by_torch
from tunekit.runtime.flex.mask_plans import mask_plan_in_graph, mask_plan_of
from tunekit.runtime.flex.operations import trace_mask_mod, trace_score_mod
from tunekit.runtime.flex.trace import Traced, UntranslatableError
from tunekit.runtime.inputs.invariance import refuse_if_invariant
from tunekit.runtime.inputs.mask_plan import mask_from_plan
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import FLEX, HALF, Settings, autocast_dtype
from tunekit.runtime.planning import TOO_WIDE
from tunekit.runtime.policy import KERNEL_DEVICES, OBSERVERS, current_policy

_MOST_PLANNED_SCORES = 2**34  # a plan has a bit for each, so 2 GB

_NOT_IN_GRAPH = "a compiled call has a tensor subclass, a function transform, or no kernel for its backward pass"


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: torch_flex.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, by a kernel that is generated from `score_mod`.

    It needs no `torch.compile`, and works inside it. The numbers and tensors that the functions capture may change
    from call to call, and compile nothing. What no kernel serves goes to torch's own function; `explain` says why.
    """
    arguments = Arguments(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux
    )
    return by_kernel_or(by_torch, arguments)


def by_kernel_or(otherwise: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    call = _translated(arguments)
    if isinstance(call, str):
        return count_for_torch(call, otherwise, arguments)
    if is_dynamo_compiling():
        from tunekit.runtime.compiled import traced_by_kernel

        result: Any = traced_by_kernel(*call)
        return count_for_torch(_NOT_IN_GRAPH, otherwise, arguments) if result is None else arguments.result(*result)

    (_, tally, run), operands = route_of(*call)
    if not tally.by_kernel:
        return count_for_torch(tally.name, otherwise, arguments)
    tally.calls += 1
    return arguments.result(*run(*operands))


def count_for_torch(reason: str, attend: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    """Makes a call that no kernel serves. In a compiled graph it is counted once, when it is traced."""
    _count(reason)
    result = attend(arguments)
    if not is_dynamo_compiling():
        count_backward_pass(result if isinstance(result, Tensor) else result[0], tally_of(by_pytorch(reason), FLEX))
    return result


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count(reason: str) -> None:
    refuse_if_invariant(reason)
    tally_of(by_pytorch(reason), FLEX).calls += 1


def explain_flex(*args: Any, **kwargs: Any) -> Explanation:
    call = _translated(Arguments(*args, **kwargs))
    if isinstance(call, str):
        return by_pytorch(call)
    explanation, digest = explanation_of(*call), call[1].score_mod
    return explanation._replace(reason=f"{explanation.reason}; the score_mod is {digest}") if digest else explanation


def traced_for_kernel(score_mod: Callable[..., Tensor], device: torch.device | None) -> Traced:
    traced = trace_score_mod(score_mod, device)
    if len(traced.tensors) > len(CAPTURED):
        raise UntranslatableError(f"more than {len(CAPTURED)} captured tensors")
    return traced


def _translated(arguments: Arguments) -> tuple[Operands, Settings] | str:
    """The call as kernels take it, or else why it is torch's. The LSE is always asked for, which rules SDPA out."""
    q, k, v, score_mod, block_mask, scale, enable_gqa = arguments[:7]
    if reason := _why_not_these_tensors(q, k, v, enable_gqa) or _why_not_these_blocks(block_mask, q, k):
        return reason
    if arguments.return_aux is not None and (arguments.return_aux.max_scores or arguments.return_lse):
        return "return_aux asks for max_scores, or comes with return_lse"
    try:
        score = None if score_mod is None else traced_for_kernel(score_mod, q.device)
        mask = None if block_mask is None else trace_mask_mod(block_mask.mask_mod, q.device)
    except UntranslatableError as error:
        return f"no kernel can be generated for {error.args[0]}"

    tensors: dict[str, Any] = {}
    settings = Settings(scale=scale, enable_gqa=enable_gqa, return_lse=True, kernels_only=True)
    if score is not None:
        for name, tensor in zip(CAPTURED, score.tensors, strict=False):
            tensors[name] = tensor.contiguous()
        if score.has_own_derivative and needs_gradients(Operands(q, k, v, **tensors)):
            return "the score_mod applies an autograd.Function, or turns gradients off"
        settings = settings._replace(score_mod=_digest(score.text), numbers=score.numbers)
    if block_mask is not None and mask is not None:
        blocks = _blocks(block_mask, mask, q, k)
        batches, heads, rows, keys = blocks.shape
        if batches * heads * rows * keys > _MOST_PLANNED_SCORES:
            return "the mask's plan would take more than 2 GB"
        mask_and_plan = mask_plan_in_graph if is_dynamo_compiling() else mask_plan_of
        tensors["mask"], tensors["mask_plan"] = mask_and_plan(blocks)
        if _reads_whole_masks():
            tensors["mask"] = mask_from_plan(tensors["mask_plan"], blocks.layout, keys)
    return Operands(q, k, v, **tensors), settings


def _why_not_these_tensors(q: Any, k: Any, v: Any, enable_gqa: bool) -> str | None:
    """Where they are no valid arguments, torch raises its own error."""
    if False in [isinstance(tensor, Tensor) and tensor.ndim == 4 for tensor in (q, k, v)]:
        return "an input is not a tensor of four axes"
    if not is_dynamo_compiling() and (reason := why_only_pytorch_can(Operands(q, k, v))):
        return reason
    if q.device.type not in KERNEL_DEVICES:
        return f"the tensors are on {q.device.type}"
    if not (q.dtype == k.dtype == v.dtype and q.dtype in HALF) and autocast_dtype(q.device.type) is None:
        return f"the tensors are {q.dtype}, {k.dtype} and {v.dtype}"
    if q.numel() == 0 or k.numel() == 0:
        return "an input is empty"
    if max(q.shape[3], v.shape[3]) > MAX_DIM:
        return TOO_WIDE
    heads_fit = q.shape[1] % k.shape[1] == 0 if enable_gqa else q.shape[1] == k.shape[1]
    if not heads_fit or k.shape[0] not in (1, q.shape[0]) or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        return "the shapes of query, key and value differ"
    return None


def _why_not_these_blocks(block_mask: Any, q: Tensor, k: Tensor) -> str | None:
    if q.shape[0] != k.shape[0] and (block_mask is None or block_mask.kv_num_blocks.shape[0] != q.shape[0]):
        return "key and value are broadcast, which needs a block mask with the query's batch"  # as torch says
    if block_mask is None:
        return None
    counts = block_mask.kv_num_blocks
    fits = counts.ndim == 3 and counts.shape[0] in (1, q.shape[0]) and counts.shape[1] in (1, q.shape[1])
    if not fits or counts.device != q.device or tuple(block_mask.seq_lengths) != (q.shape[2], k.shape[2]):
        return "the block mask was made for other sizes or another device"
    return None


def _blocks(block_mask: Any, mask: Traced, q: Tensor, k: Tensor) -> Blocks:
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    by_batch, by_head = _varies(mask.text)  # the function gets the true batch entry and head, whatever its blocks say
    batches, heads = q.shape[0] if by_batch else lists[0].shape[0], q.shape[1] if by_head else lists[0].shape[1]
    shape = [batches, heads, q.shape[2], k.shape[2]]
    return Blocks(lists, list(mask.tensors), list(mask.numbers), mask.text, list(block_mask.BLOCK_SIZE), shape)


def _reads_whole_masks() -> bool:
    """Built-in kernels read only the plan. A user's family reads the mask itself, and so does `record`."""
    return bool(current_policy().families or OBSERVERS)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _digest(text: str) -> str:
    return register(text)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _varies(text: str) -> tuple[bool, bool]:
    arguments = parse(text)[-1].arguments
    return "batch" in arguments, "head" in arguments
