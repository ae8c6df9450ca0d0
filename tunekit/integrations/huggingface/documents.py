"""Documents that share a row, where transformers puts them into no mask and leaves them to flash attention.

Each layer is then given their offsets, as `cu_seq_lens_q` and `cu_seq_lens_k`, or positions that start anew.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.huggingface.masks import Keywords, LazyMask, as_packed, as_tensor, full_mask
from tunekit.runtime.eligibility import may_read_on_host

_PACKABLE = {"is_causal", "window_size", "offsets", "longest"}


def has_documents(
    module: torch.nn.Module, query: Tensor, key: Tensor, arguments: Keywords, others: dict[str, Any]
) -> bool:
    """Whether there are offsets, and they count this layer's rows.

    Models pass the text's offsets on to cross-attention and to image encoders, and those of a padded batch may leave
    out its padding. Only in such cases are the last offsets read, which waits for the GPU.
    """
    q_offsets, k_offsets = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    if q_offsets is None or k_offsets is None:
        return False
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    is_text = hasattr(getattr(module, "config", None), "vocab_size")
    is_self_attention = queries == keys or "is_causal" in arguments
    may_be_padded = "mask_plan" not in arguments and not _PACKABLE.issuperset(arguments)
    if is_text and is_self_attention and (batch == 1 or not may_be_padded):
        return True
    return int(q_offsets[-1]) == batch * queries and int(k_offsets[-1]) == batch * keys


def check_chunks(module: torch.nn.Module, keys: int, others: dict[str, Any]) -> None:
    """With a cache, transformers counts a mask's chunks from the start of the row, and not of each document."""
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if chunk and keys > chunk and others.get("use_cache"):
        raise TunekitError("chunked attention over several documents in a row takes no cache: use use_cache=False")


def within_documents(
    query: Tensor, key: Tensor, mask: Tensor | None, arguments: Keywords, others: dict[str, Any], may_pack: bool
) -> Keywords:
    """`arguments`, which stand for `mask`, changed so that each query sees only its own document."""
    q_offsets, k_offsets = (others[name].to(query.device) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    if may_pack and _PACKABLE.issuperset(arguments) and query.shape[2] == key.shape[2]:
        lengths, rows = (others.get("max_length_q"), others.get("max_length_k")), query.shape[0] * query.shape[2]
        longest = tuple(rows if length is None else int(length) for length in lengths)
        return arguments | {"offsets": (q_offsets, k_offsets), "longest": longest}
    same = _documents(query, q_offsets)[:, None, :, None] == _documents(key, k_offsets)[:, None, None, :]
    if mask is None:
        return arguments | {"attn_mask": same}
    given = arguments["attn_mask"] if arguments.keys() - {"mask_plan"} == {"attn_mask"} else as_tensor(mask)
    return full_mask(given & same) if given.dtype == torch.bool else {"attn_mask": torch.where(same, given, -math.inf)}


def within_positions(query: Tensor, mask: Tensor | None, arguments: Keywords, positions: Any) -> Keywords:
    """`arguments`, packed if the positions of one causal row restart. transformers looks only with no cache.

    A compiled graph cannot look, and a full mask in case they do would slow every ordinary row.
    """
    if not may_read_on_host(query.device) or not isinstance(mask, LazyMask) or not isinstance(positions, Tensor):
        return arguments
    is_one_row = query.shape[0] == 1 and positions.shape == (1, query.shape[2])
    if not is_one_row or arguments.keys() - {"window_size"} != {"is_causal"}:
        return arguments
    if mask.by_positions is None:
        documents = _documents_by_positions(positions)
        mask.by_positions = (as_packed(arguments, documents) if documents.any() else None) or arguments
    return mask.by_positions


def _documents_by_positions(positions: Tensor) -> Tensor:
    """All are 0 unless each position follows the one before it, or falls back to the lowest. Images have others."""
    steps = positions.diff(prepend=positions[:, :1] - 1)
    restarts = (positions == positions.min()) & (steps != 1)
    is_packed = (restarts | (steps == 1)).all() & (steps < 0).any()
    return (restarts & is_packed).cumsum(1)


def _documents(tensor: Tensor, offsets: Tensor) -> Tensor:
    """The number of each token's document, as (batch, length)."""
    batch, _, length, _ = tensor.shape
    tokens = torch.arange(batch * length, device=tensor.device).view(batch, length)
    return torch.bucketize(tokens, offsets, right=True)
