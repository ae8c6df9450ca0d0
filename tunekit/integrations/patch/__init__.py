"""Taking over PyTorch's SDPA operators. flash_operators.py, flex.py and fast_path.py take over the other interfaces.

`torch.nn.functional.scaled_dot_product_attention` stays the function that it is. What changes are the kernels of the
operators behind it, which PyTorch reaches only after subclasses, bias objects, modes, autocast and tracers have had
their turn. So all of those, and every alias of the function, work as they do without tunekit.

An eager call is served at the composite operator, which still sees a boolean mask, and the calls that SDPA has no fused
kernel for. Tracers and dispatch modes get PyTorch's own composite, so a graph is the same with and without a patch.
Their calls are served when they reach a leaf, the operator of one of SDPA's fused back ends.
"""

from typing import Any

from tunekit.integrations.patch import composite, fast_path, flash_operators, leaves, state
from tunekit.integrations.patch.state import Listener
from tunekit.runtime.torch_private import flex_function

_patches: list["Patch"] = []


class Patch:
    """In force, for all threads, from its creation until `undo()` or the end of its `with` block.

    With a listener, it only tells that of the calls which no other patch serves.
    """

    def __init__(self, listener: Listener | None = None, *, all_interfaces: bool = False) -> None:
        self.listener, self.all_interfaces = listener, all_interfaces
        with state.LOCK:
            state.knows_all_draws |= not _patches
            _patches.append(self)
            _apply_all()

    def undo(self) -> None:
        with state.LOCK:
            if self in _patches:
                _patches.remove(self)
                _apply_all()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """`patch_sdpa`, and the same for `varlen_attn`, `flex_attention`, torch.nn's fast path and flash-attn."""
    return Patch(all_interfaces=True)


def patch_sdpa() -> Patch:
    """Serve calls of `torch.nn.functional.scaled_dot_product_attention` by tunekit's kernels, and the rest as before.

    Call it once for the life of the process, or use it as a context manager. `.undo()` on the result ends it.
    """
    return Patch()


def _flex_attention(
    query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: Any, enable_gqa: Any, return_lse: Any,
    kernel_options: Any, *, return_aux: Any,
) -> Any:  # fmt: skip
    """The code that torch's function gets. That keeps its own defaults."""
    from tunekit.integrations.patch.flex import attend

    return attend(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux)


def _apply_all() -> None:
    state.listeners = tuple(each.listener for each in _patches if each.listener)
    state.serving_all = any(each.all_interfaces for each in _patches)
    if state.serving_all:
        flash_operators.install()
    flex_function.stand_in(_flex_attention if state.serving_all else None)
    for override in fast_path.OVERRIDES:
        override.set(installed=state.serving_all)
    state.serving = len(_patches) > len(state.listeners)
    may_serve = state.serving or state.dropout_may_be_replayed
    composite.OVERRIDE.set(installed=may_serve or bool(state.listeners))
    for leaf in leaves.PATCHED:
        leaf.forward_override.set(installed=may_serve)
