"""The forward pass as an opaque operator of PyTorch, which dispatches when it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunekit.runtime.autograd import gradients, save
from tunekit.runtime.dispatch import serve
from tunekit.runtime.inputs.layout import with_strides
from tunekit.runtime.inputs.operands import Operands, out_dtype, strides_like
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.schema import schema, unflattened
from tunekit.runtime.torch_private.custom_operators import shorten_calls_without_gradients
from tunekit.runtime.torch_private.selective_checkpoints import save_like_flex_attention


@torch.library.custom_op("tunekit::attention", mutates_args=(), schema=schema(results=2))
def attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    """On normalised operands. The LSE is empty unless it is asked for, as it must be where gradients are."""
    given, settings = unflattened(arguments)
    with torch.no_grad():
        result = serve(given, settings)
    out, lse = result if isinstance(result, tuple) else (result, given.q.new_empty(0, dtype=torch.float32))
    return with_strides(out, strides_like(given.q, given.v.shape[-1])), lse.contiguous()


@attention_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    given, settings = unflattened(arguments)
    q, v_dim = given.q, given.v.shape[-1]
    lse_shape = (0,) if not settings.return_lse else (q.shape[1], q.shape[0]) if q.ndim == 3 else q.shape[:3]
    out = q.new_empty_strided((*q.shape[:-1], v_dim), strides_like(q, v_dim), dtype=out_dtype(given))
    return out, q.new_empty(lse_shape, dtype=torch.float32)


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    save(ctx, *unflattened(inputs), *output)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(map(gradients(ctx, d_out, d_lse).get, (*Operands._fields, *Settings._fields)))


attention_op.register_autograd(_differentiate, setup_context=_save)
shorten_calls_without_gradients(attention_op)
save_like_flex_attention(attention_op, lambda arguments: unflattened(arguments)[1].kernels_only)
