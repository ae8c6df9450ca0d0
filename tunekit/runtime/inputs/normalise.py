"""From any shapes that SDPA takes to those that kernels take, refusing those that have no meaning.

torch.compile traces this module, so sizes may be symbolic: they are compared, never hashed or looped over.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.flag_rules import check_shared_prefix
from tunekit.kernels.tensors import INPUTS
from tunekit.runtime.inputs.invariance import is_invariant
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import EIGHT_BIT, HALF, Result, Settings, argument, holds_offsets, present

_FLOATS = (*HALF, torch.float32, torch.float64)
Axes = tuple[int, ...] | None  # those of the caller's result before its rows; None where they are the operands' own


def normalised(given: Operands, settings: Settings) -> tuple[Operands, Settings, Axes]:
    """Accepted arguments with four axes (three when packed) and SDPA's broadcasting and scale spelt out.

    Tensors that are already in this form come back as the same objects.
    """
    _check_dtypes(given)
    q, k, v, mask, axes, longest = given.q, given.k, given.v, given.mask, None, settings.max_seqlens
    if longest is None:
        q, k, v, axes = _dense(q, k, v, settings.enable_gqa)
        batch = q.shape[0]
        if mask is not None:
            mask = _dense_mask(mask, (*(q.shape[:2] if axes is None else axes), q.shape[2], k.shape[2]))
    elif given.page_table is None:
        batch = _check_packed(given, settings.enable_gqa)
    else:
        given = given._replace(page_table=_page_table(given))
        batch, width = given.page_table.shape  # type: ignore[union-attr]
        longest = (longest[0], width * k.shape[1])
        if settings.shared_prefix:
            check_shared_prefix(settings.shared_prefix, k.shape[1], longest[1])
    dim = q.shape[-1]
    if dim != k.shape[-1]:
        raise TunekitError(f"query and key must have one head dim, not {dim} and {k.shape[-1]}")

    sizes = {"batch": batch, "heads": q.shape[1], "kv_heads": k.shape[1 if longest is None else -2]}
    changed: dict[str, Any] = {} if q is given.q and k is given.k and v is given.v else {"q": q, "k": k, "v": v}
    for name, tensor in present(given)[3:]:
        changed[name] = mask if name == "mask" else _small(name, tensor, sizes, given, settings)

    scale = settings.scale if settings.scale is not None else 1 / math.sqrt(dim) if dim > 0 else 1.0
    invariant = is_invariant(settings.batch_invariant)
    settings = settings._replace(scale=scale, max_seqlens=longest, batch_invariant=invariant)
    return given._replace(**changed) if changed else given, settings, axes


def restored(result: Result, axes: Axes) -> Result:
    """A result of normalised operands, with the axes that the caller's have."""
    if axes is None:
        return result
    if isinstance(result, Tensor):
        return result.reshape(*axes, *result.shape[2:])
    return result[0].reshape(*axes, *result[0].shape[2:]), result[1].reshape(*axes, result[1].shape[2])


def _check_dtypes(given: Operands) -> None:
    q, k, v = given.q.dtype, given.k.dtype, given.v.dtype
    if given.page_table is not None and k == v == torch.float8_e4m3fn:
        if q not in HALF:
            raise TunekitError(f"with a float8_e4m3fn cache, q must be float16 or bfloat16, not {q}")
    elif given.page_table is not None:
        if not (q == k == v and q in _FLOATS):
            raise TunekitError(f"the caches must both be float8_e4m3fn, or floats of q's {q}, not {k} and {v}")
        if given.k_scale is not None or given.v_scale is not None:
            raise TunekitError(f"k_scale and v_scale are for a float8_e4m3fn cache, not {k}")
    elif q in EIGHT_BIT and k == q:
        if v not in HALF:
            raise TunekitError(f"with 8-bit query and key, value must be float16 or bfloat16, not {v}")
    elif not q == k == v:
        raise TunekitError(f"query, key and value must have one dtype, not {q}, {k} and {v}")
    elif v not in _FLOATS:
        raise TunekitError(f"query, key and value must have a floating-point dtype, not {v}")
    elif given.q_scale is not None or given.k_scale is not None:
        raise TunekitError(f"q_scale and k_scale are for an int8 or float8_e4m3fn query and key, not {q}")
    if given.mask is not None and given.mask.dtype not in (torch.bool, torch.float32, v):
        raise TunekitError(f"the dtype of attn_mask must be bool, float32 or value's, not {given.mask.dtype}")


def _check_packed(given: Operands, grouped: bool) -> int:
    """Returns the number of sequences."""
    q, k, v, offsets = given.q, given.k, given.v, given.q_lengths
    if not q.ndim == k.ndim == v.ndim == 3:
        raise TunekitError(f"packed tensors must be (total, heads, dim), not {_shapes(q, k, v)}")
    if k.shape[:2] != v.shape[:2]:
        raise TunekitError(f"key and value must have the same length and heads, not {_shapes(k, v)}")
    _check_heads(q.shape[1], k.shape[1], grouped)
    if offsets is None or given.kv_lengths is None or offsets.ndim != 1 or offsets.shape[0] == 0:
        raise TunekitError("cu_seqlens_q and cu_seqlens_k must each hold batch + 1 offsets")
    return offsets.shape[0] - 1


def _page_table(given: Operands) -> Tensor:
    """As int32 with contiguous rows, once it and the caches are found to be right."""
    q, k, v, table = given.q, given.k, given.v, given.page_table
    assert table is not None
    if not k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3]:
        raise TunekitError(f"the caches must be (pages, page size, heads, dim) and alike, not {_shapes(k, v)}")
    _check_heads(q.shape[1], k.shape[2], grouped=True)
    if table.ndim != 2 or table.dtype not in (torch.int32, torch.int64):
        raise TunekitError(f"page_table must be int32 (batch, most pages), not {table.dtype} {tuple(table.shape)}")
    if given.kv_lengths is None:
        raise TunekitError("kv_lengths must be a tensor, not None")
    table = table.to(torch.int32)
    return table if table.stride(1) == 1 else table.contiguous()


def _check_heads(heads: int, kv_heads: int, grouped: bool) -> None:
    if kv_heads == heads or kv_heads == 1:
        return
    if kv_heads == 0 or heads % kv_heads != 0:
        raise TunekitError(f"the key and value heads ({kv_heads}) must divide the query heads ({heads})")
    if not grouped:
        raise TunekitError(f"{heads} query heads on {kv_heads} key and value heads need enable_gqa=True")


def _dense(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor, Axes]:
    ranks = (q.ndim, k.ndim, v.ndim)
    if ranks == (4, 4, 4):
        (batch, heads, _, _), (kv_batch, kv_heads, keys, _), v_shape = q.shape, k.shape, v.shape
        if batch == kv_batch == v_shape[0] and heads >= kv_heads == v_shape[1] > 0 and keys == v_shape[2]:
            _check_heads(heads, kv_heads, grouped)
            return q, k, v, None  # nothing to broadcast

    if min(ranks) < 2:
        raise TunekitError(f"query, key and value need at least two axes, not {_shapes(q, k, v)}")
    if k.shape[-2] != v.shape[-2]:
        raise TunekitError(f"key and value must have one length, not {k.shape[-2]} and {v.shape[-2]}")
    rank = max(ranks)
    q, k, v = (_lifted(tensor, max(rank, 4)) for tensor in (q, k, v))
    outer = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        outer.append(_broadcast(sizes))
        if any(size != 1 and size != outer[-1] for size in sizes):
            raise TunekitError(f"the batch axes of query, key and value do not broadcast: {_shapes(q, k, v)}")

    heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if not grouped:
        heads = _broadcast((heads, k_heads, v_heads))
    _check_heads(heads, k_heads, grouped)
    _check_heads(heads, v_heads, grouped)
    kv_heads = k_heads if k_heads == v_heads else heads
    q, k, v = _batched(q, outer, heads), _batched(k, outer, kv_heads), _batched(v, outer, kv_heads)
    return q, k, v, None if rank == 4 else (*outer, heads)[max(4 - rank, 0) :]


def _dense_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    pairs = zip(tuple(mask.shape)[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(ours != 1 and ours != theirs for ours, theirs in pairs):
        raise TunekitError(f"attn_mask {tuple(mask.shape)} does not broadcast to the scores {scores}")
    mask = _lifted(mask, max(len(scores), 4))
    if mask.ndim == 4:
        return mask
    shared = all(size == 1 for size in mask.shape[:-3])
    return _batched(mask, mask.shape[:-3] if shared else scores[:-3], mask.shape[-3])


def _broadcast(sizes: Sequence[int]) -> int:
    for size in sizes:
        if size != 1:
            return size
    return 1


def _lifted(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _batched(tensor: Tensor, outer: Sequence[int], heads: int) -> Tensor:
    """`tensor` with this many heads, and these outer axes merged into one."""
    if tensor.shape[-3] != 1 and tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
    if tuple(tensor.shape[:-2]) != (*outer, heads):
        tensor = tensor.expand(*outer, heads, -1, -1)
    return tensor if tensor.ndim == 4 else tensor.flatten(0, -4)


def _small(name: str, tensor: Tensor, sizes: dict[str, int], given: Operands, settings: Settings) -> Tensor:
    """Contiguous and of the type that the table of tensors declares, if it has one of the shapes declared there."""
    declared, called = INPUTS[name], argument(name, given, settings)
    if not declared.shapes:
        return tensor
    dtype = getattr(torch, declared.element)
    if not (tensor.is_floating_point() if dtype.is_floating_point else tensor.dtype in (torch.int32, torch.int64)):
        raise TunekitError(f"{called} must be {dtype}, not {tensor.dtype}")
    shapes = [tuple([sizes[size] if isinstance(size, str) else size for size in shape]) for shape in declared.shapes]
    if holds_offsets(name, given, settings):
        shapes = [(sizes["batch"] + 1,)]
    if not any(tuple(tensor.shape) == shape for shape in shapes):
        raise TunekitError(f"{called} must have shape {' or '.join(map(str, shapes))}, not {tuple(tensor.shape)}")
    return tensor.to(dtype).contiguous()


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
