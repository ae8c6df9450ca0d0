"""The check before a binary first serves, of functions that no search has been given. It runs in the interpreter."""

import pytest
import torch

from tunekit.kernels.functions.program import register
from tunekit.kernels.registry import supporting
from tunekit.kernels.target import INTERPRETER
from tunekit.problem import Problem
from tunekit.runtime.flex.functions import traced_functions
from tunekit.tuning.check import captured
from tunekit.tuning.check.cases import binary_cases
from tunekit.tuning.workers import first_check

SLOPES, TABLE = torch.rand(4, requires_grad=True), torch.rand(4, 90, requires_grad=True)
DOCUMENTS = torch.arange(90) // 20


def biased(s, b, h, i, j):
    return 20 * torch.tanh(s / 20) + SLOPES[h] * (j - i) / 64 + TABLE[h, i - j]


def same_document(b, h, i, j):
    return DOCUMENTS[i] == DOCUMENTS[j]


@pytest.mark.parametrize("backward", [False, True])
def test_functions_with_captures_are_checked_though_the_cache_holds_none_of_them(backward, monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(first_check, "device_count", lambda: 1)
    monkeypatch.setattr(first_check, "target_at", lambda _: INTERPRETER)
    monkeypatch.setattr(first_check.device, "start", lambda _: None)
    monkeypatch.setattr(first_check, "binary_cases", lambda *given: binary_cases(*given)[:1])
    texts = [each.text for each in traced_functions(biased, same_document, None)]
    score_mod, mask_mod = map(register, texts)
    problem = Problem.of(seq=64, dim=16, backward=backward, mask="blocks", score_mod=score_mod, mask_mod=mask_mod)
    family = supporting(problem.spec, INTERPRETER)[0]
    request = family.name, problem.spec, family.default(problem, INTERPRETER), INTERPRETER, None
    try:
        assert first_check.set_up(problem.spec, INTERPRETER, texts) == ["normal off-tile"]
        assert first_check.fault_of(0, *request) is None
    finally:
        captured.DRAWN.clear()
