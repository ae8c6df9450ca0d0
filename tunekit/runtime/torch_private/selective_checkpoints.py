"""Letting a selective checkpoint's policy know one of our operators by the name of torch's `flex_attention`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention
from torch.utils.checkpoint import CheckpointPolicy, _CachedTorchDispatchMode, _CachingTorchDispatchMode

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def save_like_flex_attention(operator: Any, stands_for_it: Callable[[Sequence[Any]], bool]) -> None:
    """`stands_for_it` takes the operator's arguments, which begin with Q, K and V as torch's do."""

    def dispatch(mode: Any, function: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        policy = getattr(mode, "policy_fn", None)  # torch 2.14 does not ask again when it recomputes
        if policy is None or not stands_for_it(args):
            return mode.__torch_dispatch__(function, types, args, kwargs)
        mode.policy_fn = partial(_by_either_name, policy)
        try:
            return mode.__torch_dispatch__(function, types, args, kwargs)
        finally:
            mode.policy_fn = policy

    for mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(operator, mode, dispatch)


def _by_either_name(policy: Callable[..., Any], context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    answer = policy(context, operator, *args, **kwargs)
    return answer if answer in _SAVING else policy(context, flex_attention, *args, **kwargs)
