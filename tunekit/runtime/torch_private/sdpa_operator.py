"""The private names of torch that it takes to stand in for its SDPA operators, and to get past the stand-ins."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_core: Any = torch._C
_ANY_KEYS = _core.DispatchKeySet(_core.DispatchKey.CPU)  # the kernels that are replaced ignore their keys
_recent_kernels: deque[object] = deque(maxlen=1024)  # another thread may be about to enter one that is removed

math_backend = torch.ops.aten._scaled_dot_product_attention_math  # it takes no boolean mask, and gives the weights too

COMPOSITE = "CompositeImplicitAutograd"
UNPATCHED = ContextVar("unpatched", default=False)  # while it is set, a patch passes this thread's calls on


def unpatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with PyTorch's own attention kernels, which then also make the backward pass."""
    token = UNPATCHED.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        UNPATCHED.reset(token)


def sdpa(*args: Any, **kwargs: Any) -> Tensor:
    """SDPA as it is without a patch."""
    function = _core._nn.scaled_dot_product_attention  # the public name may have been replaced
    if torch.compiler.is_dynamo_compiling():
        return function(*args, **kwargs)  # type: ignore[no-any-return]
    return unpatched(function, *args, **kwargs)  # type: ignore[no-any-return]


def _past_the_patch(backend: Callable[..., Any]) -> Callable[..., Any]:
    return backend if torch.compiler.is_dynamo_compiling() else partial(unpatched, backend)


def efficient_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout_p: float, scale: float) -> Tensor:
    """SDPA's memory-efficient back end, as it is without a patch."""
    attend = _past_the_patch(torch.ops.aten._scaled_dot_product_efficient_attention)
    out: Tensor = attend(q, k, v, mask, True, dropout_p, scale=scale)[0]
    return out


def causal_flash_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """SDPA's flash back end, as it is without a patch. Its causality aligns bottom right."""
    attend = _past_the_patch(torch.ops.aten._scaled_dot_product_flash_attention)
    out: Tensor = attend(q, k, v, 0.0, True, scale=scale)[0]
    return out


class Override:
    """A Python function as an aten operator's kernel for one dispatch key. `original` is the kernel that it hides.

    PyTorch checks the types of the function's arguments, and leaves out the last ones that are at their defaults.
    """

    original: Callable[..., Any]

    def __init__(self, operator: str, key: str, function: Callable[..., Any]) -> None:
        self._operator, self._key, self._function = operator, key, function
        self._library: Any = None
        hide_from_dynamo(function)

    @property
    def is_installed(self) -> bool:
        return self._library is not None

    def set(self, installed: bool) -> None:
        if installed and not self.is_installed:
            self._install()
        elif self.is_installed and not installed:
            self._library.reset()
            self._library = None

    def _install(self) -> None:
        self.original = partial(self._kernel().call_boxed, _ANY_KEYS)
        # Not `torch.library`, which allows one override of a kernel: PyTorch's hooks for FlashAttention make another.
        library = _core._dispatch_library("IMPL", "aten", "")
        # PyTorch warns of the first override in a process.
        with contextlib.nullcontext() if _recent_kernels else warnings.catch_warnings(action="ignore"):
            library.impl(self._operator, self._key, self._function, False)
        self._library = library
        _recent_kernels.append(self._kernel())

    def _kernel(self) -> Any:
        return torch.library.get_kernel(f"aten::{self._operator}", "CPU" if self._key == COMPOSITE else self._key)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Or it would trace a kernel that is called from the parts of a compiled function that run eagerly."""
    frames = _core._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


_flash, _cudnn = _core._get_flash_sdp_enabled, _core._get_cudnn_sdp_enabled
_efficient, _math = _core._get_mem_efficient_sdp_enabled, _core._get_math_sdp_enabled
_priorities, _deterministic = _core._get_sdp_priority_order, _core._get_deterministic_algorithms


def backend_switches() -> tuple[object, ...]:
    """All but the arguments that bears on `backend_for`: what `sdpa_kernel` sets, and deterministic mode."""
    return _flash(), _cudnn(), _efficient(), _math(), _deterministic(), *_priorities()


def only_math_is_allowed() -> bool:
    return not (_flash() or _cudnn() or _efficient())


def backend_for(*args: Any, **kwargs: Any) -> SDPBackend | None:
    """The back end that SDPA would take for these arguments; None if all that fit are turned off."""
    try:
        return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))
    except RuntimeError:
        return None


def in_backward_pass() -> bool:
    return bool(_core._current_graph_task_id() != -1)


def saving_is_hooked() -> bool:
    """Whether `saved_tensors_hooks` are in force in this thread."""
    return _core._autograd._top_saved_tensors_default_hooks(True) is not None
