"""Internal: putting another function in the place of PyTorch's SDPA."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch.nn import functional

from tunekit.runtime.attention import attention

_NAME = "scaled_dot_product_attention"


class Patch:
    """In force, for all threads, from its creation until `undo()` or the end of its `with` block."""

    def __init__(self, replacement: Callable[..., Any]) -> None:
        self._previous, self._replacement = getattr(functional, _NAME), replacement
        self._in_force = True
        self._by_choice = {name for name, _ in _holders(replacement)}  # these keep it afterwards
        for _, namespace in _holders(self._previous):
            namespace[_NAME] = replacement

    def undo(self) -> None:
        if self._in_force:
            self._in_force = False
            for name, namespace in _holders(self._replacement):
                if name not in self._by_choice:
                    namespace[_NAME] = self._previous

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_sdpa() -> Patch:
    """Send calls of `torch.nn.functional.scaled_dot_product_attention` to `tunekit.attention`.

    Call it once for the life of the process, or use it as a context manager. `.undo()` on the result ends it.
    """
    return Patch(attention)


def _holders(function: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of `torch.nn.functional` and the modules outside PyTorch, those that hold the function under SDPA's name."""
    for name, module in list(sys.modules.items()):
        eligible = module is functional or name.partition(".")[0] != "torch"
        if eligible and issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")  # wakes no lazy module
            if namespace.get(_NAME) is function:
                yield name, namespace
