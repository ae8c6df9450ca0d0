"""flash-attn's functions on tunekit's kernels, with FlashAttention-2's positional arguments. See docs/serving.md."""

from tunekit.integrations.flash_attn.functions import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
