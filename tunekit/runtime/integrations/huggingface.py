"""Internal: tunekit as an attention implementation of Hugging Face transformers.

A model asks one registry for its mask and hands that to the other's function in each layer. The mask alone decides
which keys are seen, as in the eager implementation, so ours says what it stands for instead of being filled in.
"""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tunekit.errors import TunekitError
from tunekit.runtime.attention import attention

NAME = "tunekit"
_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices", "cache")


def register_transformers() -> None:
    """Let transformers models take `attn_implementation="tunekit"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError:
        raise TunekitError('transformers is not installed: in the checkout, run pip install ".[hf]"') from None
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without it, models drop their masks


class Pattern(Tensor):
    """A boolean mask held as arguments of `attention`. It is filled in only if the model computes with it."""

    arguments: dict[str, Any]
    fill: Callable[[], Tensor]
    filled: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: tuple[int, ...], device: Any, arguments: dict[str, Any], fill: Callable[[], Tensor]) -> "Pattern":
        pattern: Pattern = Tensor._make_wrapper_subclass(Pattern, shape, dtype=torch.bool, device=device)
        pattern.arguments, pattern.fill = arguments, fill
        return pattern

    def dense(self) -> Tensor:
        if self.filled is None:
            self.filled = self.fill().contiguous()
        return self.filled

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Pattern, Pattern.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise TunekitError(f'attn_implementation="{NAME}" does not support {name}: use "eager"')
    if attention_mask is None:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True) and _takes_sdpa_masks(type(module).__module__)
        # Where the two alignments agree, pose the problem that a recording under "sdpa" holds.
        queries, keys = query.shape[2], key.shape[2]
        align = "bottom_right" if is_causal and 1 < queries != keys else "top_left"
        arguments: dict[str, Any] = {"is_causal": is_causal and queries > 1, "align": align}
    elif isinstance(attention_mask, Pattern) and _still_holds(attention_mask, query, key):
        arguments = dict(attention_mask.arguments)
    else:
        mask = attention_mask.dense() if isinstance(attention_mask, Pattern) else attention_mask
        arguments = {"attn_mask": mask[..., : key.shape[2]]}
    if position_bias is not None:
        arguments["attn_mask"] = _with_bias(arguments.get("attn_mask"), position_bias)

    sinks = s_aux if sinks is None else sinks
    arguments |= {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "return_lse": sinks is not None}
    out = attention(query, key, value, enable_gqa=True, **arguments)
    if sinks is not None:  # a sink is one more score in each row's softmax, with no value
        out, lse = out
        out = (out * torch.sigmoid(lse - sinks.reshape(-1, 1))[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _still_holds(pattern: Pattern, query: Tensor, key: Tensor) -> bool:
    """Once filled in, it may have been changed in place."""
    return pattern.filled is None and pattern.shape == (query.shape[0], 1, query.shape[2], key.shape[2])


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def make_mask(**request: Any) -> Tensor | None:
    """None for plain causal or full attention, a `Pattern` where arguments express the mask, else transformers' own."""
    masks = sys.modules["transformers.masking_utils"]  # torch.compile cannot trace an import from a lazy package
    home = type(request.get("config")).__module__.replace(".configuration_", ".modeling_")
    filled = request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if not _takes_sdpa_masks(home):
        return masks.eager_mask(**filled)  # type: ignore[no-any-return]

    function = request.get("mask_function", masks.causal_mask_function)
    causal = function is not masks.bidirectional_mask_function
    may_skip = request.get("allow_is_causal_skip", True) if causal else request.get("allow_is_bidirectional_skip")
    arguments = None
    if may_skip and not causal:
        arguments = _arguments(request, causal=False, window=None)
    elif may_skip and (function is masks.causal_mask_function or _is_sliding_window(function, masks)):
        arguments = _arguments(request, causal=True, window=request.get("local_size"))

    if arguments in ({}, {"is_causal": True, "align": "bottom_right"}):
        return None
    if arguments is None or torch.compiler.is_compiling():
        return masks.sdpa_mask(**filled)  # type: ignore[no-any-return]
    if isinstance(offset := request.get("q_offset"), Tensor):  # a static cache counts it up in place
        filled["q_offset"] = offset.clone()
    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    return Pattern.of(shape, request.get("device", "cpu"), arguments, partial(masks.sdpa_mask, **filled))


def _arguments(request: dict[str, Any], causal: bool, window: int | None) -> dict[str, Any]:
    batch, queries, keys = request["batch_size"], request["q_length"], request["kv_length"]
    first_key, device = request.get("kv_offset", 0), request.get("device", "cpu")
    in_use = request.get("q_offset", 0) + queries - first_key if causal else keys  # a static cache has more slots
    whole = not isinstance(in_use, Tensor) and in_use == keys

    arguments: dict[str, Any] = {"is_causal": True, "align": "bottom_right"} if causal else {}
    if window is not None and window < keys:
        arguments["window_size"] = (window - 1, 0)
    if not whole:
        arguments["kv_lengths"] = (torch.zeros(batch, dtype=torch.int32, device=device) + in_use).int()
    if (padding := request.get("attention_mask")) is None:
        return arguments

    real = padding[:, first_key : first_key + keys]
    real = torch.nn.functional.pad(real, (0, keys - real.shape[1]))
    if not (torch.compiler.is_compiling() or (real.is_cuda and torch.cuda.is_current_stream_capturing())):
        # Tokenizers pass a mask even where nothing is padded. Like transformers' "sdpa", look once a forward pass.
        position, lengths = torch.arange(keys, device=real.device), real.sum(1, dtype=torch.int32)
        facts = (real | (position >= in_use)).all(), (real == (position < lengths[:, None])).all()
        unpadded, right_padded = torch.stack(facts).tolist()
        if unpadded:
            return arguments
        if right_padded and whole and (queries == keys or not causal):
            return arguments | {"kv_lengths": lengths, "align": "top_left"}
    return arguments | {"attn_mask": real[:, None, None, :]}


def _is_sliding_window(function: Any, masks: Any) -> bool:
    """Chunked attention and other overlays come as closures too, and differ only in the code inside."""
    if torch.compiler.is_compiling():
        return False
    return bool(_structure(function) == _structure(masks.sliding_window_causal_mask_function(1)))


def _structure(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_structure(item) for item in value]
    cells = getattr(value, "__closure__", None) or ()
    return getattr(value, "__code__", None), [_structure(cell.cell_contents) for cell in cells]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_sdpa_masks(module_name: str) -> bool:
    """Whether the models of this Python module expect boolean and absent masks. The others add theirs to scores."""
    return _declares_sdpa(module_name)


@cache
def _declares_sdpa(module_name: str) -> bool:
    members = vars(sys.modules[module_name]).values() if module_name in sys.modules else ()
    models: list[Any] = [
        m for m in members if isinstance(m, type) and m.__module__ == module_name and hasattr(m, "_supports_sdpa")
    ]
    return not models or any(model._supports_sdpa or model._supports_attention_backend for model in models)
