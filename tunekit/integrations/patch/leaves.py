"""The kernels of SDPA's leaves, which serve compiled graphs, dispatch modes and tensor subclasses.

A leaf runs below autograd, and its two passes are two operators. The forward one marks its results. So the backward
one can tell whose they are, whether or not a patch is still in force.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tunekit.errors import TunekitError
from tunekit.integrations.patch import state
from tunekit.integrations.patch.composite import UNCLEAR, is_unclear, left_to_sdpa
from tunekit.runtime import routes
from tunekit.runtime.backward import serve_backward
from tunekit.runtime.dispatch import route_of, serve
from tunekit.runtime.explanation import Tally
from tunekit.runtime.inputs.invariance import NotInvariantError
from tunekit.runtime.inputs.layout import with_strides
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings, autocast_dtype
from tunekit.runtime.torch_private.sdpa_leaves import LEAVES, BackwardCall, ForwardCall, Leaf, mask_gradient_strides
from tunekit.runtime.torch_private.sdpa_operator import UNPATCHED, Override, unpatched


class PatchedLeaf:
    def __init__(self, leaf: Leaf, key: str) -> None:
        self._leaf = leaf
        self.forward_override = Override(leaf.operator, key, self._forward)
        self.backward_override = Override(f"{leaf.operator}_backward", key, self._backward)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if not UNPATCHED.get():
            call = self._leaf.forward_call(*args, **kwargs)
            tally = self._tally_of(call)
            if tally is not None and tally.by_kernel:
                return self._forward_by_kernel(call)
            if tally is not None:
                tally.calls += 1
        return self.forward_override.original(*args, **kwargs)

    def _tally_of(self, call: ForwardCall) -> Tally | None:
        """That of what serves the call; None if it is not made under a patch."""
        serving = state.serves_dropout(call.q.device, state.serving) if call.dropout_p else state.serving
        if not serving:
            return None
        if call.is_causal and not self._leaf.aligns_top_left(call):
            return left_to_sdpa(UNCLEAR)
        return _eager_tally(call)

    def _forward_by_kernel(self, call: ForwardCall) -> Any:
        leaf, q = self._leaf, call.q
        operands, settings = _arguments(call)
        strides = leaf.out_strides(q, call.v.shape[3])
        if call.dropout_p:
            seed = torch.randint(2**62, leaf.seed_shape, device=q.device)
            operands = operands._replace(dropout_seed=_two_words(seed))
        else:
            seed = q.new_empty(leaf.seed_shape, dtype=torch.int64)
        saves = call.trains is not False
        if saves and not self.backward_override.is_installed:
            with state.LOCK:
                self.backward_override.set(installed=True)  # for good: no one can tell when the last such pass comes
        with torch.no_grad():
            # The recorder has heard of the call when it was decided who serves it.
            result = unpatched(serve, operands, settings._replace(return_lse=saves or call.dropout_p > 0))
            out, lse = result if isinstance(result, tuple) else (result, None)
            return leaf.results(call, with_strides(out, strides), lse if saves else None, seed)

    def _backward(self, *args: Any, **kwargs: Any) -> Any:
        call = self._leaf.backward_call(*args, **kwargs)
        if not call.is_marked or not call.lse.numel():  # SDPA may ask for no LSE where only the bias is learned
            return self.backward_override.original(*args, **kwargs)
        if call.forward.dropout_p:
            return self._backward_by_kernel(call)
        forward = call.forward
        if call.mask_needs_gradient and forward.mask is not None:
            forward = forward._replace(mask=forward.mask.detach().requires_grad_())
        tally = unpatched(_eager_tally, forward)
        if tally.by_kernel:
            return self._backward_by_kernel(call)

        tally.calls += 1
        if call.forward.mask is not None:  # PyTorch's kernels turn the LSE of a row that sees no key into NaN
            finite = call.lse.detach().clone().masked_fill_(call.lse == -math.inf, 0)
            args = tuple(finite if argument is call.lse else argument for argument in args)
        return self.backward_override.original(*args, **kwargs)

    def _backward_by_kernel(self, call: BackwardCall) -> tuple[Tensor | None, ...]:
        leaf = self._leaf
        operands, settings = _arguments(call.forward)
        strides = [leaf.gradient_strides(tensor) for tensor in operands[:3]]
        if call.mask_needs_gradient and operands.mask is not None:
            settings = settings._replace(mask_gradient=True)
            strides.append(mask_gradient_strides(operands.mask))
        with torch.no_grad():
            lse = leaf.plain_lse(call.lse, operands.q.shape[2]).contiguous()
            operands = operands._replace(saved_out=call.out, saved_lse=lse, d_out=call.d_out)
            if call.seed is not None and settings.dropout_p:
                operands = operands._replace(dropout_seed=_two_words(call.seed))
            gradients = tuple(map(with_strides, serve_backward(operands, settings), strides))
        return (*gradients, None) if leaf.differentiates_masks and not call.mask_needs_gradient else gradients


PATCHED = [PatchedLeaf(leaf, leaf.key) for leaf in LEAVES]


def _is_plain(call: ForwardCall) -> bool:
    """Whether SDPA could have made this call. Others may call a leaf too, and it neither broadcasts nor casts."""
    q, k, v, mask = call[:4]
    if call.wants_weights or is_unclear(mask, call.is_causal) or (mask is not None and mask.dtype != q.dtype):
        return False
    if not q.ndim == k.ndim == v.ndim == 4 or q.shape[0] != k.shape[0] or k.shape[:2] != v.shape[:2]:
        return False
    return autocast_dtype(q.device.type) in (None, q.dtype)


def _eager_tally(call: ForwardCall) -> Tally:
    """That of the eager call which this one stands for, so that the table decides as it does there."""
    tensors, signature = call[:4], (ForwardCall, *call[4:])
    if route := routes.known(tensors, signature):
        return route[1]
    if not _is_plain(call):
        return left_to_sdpa(UNCLEAR)

    operands, settings = _arguments(call)
    trains = (bool(call.trains) or call.dropout_p > 0) and not call.q.is_inference()
    if trains:
        operands = operands._replace(q=call.q.detach().requires_grad_())
    matches = routes.guard(tensors)
    with torch.set_grad_enabled(trains or torch.is_grad_enabled()):
        try:
            route, _ = route_of(operands, settings)
        except NotInvariantError:
            raise
        except TunekitError:
            return left_to_sdpa(UNCLEAR)
        _, tally, run = route
        with routes.LOCK:
            if routes.known(operands, settings) is route:  # not while recording, nor after a change of table
                routes.remember(tensors, signature, (matches, tally, run))
    return tally


def _arguments(call: ForwardCall) -> tuple[Operands, Settings]:
    mask = call.mask
    if mask is not None and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    settings = Settings(call.dropout_p, call.is_causal, call.scale, enable_gqa=True, is_patched=True)
    return Operands(call.q, call.k, call.v, mask), settings


def _two_words(seed: Tensor) -> Tensor:
    """Kernels take 32 bits of each."""
    return seed.reshape(-1).view(torch.int32)[:2].long()
