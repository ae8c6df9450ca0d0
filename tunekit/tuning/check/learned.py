"""The gradients of the tensors that a score_mod learns, by autograd through its steps."""

import torch
from torch import Tensor

from tunekit.kernels.functions.learned import learned_elements
from tunekit.runtime.backward import learned_tensors
from tunekit.tuning.check.captured import function_of
from tunekit.tuning.check.reference import Formula
from tunekit.tuning.check.rows import Rows


def learned_size(formula: Formula) -> int:
    return learned_elements(formula.settings.score_mod, formula.settings.numbers)


def learned_gradient(formula: Formula, rows: Rows, scores: Tensor, d_modified: Tensor) -> Tensor:
    """What these rows add to `d_learned`. Hidden scores are left out, as their derivatives may be anything."""
    visible = d_modified != 0
    places = [*[index[..., None] for index in rows], formula.key]
    arguments = [values.expand_as(scores)[visible] for values in (scores, *places)]
    learned = learned_tensors(formula.operands, formula.settings)
    leaves = {name: x.detach().to(scores.dtype).requires_grad_() for name, x in learned.items()}
    function = function_of(formula.operands._replace(**leaves), formula.settings)
    assert function is not None
    with torch.enable_grad():
        total = (function(*arguments) * d_modified[visible]).sum().requires_grad_()
        gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
