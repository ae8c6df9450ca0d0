"""flash-attn's package on tunekit's kernels, with FlashAttention-2's positional arguments. See docs/serving.md."""

from .flash_attn_interface import *  # noqa: F403
from .flash_attn_interface import __all__ as __all__

__version__ = "2.8.3"  # of the release whose interface this is. Programs choose their arguments by it
