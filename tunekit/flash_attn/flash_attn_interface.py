"""The module in which flash-attn defines its functions. Many programs import them from here."""

from tunekit.integrations.flash_attn.functions import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tunekit.integrations.flash_attn.stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
