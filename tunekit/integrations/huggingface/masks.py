"""transformers' masks as arguments of `attention`.

A model asks for its mask once a forward pass and hands it to each layer. Every model can work with the mask of eager
attention: 0 where a key is seen and the dtype's lowest number elsewhere. So that is what it gets, but unwritten, with
the arguments that say the same. The mask is written only if the model itself computes with it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.runtime import torch_private
from tunekit.runtime.eligibility import is_exporting, may_read_on_host
from tunekit.runtime.inputs.mask_plan import plan_in_torch

# Those of `attention`, with "mask_plan" beside a full mask; or `attention_varlen`'s pairs "offsets" and "longest".
Keywords = dict[str, Any]
aten = torch.ops.aten
torch.compiler.allow_in_graph(torch_private.write_count)
_is_exporting = torch.compiler.assume_constant_result(is_exporting)


class LazyMask(Tensor):
    """Eager attention's mask, with no memory until an operator reads it."""

    arguments: Keywords
    write: Callable[[], Tensor]
    written: Tensor | None
    by_positions: Keywords | None = None  # `arguments` within the documents that the first layer has found
    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def of(shape: Any, dtype: torch.dtype, device: Any, arguments: Keywords, write: Callable[[], Tensor]) -> Tensor:
        mask: LazyMask = torch_private.tensor_without_memory(LazyMask, shape, dtype, device)
        mask.arguments, mask.write, mask.written = arguments, write, None
        return mask

    def dense(self) -> Tensor:
        if self.written is None:
            self.written = self.write().contiguous()
        return self.written

    def dim(self) -> int:  # torch.compile follows only Python methods on a mask that was made outside the graph
        return 4

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        mask, kwargs = args[0], kwargs or {}
        if isinstance(mask, LazyMask) and mask.written is None and func in _COPIES:
            # Models split over GPUs, mixed-precision wrappers and checkpoints copy every input of a layer.
            dtype, device = kwargs.get("dtype") or mask.dtype, kwargs.get("device") or mask.device
            if dtype.is_floating_point:
                moved = torch_private.map_instances(Tensor, lambda tensor: tensor.to(device), mask.arguments)
                return LazyMask.of(mask.shape, dtype, device, moved, lambda: mask.write().to(device, dtype))
        args, kwargs = torch_private.map_instances(LazyMask, LazyMask.dense, (args, kwargs))
        return func(*args, **kwargs)


_COPIES = (aten._to_copy.default, aten.clone.default, aten.detach.default)


class MaskRule(NamedTuple):
    """What a mask function of transformers says, apart from padding."""

    causal: bool
    window: tuple[int, int] | None = None
    documents: Tensor | None = None  # (batch, length): the number of each token's document, where several share a row


def make_mask(**request: Any) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`.

    A layer that gets None goes by its `is_causal` flag, which some models set wrongly. So None is returned only where
    every key is seen and the model has given no padding mask.
    """
    masks = sys.modules["transformers.masking_utils"]  # torch.compile cannot trace an import from a lazy package
    if _needs_boolean_mask(type(request.get("config")).__name__):
        return masks.sdpa_mask(**request)  # type: ignore[no-any-return]
    if not torch.compiler.is_compiling() and torch.jit.is_tracing():  # type: ignore[attr-defined]
        return masks.eager_mask(**request)  # type: ignore[no-any-return]
    rule = _rule_of(request.get("mask_function", masks.causal_mask_function), request, masks)
    arguments = None if rule is None else _arguments(rule, request)
    hides_nothing = arguments is not None and not arguments
    if hides_nothing and request.get("allow_is_bidirectional_skip") and request.get("attention_mask") is None:
        return None

    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    dtype, device = request.get("dtype", torch.float32), request.get("device", "cpu")
    unskipped = request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if isinstance(offset := request.get("q_offset"), Tensor):  # a static cache counts it up in place
        unskipped["q_offset"] = offset.clone()
    if arguments is None:
        visible = masks.sdpa_mask(**unskipped)
        arguments, write = full_mask(visible), partial(_additive, visible, dtype)
    else:
        write = partial(masks.eager_mask, **unskipped)
    if not torch.compiler.is_compiling():
        return LazyMask.of(shape, dtype, device, arguments, write)
    mask: Any = write()  # the compiler drops its operators if nothing reads it
    mask.tunekit_arguments, mask.tunekit_writes = arguments, _writes_to(mask)
    return mask  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_boolean_mask(config_name: str) -> bool:
    """Gemma 4's audio encoder reads eager's mask inverted, in the releases in which it claims to support "sdpa"."""
    return config_name == "Gemma4AudioConfig" and bool(sys.modules["transformers"].Gemma4AudioModel._supports_sdpa)


def full_mask(visible: Tensor) -> Keywords:
    """In a compiled graph, with its plan: there that is one fused pass, which spares each layer its own."""
    if not torch.compiler.is_dynamo_compiling() or _is_exporting():
        return {"attn_mask": visible}
    visible = visible.contiguous()  # a plan covers the axes whose strides are not 0
    return {"attn_mask": visible, "mask_plan": plan_in_torch(visible)}


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def arguments_of(mask: Tensor, query: Tensor, key: Tensor) -> Keywords:
    """What the mask stands for, unless the model has changed it or uses it with other sizes: then the mask itself."""
    fits = tuple(mask.shape) == (query.shape[0], 1, query.shape[2], key.shape[2])
    if isinstance(mask, LazyMask):
        if mask.written is None and (fits or not mask.arguments):  # one that hides nothing stands for None
            return mask.arguments
        mask = mask.dense()
    elif fits and hasattr(mask, "tunekit_arguments") and mask.tunekit_writes == _writes_to(mask):  # type: ignore[attr-defined]
        return mask.tunekit_arguments  # type: ignore[no-any-return]
    if mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    return {"attn_mask": mask}


def _writes_to(mask: Tensor) -> int:
    return torch_private.write_count(mask).shape[0]


def as_tensor(mask: Tensor) -> Tensor:
    return mask.dense() if isinstance(mask, LazyMask) else mask


def _window_by_request(request: dict[str, Any]) -> MaskRule | None:
    """torch.compile cannot look into a closure. But transformers allows a skip only where it has added no overlay."""
    size, config = request.get("local_size"), request.get("config")
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    if request.get("allow_is_bidirectional_skip"):
        return MaskRule(False, (size, size))
    if request.get("allow_is_causal_skip") and size != getattr(config, "attention_chunk_size", None):
        return MaskRule(True, (size - 1, 0))
    return None


def _rule_of(function: Any, request: dict[str, Any], masks: Any) -> MaskRule | None:
    """Reads the closures that transformers composes. Any that is not known here gives None."""
    if function is masks.causal_mask_function or function is masks.bidirectional_mask_function:
        return MaskRule(causal=function is masks.causal_mask_function)
    if torch.compiler.is_dynamo_compiling():
        return _window_by_request(request)
    maker, captured = _closure(function, masks)
    if maker != "and_masks" or len(captured["mask_functions"]) != 2:
        return None
    first, second = captured["mask_functions"]
    (first_maker, in_first), (second_maker, in_second) = _closure(first, masks), _closure(second, masks)
    if first_maker == "sliding_window_overlay" and second is masks.causal_mask_function:
        return MaskRule(True, (in_first["sliding_window"] - 1, 0)) if in_first["sliding_window"] > 0 else None
    if first_maker == "sliding_window_bidirectional_overlay" and second is masks.bidirectional_mask_function:
        return MaskRule(False, (in_first["sliding_window"],) * 2) if in_first["sliding_window"] >= 0 else None
    if second_maker != "packed_sequence_mask_function":
        return None
    if first_maker == "remap_positions_for_packed_sequence":  # it leaves distances within a document as they are
        first = in_first["mask_function"]
    rule = _rule_of(first, request, masks)
    if rule is None or rule.documents is not None:
        return None
    return rule._replace(documents=in_second["packed_sequence_mask"])


def _closure(function: Any, masks: Any) -> tuple[str | None, dict[str, Any]]:
    """The function of transformers that made this one, and the values that it captured."""
    if getattr(function, "__module__", None) != masks.__name__ or not getattr(function, "__closure__", None):
        return None, {}
    values = (cell.cell_contents for cell in function.__closure__)
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, values, strict=True))


def _arguments(rule: MaskRule, request: dict[str, Any]) -> Keywords | None:
    """None where only a full mask says it."""
    batch, queries, keys = request["batch_size"], request["q_length"], request["kv_length"]
    device, padding = request.get("device", "cpu"), request.get("attention_mask")
    first_key = request.get("kv_offset", 0)
    first_query = request.get("q_offset", 0) - first_key  # its position among the keys
    on_host = not isinstance(first_query, Tensor)
    if isinstance(first_key, Tensor) or (padding is not None and (padding.ndim != 2 or padding.shape[0] != batch)):
        return None

    arguments: Keywords = {}
    if rule.window is not None and not (rule.window[0] >= keys - 1 and rule.window[0] >= queries - 1):
        arguments["window_size"] = rule.window
    if rule.causal and queries > 1:
        arguments["is_causal"] = True
    in_use = first_query + queries if rule.causal else keys  # a static cache has more slots
    self_attention = on_host and first_query == 0 and queries == keys
    if not rule.causal and rule.window is not None and not self_attention:
        return None
    if on_host and not 0 < in_use <= keys:
        return None
    if arguments and not self_attention:
        arguments["align"] = "bottom_right"
    if isinstance(in_use, Tensor) or in_use != keys:
        arguments["kv_lengths"] = (torch.zeros(batch, dtype=torch.int32, device=device) + in_use).int()

    may_read = may_read_on_host(device)
    if rule.documents is not None:
        packable = self_attention and padding is None and may_read and rule.documents.shape == (batch, keys)
        return as_packed(arguments, rule.documents) if packable else None
    if padding is None:
        return arguments
    real = padding[:, first_key : first_key + keys].bool()
    if real.shape[1] < keys:
        real = torch.nn.functional.pad(real, (0, keys - real.shape[1]))
    # Tokenizers pass a mask even where nothing is padded. Look at it where transformers' "sdpa" does.
    if may_read and (request.get("allow_is_causal_skip", True) or request.get("allow_is_bidirectional_skip")):
        if _all_real(real, in_use):
            return arguments
        if self_attention or not rule.causal:
            padded_on_the_right = (real[:, 1:] <= real[:, :-1]).all()
            if padded_on_the_right:
                return arguments | {"kv_lengths": real.sum(1, dtype=torch.int32)}
    return arguments | {"attn_mask": real[:, None, None, :]}


def _all_real(real: Tensor, in_use: Tensor | int) -> bool:
    if isinstance(in_use, Tensor) or in_use < real.shape[1]:
        real = real | (torch.arange(real.shape[1], device=real.device) >= in_use)
    return bool(real.all())


def as_packed(arguments: Keywords, documents: Tensor) -> Keywords | None:
    """The batch's rows, end to end, as one packed tensor."""
    steps = documents.diff(prepend=documents[:, :1] - 1).cpu()
    if (steps < 0).any():  # a document may then come in several pieces
        return None
    starts = steps.flatten().nonzero()[:, 0]
    offsets = torch.cat([starts, torch.tensor([steps.numel()], device="cpu")]).int()
    on_device, longest = offsets.to(documents.device), int(offsets.diff().max())
    return arguments | {"offsets": (on_device, on_device), "longest": (longest, longest)}
