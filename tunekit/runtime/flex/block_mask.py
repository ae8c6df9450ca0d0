"""A `BlockMask` as operands. Kernels read its own lists at every call, so nothing is kept that could go stale."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import noop_mask

from tunekit.kernels.call import UNBOUNDED, ceil_div
from tunekit.kernels.tensors import BLOCK_LISTS, Operands
from tunekit.problem import Problem


def why_not_these_blocks(block_mask: Any, q: Tensor, k: Tensor) -> str | None:
    if q.shape[0] != k.shape[0] and (block_mask is None or block_mask.kv_num_blocks.shape[0] != q.shape[0]):
        return "key and value are broadcast, which needs a block mask with the query's batch"  # as torch says
    if block_mask is None:
        return None
    rows = block_mask.kv_num_blocks.shape
    fits = len(rows) == 3 and rows[0] in (1, q.shape[0]) and rows[1] in (1, q.shape[1])
    if not fits or tuple(block_mask.seq_lengths) != (q.shape[2], k.shape[2]):
        return "the block mask was made for other sizes"
    for place, tensor in enumerate(_lists(block_mask)):
        is_counts = place % 2 == 0
        if tensor is None or tensor.device != q.device or (tensor.shape if is_counts else tensor.shape[:-1]) != rows:
            return "the block mask's lists differ in shape, or lie on another device"
    if min(block_size(block_mask)) < 1:
        return "the block mask's BLOCK_SIZE is not positive"
    return None


def mask_function(block_mask: Any) -> Any:
    """Without one, a partial block shows every score."""
    return None if block_mask is None or block_mask.mask_mod is noop_mask else block_mask.mask_mod


def hidden_share(operands: Operands, problem: Problem) -> float:
    """Of the blocks. This waits for the GPU."""
    assert problem.block_mask and operands.partial_counts is not None
    listed = sum(int(counts.sum()) for counts in (operands.partial_counts, operands.full_counts) if counts is not None)
    rows, columns = map(ceil_div, (problem.seq, problem.kv_seq), problem.block_mask)
    return max(0.0, 1 - listed / (operands.partial_counts.shape[:2].numel() * rows * columns))


def list_operands(block_mask: Any) -> dict[str, Tensor]:
    return dict(zip(BLOCK_LISTS, [tensor.to(torch.int32).contiguous() for tensor in _lists(block_mask)], strict=False))


def block_size(block_mask: Any) -> tuple[int, int]:
    """It is compiled into the kernel, so a graph must not leave it open. No length exceeds the bound."""
    rows, keys = block_mask.BLOCK_SIZE
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        rows, keys = guard_scalar(rows), guard_scalar(keys)
    return min(rows, UNBOUNDED - 1), min(keys, UNBOUNDED - 1)


def _lists(block_mask: Any) -> list[Tensor]:
    """In the order of `BLOCK_LISTS`."""
    partial = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is None:
        return partial
    return [*partial, block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
