"""transformers' continuous batching, as in `generate_batch`.

It offers its page tables only to flash-attn. Other back ends get each request's K and V gathered and packed.
"""

import functools
import sys
from typing import Any

from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.runtime.attention import attention_varlen


def attend_batched(
    module: Any, query: Tensor, key: Tensor, value: Tensor, others: dict[str, Any], **arguments: Any
) -> Tensor:
    """Takes (1, heads, tokens, dim), and returns (1, tokens, heads, dim)."""
    layer_type = _layer_type(module.config, module.layer_idx)
    if layer_type not in ("full_attention", "sliding_attention"):
        raise TunekitError(f"continuous batching has no cache for layers of {layer_type}: use generate")
    arguments["is_causal"] = True
    if layer_type == "sliding_attention":
        arguments["window_size"] = (module.config.sliding_window - 1, 0)
    if (cache := others.get("cache")) is not None:  # later releases update the cache themselves
        k, v = cache.update(key, value, module.layer_idx, others["read_index"], others["write_index"])
        longest_query, longest_key = others["max_seqlen_q"], others["max_seqlen_k"]
    else:
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
        longest_query, longest_key = others["max_length_q"], others["max_length_k"]
    key_offsets = others["cu_seq_lens_k"]
    if isinstance(key_offsets, dict):
        key_offsets, longest_key = key_offsets[layer_type], longest_key[layer_type]
    q, query_offsets = query[0].transpose(0, 1), others["cu_seq_lens_q"]
    out: Tensor = attention_varlen(q, k, v, query_offsets, key_offsets, longest_query, longest_key, **arguments)
    return out[None]


def _layer_type(config: Any, layer: int) -> str:
    """As the cache has it. A layer's own `sliding_window` is set in some global layers, and missing in local ones."""
    if layer_types := getattr(config, "layer_types", None):
        return str(layer_types[layer])
    return "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"


def _uses_registry(model: Any) -> bool:
    """For its text. transformers tells by the source file, so a subclass from a notebook goes by its ancestor."""
    decoder = model.get_decoder()
    ancestors = type(decoder if hasattr(decoder, "_can_set_attn_implementation") else model).__mro__
    in_a_file: Any = (each for each in ancestors if hasattr(sys.modules.get(each.__module__), "__file__"))
    return bool(next(in_a_file)._can_set_attn_implementation())


@functools.cache
def keep_for_batching(name: str, needs_prefix: bool) -> None:
    """transformers would swap in flash-attn where that is installed, and later releases refuse every other back end.

    It has no hook for this, so the method that chooses is extended. Earlier releases need the prefix "paged|".
    """
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    choose = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if choose is None:
        return

    @functools.wraps(choose)
    def chosen(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            choose(manager, model, *args, **kwargs)
        elif not _uses_registry(model):  # its own attention would mix the requests
            raise TunekitError(f"{type(model).__name__} does not use transformers' attention registry: use generate")
        elif needs_prefix:
            model.set_attn_implementation(f"paged|{name}")
            manager._original_attn_impl = name  # which it restores when it stops

    ContinuousBatchingManager.switch_to_cb_friendly_attn = chosen
