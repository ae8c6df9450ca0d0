"""Keeps a `BlockMask`'s plan for as long as the mask lives and what its function captures stays the same."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tunekit.runtime.flex.block_plan import Blocks, make_mask_plan
from tunekit.runtime.torch_private import writes_to


class _Witness(NamedTuple):
    """Tells whether a tensor holds what one did before: by its count of writes, or where that says nothing, a copy."""

    storage: "weakref.ref[torch.UntypedStorage]"  # a function that indexes in two steps makes a new view at each call
    view: tuple[Any, ...]
    writes: int | None
    copy: Tensor | None


class _Kept(NamedTuple):
    key: tuple[Any, ...]
    witnesses: list[_Witness]
    result: tuple[Tensor, Tensor]


_kept = WeakIdKeyDictionary()  # by the indices of a mask's partial blocks


def mask_plan_of(blocks: Blocks, *, counts_writes: bool = True) -> tuple[Tensor, Tensor]:
    """A stand-in for the dense mask, of which kernels read only the strides, and the plan."""
    owner = blocks.lists[1]
    if owner.is_cuda and torch.cuda.is_current_stream_capturing():  # each replay must see the values of its time
        return _stand_in(blocks), make_mask_plan(blocks, may_synchronise=False)

    stream = torch.cuda.current_stream(owner.device) if owner.is_cuda else None
    key = (blocks.text, tuple(blocks.numbers), tuple(blocks.block_size), tuple(blocks.shape), len(blocks.lists), stream)
    sources = [*blocks.lists, *blocks.tensors]
    kept: _Kept | None = _kept.get(owner)
    if kept is None or kept.key != key or not _are_unchanged(sources, kept.witnesses, counts_writes):
        with torch.inference_mode(False), torch.no_grad():  # so that a later backward pass can save the plan
            result = _stand_in(blocks), make_mask_plan(blocks, may_synchronise=True)
        kept = _kept[owner] = _Kept(key, [_witness(tensor, counts_writes) for tensor in sources], result)
    return kept.result


def mask_plan_in_graph(blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Inductor quotes an operator's arguments in a comment of one line, so no argument may hold a line break."""
    return _mask_plan_op(*blocks._replace(text=blocks.text.replace("\n", ";")))  # type: ignore[no-any-return]


@torch.library.custom_op(
    "tunekit::plan_blocks",
    mutates_args=(),
    schema="(Tensor[] lists, Tensor[] tensors, Scalar[] numbers, str text, int[] block_size, SymInt[] shape)"
    " -> (Tensor, Tensor)",
    tags=[torch.Tag.cudagraph_unsafe],  # it keeps tensors, which must not lie in a graph's pool
)
def _mask_plan_op(*fields: Any) -> tuple[Tensor, Tensor]:
    """A compiled graph reuses its buffers without counting the writes, and so it may the results."""
    blocks = Blocks(*fields)
    blocks = blocks._replace(text=blocks.text.replace(";", "\n"))
    return _stand_in(blocks), mask_plan_of(blocks, counts_writes=False)[1].clone()


@_mask_plan_op.register_fake
def _(*fields: Any) -> tuple[Tensor, Tensor]:
    blocks = Blocks(*fields)
    return _stand_in(blocks), blocks.lists[0].new_empty(blocks.layout.bytes, dtype=torch.uint8)


def _stand_in(blocks: Blocks) -> Tensor:
    return torch.empty_strided(blocks.shape, (1, 1, 1, 1), dtype=torch.bool, device=blocks.lists[0].device)


def _witness(tensor: Tensor, counts_writes: bool) -> _Witness:
    place = weakref.ref(tensor.untyped_storage()), _view(tensor)
    if counts_writes and not tensor.is_inference():
        return _Witness(*place, writes_to(tensor), None)
    return _Witness(*place, None, tensor.detach().clone())


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _are_unchanged(tensors: Sequence[Tensor], witnesses: Sequence[_Witness], counts_writes: bool) -> bool:
    """Comparing copies takes one synchronisation."""
    comparisons = []
    for tensor, (storage, view, writes, copy) in zip(tensors, witnesses, strict=True):
        if copy is None:
            is_the_same = storage() is tensor.untyped_storage() and view == _view(tensor)
            if not counts_writes or not is_the_same or writes_to(tensor) != writes:
                return False
        elif copy.shape != tensor.shape:
            return False
        else:
            comparisons.append((copy == tensor).all())
    return not comparisons or bool(torch.stack(comparisons).all())
