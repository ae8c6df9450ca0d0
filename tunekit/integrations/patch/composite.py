"""The kernel of SDPA's composite operator, which serves eager calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from tunekit.errors import TunekitError
from tunekit.integrations.patch import saving, state
from tunekit.runtime import routes
from tunekit.runtime.dispatch import count_backward_pass, route_of
from tunekit.runtime.eligibility import needs_gradients
from tunekit.runtime.explanation import Tally, by_pytorch, tally_of
from tunekit.runtime.inputs.invariance import NotInvariantError, refuse_if_invariant
from tunekit.runtime.inputs.layout import PLAIN_TYPES, with_strides
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.torch_private import in_dispatch_mode, sdpa_operator
from tunekit.runtime.torch_private.sdpa_leaves import CUDNN, EFFICIENT, TensorStrides, strides_in_order
from tunekit.runtime.torch_private.sdpa_operator import COMPOSITE, UNPATCHED, Override, backend_switches, unpatched

UNCLEAR = "SDPA's back ends differ on these arguments"
_ONLY_MATH = "SDPA's fused back ends are turned off"


def _sdpa(*args: Any, **kwargs: Any) -> Any:
    if UNPATCHED.get():
        return OVERRIDE.original(*args, **kwargs)
    has_dropout = len(args) > 4 and args[4]
    if has_dropout or not state.serving:
        if in_dispatch_mode():  # PyTorch's composite calls a leaf, which is served once its tensors are plain
            return OVERRIDE.original(*args, **kwargs)
        if not (has_dropout and state.serves_dropout(args[0].device, wanted=state.serving)):
            return _overheard(args, kwargs)

    # The route is filed under the arguments as they come, which is quicker than making `Settings` of them.
    tensors = args[:4]
    signature = (backend_switches(), args[4:], *kwargs.items())
    route = routes.known(tensors, signature)
    if route is None:
        return _first_call(signature, args, kwargs)
    _, tally, run = route
    if not tally.by_kernel:
        return _by_sdpa(tally, args, kwargs)
    tally.calls += 1
    return run(*tensors)


OVERRIDE = Override("scaled_dot_product_attention", COMPOSITE, _sdpa)


def is_unclear(mask: Tensor | None, is_causal: bool) -> bool:
    """Some of SDPA's back ends refuse these, so only SDPA can say whether the call is valid."""
    return mask is not None and (is_causal or mask.ndim < 2)


def left_to_sdpa(reason: str) -> Tally:
    """The tally of a call that the runtime is not asked about."""
    refuse_if_invariant(reason)
    return tally_of(by_pytorch(reason))


def _first_call(signature: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    has_subclass = any(tensor is not None and type(tensor) not in PLAIN_TYPES for tensor in args[:4])
    if has_subclass or in_dispatch_mode():  # the tracers of torch.compile and torch.export are such modes
        return OVERRIDE.original(*args, **kwargs)  # type: ignore[no-any-return]
    given, settings = Operands(*args[:4]), Settings(*args[4:], **kwargs)._replace(is_patched=True)
    if sdpa_operator.only_math_is_allowed():  # the way to ask for second derivatives
        return _by_sdpa(left_to_sdpa(_ONLY_MATH), args, kwargs)
    if is_unclear(given.mask, settings.is_causal):
        return _by_sdpa(left_to_sdpa(UNCLEAR), args, kwargs)
    try:
        route, operands = route_of(given, settings)
    except NotInvariantError:
        raise
    except TunekitError:
        return _by_sdpa(left_to_sdpa(UNCLEAR), args, kwargs)

    matches, tally, run = route
    if not tally.by_kernel:
        out = _by_sdpa(tally, args, kwargs)
    elif (backend := sdpa_operator.backend_for(*args, **kwargs)) is None:
        return _by_sdpa(left_to_sdpa(UNCLEAR), args, kwargs)  # which says why no back end fits
    else:
        tally.calls += 1
        if needs_gradients(given):
            run = _saving_like_sdpa(run, backend, given.mask, settings)
        out = run(*operands)
        strides = _strides_of_sdpa(backend, given.q, out)
        if out.stride() != strides:
            out, run = with_strides(out, strides), partial(_run_and_lay_out, run, strides)
    with routes.LOCK:
        if routes.known(given, settings) is route:  # not while recording, nor after a change of table
            routes.remember(args[:4], signature, (matches, tally, run))
    return out


def _saving_like_sdpa(run: routes.Run, backend: SDPBackend, mask: Tensor | None, settings: Settings) -> routes.Run:
    if backend == SDPBackend.MATH:
        return partial(saving.like_the_math_backend, settings)
    if mask is not None and mask.dtype == torch.bool:
        return partial(saving.with_a_copy_of_the_mask, settings)
    return run


def _run_and_lay_out(run: Callable[..., Tensor], strides: TensorStrides, *tensors: Tensor) -> Tensor:
    return with_strides(run(*tensors), strides)


def _strides_of_sdpa(backend: SDPBackend, q: Tensor, out: Tensor) -> TensorStrides:
    """Callers view the output as SDPA lays it out. Ours stay along the axes of size 1, where no view can tell."""
    dim = out.shape[-1]
    if backend == SDPBackend.MATH or q.shape[:-1] != out.shape[:-1]:
        strides = strides_in_order(out.shape, range(out.ndim))
    elif backend == SDPBackend.EFFICIENT_ATTENTION:
        strides = EFFICIENT.out_strides(q, dim)
    elif q.is_cuda and dim % 8:  # the flash back end pads the head, and returns a slice
        strides = pad(q.detach(), (0, -dim % 8)).stride()
    else:
        strides = CUDNN.out_strides(q, dim)
    axes = zip(out.shape, out.stride(), strides, strict=True)
    return tuple(ours if size == 1 else theirs for size, ours, theirs in axes)


def _by_sdpa(tally: Tally, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    out: Tensor = unpatched(OVERRIDE.original, *args, **kwargs)
    tally.calls += 1
    if out.requires_grad:
        count_backward_pass(out, tally)
    return out


def _overheard(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    out: Tensor = unpatched(OVERRIDE.original, *args, **kwargs)
    for listener in state.listeners:
        listener(Operands(*args[:4]), Settings(*args[4:], **kwargs))
    return out
