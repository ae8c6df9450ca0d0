"""An autotuner for flash-attention kernels. The names in `__all__` are public; each is imported when first used."""

import importlib
from typing import TYPE_CHECKING

from tunekit.errors import TunekitError
from tunekit.version import __version__

__all__ = [
    "Entry",
    "Table",
    "TunekitError",
    "__version__",
    "attention",
    "attention_paged",
    "attention_varlen",
    "explain",
    "flex_attention",
    "load_results",
    "load_study",
    "load_table",
    "patch",
    "patch_sdpa",
    "record",
    "register_transformers",
    "search",
    "stats",
    "use_table",
    "warmup",
]

# No module directly in this package may have one of these names: importing it would replace the function.
_HOMES = {
    "api": ("load_results", "load_study", "search"),
    "runtime.attention": ("attention", "attention_paged", "attention_varlen", "explain"),
    "runtime.explanation": ("stats",),
    "runtime.flex.entry": ("flex_attention",),
    "runtime.warmup": ("warmup",),
    "runtime.policy": ("use_table",),
    "integrations.huggingface.backend": ("register_transformers",),
    "integrations.patch": ("patch", "patch_sdpa"),
    "integrations.record": ("record",),
    "table": ("Entry", "Table", "load_table"),
}

if TYPE_CHECKING:
    from tunekit.api import load_results, load_study, search
    from tunekit.integrations.huggingface.backend import register_transformers
    from tunekit.integrations.patch import patch, patch_sdpa
    from tunekit.integrations.record import record
    from tunekit.runtime.attention import attention, attention_paged, attention_varlen, explain
    from tunekit.runtime.explanation import stats
    from tunekit.runtime.flex.entry import flex_attention
    from tunekit.runtime.policy import use_table
    from tunekit.runtime.warmup import warmup
    from tunekit.table import Entry, Table, load_table
else:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"tunekit.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'tunekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
