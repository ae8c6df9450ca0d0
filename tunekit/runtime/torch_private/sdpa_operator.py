"""The private names of torch that it takes to stand in for its SDPA operator."""

import contextlib
import sys
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.attention import SDPBackend

from tunekit.runtime.torch_private import in_function_transform

_OPERATOR = "aten::scaled_dot_product_attention"
_ANY_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # one kernel serves all devices, and ignores its keys


class Override:
    """A Python function as the operator's kernel, on all devices and above autograd, as PyTorch's own is."""

    def __init__(self) -> None:
        kernel: Any = torch.library.get_kernel(_OPERATOR, "CPU")
        self.original: Callable[..., Tensor] = partial(kernel.call_boxed, _ANY_KEYS)
        self._library: torch.library.Library | None = None
        self._recent_kernels: deque[object] = deque(maxlen=256)  # another thread may be about to enter one
        self._cache_was_on: bool | None = None
        self._last_frame: object = None

    def set(self, function: Callable[..., Tensor] | None, changes_graphs: bool) -> None:
        if function is not None and self._library is None:
            self._register(function)
        elif function is None and self._library is not None:
            self._library._destroy()
            self._library = None

        # torch.compile's caches do not know of the change. That on disk, of traced graphs, is off while it lasts.
        if changes_graphs and self._cache_was_on is None:
            self._cache_was_on = autograd_config.enable_autograd_cache
            autograd_config.enable_autograd_cache = False
            self._forget_frames_compiled_since()
        elif not changes_graphs and self._cache_was_on is not None:
            autograd_config.enable_autograd_cache = self._cache_was_on
            self._cache_was_on = None
            self._last_frame = next(reversed(_compiled_frames()), None)

    def _register(self, function: Callable[..., Tensor]) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        # PyTorch warns of the first override in a process.
        with contextlib.nullcontext() if self._recent_kernels else warnings.catch_warnings(action="ignore"):
            self._library.impl(_OPERATOR, function, "CompositeImplicitAutograd")
        self._recent_kernels.append(torch.library.get_kernel(_OPERATOR, "CPU"))

    def _forget_frames_compiled_since(self) -> None:
        """A function that was first compiled outside a patch is compiled once more."""
        for reference in reversed(_compiled_frames()):
            if reference is self._last_frame:
                break
            if code := reference():
                torch._C._dynamo.eval_frame.reset_code(code)


def _compiled_frames() -> list[Any]:
    dynamo = sys.modules.get("torch._dynamo.convert_frame")
    return dynamo.input_codes.seen if dynamo else []


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def is_being_compiled(tensor: Tensor) -> bool:
    """Whether torch.compile is writing the graph that it will run, and no cache will hand that to another process."""
    if not isinstance(tensor, FunctionalTensor) or torch.compiler.is_exporting():
        return False
    if in_function_transform():
        return False
    return CompileContext.try_get() is not None and not autograd_config.enable_autograd_cache


def outside_the_graph() -> contextlib.AbstractContextManager[Any]:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def backend_for(*args: Any, **kwargs: Any) -> SDPBackend | None:
    """The back end that SDPA would take for these arguments; None if all that fit are turned off."""
    try:
        return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))
    except RuntimeError:
        return None
