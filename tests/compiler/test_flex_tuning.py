"""A score_mod as a problem: its source, its search and its entry."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import tunekit
from tests.compiler.test_flex_attention import SCORE_MODS, causal
from tests.support.results import run
from tunekit.kernels.build.cache import build
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.tuning.check.captured import flags_of

TABLE = torch.randn(2, 512, generator=torch.Generator().manual_seed(0))


def by_distance(s, b, h, i, j):
    return s + TABLE[h, j - i + 256]


@pytest.mark.parametrize("family", ["cuda_sm90", "cuda_sm90_backward"])
@pytest.mark.parametrize("score_mod", [by_distance, SCORE_MODS["smooth"], SCORE_MODS["negative floor division"]])
def test_hopper_kernels_build(family, score_mod):
    problem = Problem.of(seq=1024, dim=64, mask="bool", backward="backward" in family, **flags_of(score_mod, None))
    family, target = built_in(family), for_arch("sm_90")
    assert build(Variant(family, problem.spec, family.default(problem, target), target)).cubins


def test_render_shows_the_function_as_code(capsys):
    digest = flags_of(SCORE_MODS["softcap"], None)["score_mod"]
    status, source, _ = run(capsys, "render", "--dim", 64, "--arch", "sm_90", "--score-mod", digest)
    assert status == 0
    assert "= tanh(x" in source


def test_a_search_gives_an_entry_that_holds_a_digest_and_serves_the_function(kernel_server, tmp_path):
    device, table = kernel_server.device, TABLE.to(kernel_server.device)
    functions = {"score_mod": lambda s, b, h, i, j: s + table[h, j - i + 256]}
    functions["block_mask"] = create_block_mask(causal, None, None, 48, 48, device)
    devices = "cpu" if device == "cpu" else None
    trials = tunekit.search(**functions, batch=1, heads=2, dim=64, trials=2, results=tmp_path, devices=devices)
    assert "ok" in set(trials["status"])
    (entry,) = tunekit.load_table(tmp_path)
    assert entry.problem.score_mod == flags_of(by_distance, None)["score_mod"]

    tunekit.use_table(tmp_path)
    explanation = tunekit.explain(*kernel_server.qkv(1, 2, 48, 64), **functions)
    assert explanation.backend == "tunekit" and explanation.match


def test_a_search_names_what_cannot_be_translated(tmp_path):
    with pytest.raises(tunekit.TunekitError, match="generated for atan"):
        tunekit.search(score_mod=lambda s, b, h, i, j: s.atan(), seq=64, dim=64, results=tmp_path)
