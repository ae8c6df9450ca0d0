"""flash-attn's package on tunekit's kernels, with FlashAttention-2's positional arguments. See docs/serving.md."""

from .flash_attn_interface import *  # noqa: F403
from .flash_attn_interface import __all__ as __all__
