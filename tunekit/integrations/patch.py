"""Taking over PyTorch's SDPA operator.

`torch.nn.functional.scaled_dot_product_attention` stays the function that it is. What changes is the kernel of the
operator behind it, which PyTorch reaches only after subclasses, bias objects, modes, autocast and tracers have had
their turn. So all of those, and every alias of the function, work as they do without tunekit.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled
from torch.nn.attention import SDPBackend

from tunekit.errors import TunekitError
from tunekit.kernels.call import ALIGNMENT
from tunekit.runtime import (
    operators,  # noqa: F401 (registers what compiled graphs call)
    routes,
)
from tunekit.runtime.dispatch import count_backward_pass, route_of
from tunekit.runtime.explanation import Tally, by_pytorch, tally_of
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings, accepted
from tunekit.runtime.routes import ROUTES
from tunekit.runtime.torch_private import in_forward_ad, sdpa_operator

Listener = Callable[[Operands, Settings], None]

_lock = threading.Lock()
_patches: list["Patch"] = []
_listeners: tuple[Listener, ...] = ()
_serving = False
_override = sdpa_operator.Override()

_CALLERS_OF_SDPA_ITSELF = frozenset({"tunekit.runtime", "tunekit.tuning.measure"})  # the fallback, and the peers
_ONLY_MATH = tally_of(by_pytorch("SDPA's fused back ends are turned off"))
_UNCLEAR = tally_of(by_pytorch("SDPA's back ends differ on these arguments"))


class Patch:
    """In force, for all threads, from its creation until `undo()` or the end of its `with` block.

    With a listener, it only tells that of the calls which no other patch serves.
    """

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener
        with _lock:
            _patches.append(self)
            self._apply_all()

    def undo(self) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
                self._apply_all()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    @staticmethod
    def _apply_all() -> None:
        global _listeners, _serving
        _listeners = tuple(patch._listener for patch in _patches if patch._listener)
        _serving = len(_patches) > len(_listeners)
        _override.set(_sdpa if _patches else None, changes_graphs=_serving)


def patch_sdpa() -> Patch:
    """Serve calls of `torch.nn.functional.scaled_dot_product_attention` by tunekit's kernels, and the rest as before.

    Call it once for the life of the process, or use it as a context manager. `.undo()` on the result ends it.
    """
    return Patch()


def _sdpa(*args: Any, **kwargs: Any) -> Tensor:
    """The operator's kernel. PyTorch has checked the arguments' types, and leaves out those at their defaults."""
    caller = sys._getframe().f_back
    if caller is not None and caller.f_globals.get("__package__") in _CALLERS_OF_SDPA_ITSELF:
        return _override.original(*args, **kwargs)
    if not _serving:
        out = _override.original(*args, **kwargs)
        for listener in _listeners:
            listener(Operands(*args[:4]), Settings(*args[4:], **kwargs))
        return out
    q, k, v = args[:3]
    if type(q) is not Tensor and sdpa_operator.is_traced(q):
        return _traced(args, kwargs)
    if not (flash_sdp_enabled() or cudnn_sdp_enabled() or mem_efficient_sdp_enabled()):
        return _by_sdpa(_ONLY_MATH, args, kwargs)  # the way to ask for second derivatives

    # A repeated call finds its route under a key of its own, which is quicker to make than `Operands` and `Settings`.
    tensors = args[:4] if len(args) > 3 and args[3] is not None else args[:3]
    key = (q.numel(), k.numel(), len(tensors), args[4:], *kwargs.items()) if type(q) is type(k) is Tensor else ()
    for matches, tally, run in ROUTES.get(key, ()):
        if not matches(*tensors):
            continue
        if not tally.by_kernel:
            return _by_sdpa(tally, args, kwargs)
        if not (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT and not in_forward_ad():
            tally.calls += 1
            return run(*tensors)  # type: ignore[no-any-return]
    return _first_call(key, args, kwargs)


def _first_call(key: routes.Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    given, settings = Operands(*args[:4]), Settings(*args[4:], **kwargs)
    if _is_unclear(given, settings):
        return _by_sdpa(_UNCLEAR, args, kwargs)
    try:
        route, operands = route_of(given, settings)
    except TunekitError:
        return _by_sdpa(_UNCLEAR, args, kwargs)
    matches, tally, run = route
    if not tally.by_kernel:
        out = _by_sdpa(tally, args, kwargs)
    else:
        tally.calls += 1
        out = run(*operands)
        if strides := _strides_of_sdpa(out, args, kwargs):
            out, run = _with_strides(out, strides), partial(_run_and_lay_out, run, strides)
    with routes.LOCK:
        if key and routes.known(given, settings) is route:  # not while recording, nor after a change of table
            routes.keep(key, (matches, tally, run))
    return out


def _run_and_lay_out(run: Callable[..., Tensor], strides: tuple[int, ...], *tensors: Tensor) -> Tensor:
    return _with_strides(run(*tensors), strides)


def _is_unclear(given: Operands, settings: Settings) -> bool:
    """Some of SDPA's back ends refuse these, so only SDPA can say whether the call is valid."""
    return given.mask is not None and (settings.is_causal or given.mask.ndim < 2)


def _by_sdpa(tally: Tally, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    try:
        out = _override.original(*args, **kwargs)
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # such as running out of memory
            raise
        raise TunekitError(str(error)) from error
    tally.calls += 1
    if out.requires_grad:
        count_backward_pass(out, tally)
    return out


def _traced(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A graph of torch.compile gets tunekit's operator. All other graphs, such as exported ones, get PyTorch's."""
    given, settings = Operands(*args[:4]), Settings(*args[4:], **kwargs)
    if not sdpa_operator.is_being_compiled(given.q) or _is_unclear(given, settings):
        return _override.original(*args, **kwargs)

    from tunekit.runtime.compiled import by_operator

    with sdpa_operator.outside_the_graph():
        strides = _override.original(*args, **kwargs).stride()
    out = by_operator(*accepted(given, settings))
    if not isinstance(out, Tensor):
        return _override.original(*args, **kwargs)
    return out if _is_laid_out(out, strides) else _with_strides(out, strides)


def _strides_of_sdpa(out: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """Callers view the output as SDPA lays it out. Its flash and cuDNN back ends follow the query, as kernels do."""
    backend = sdpa_operator.backend_for(*args, **kwargs)
    if backend == SDPBackend.EFFICIENT_ATTENTION and out.ndim == 4:
        _, heads, rows, dim = out.shape
        strides: tuple[int, ...] = (rows * heads * dim, dim, heads * dim, 1)
    elif backend == SDPBackend.MATH:
        strides = tuple(out.shape[axis + 1 :].numel() for axis in range(out.ndim))
    else:
        return None
    return None if _is_laid_out(out, strides) else strides


def _is_laid_out(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    return all(
        size == 1 or ours == theirs for size, ours, theirs in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
