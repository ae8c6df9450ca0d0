"""scripts/renew_table.py: a measurement stands where only the template's text has changed."""

import runpy
import shutil
from dataclasses import replace
from pathlib import Path

from tests.support.results import H100, table_file
from tests.support.serving import entry_for
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select.stale import staleness
from tunekit.table import load_table

ROOT = Path(__file__).parents[2]
CARD = for_arch("sm_90")._replace(gpu=H100)
TEMPLATE = "templates/cuda/sm90/forward/kernel.cu.j2"
FAMILY = "tunekit/kernels/cuda/sm90/forward/family.py"
UNUSED = "constexpr int UNUSED = 1;\n"
CAUSAL_ONLY = "{% if causal %}\n#define __syncthreads() (__threadfence(), __syncthreads())\n{% endif %}\n"


def renewed(tmp_path, edits):
    """Which of a plain and a causal entry stand, if measured on a tree with these (file, old text, new text)."""
    script, older = runpy.run_path(str(ROOT / "scripts" / "renew_table.py")), tmp_path / "older"
    for folder in ("tunekit", "templates"):
        shutil.copytree(ROOT / folder, older / folder)
    for name, old, new in edits:
        text = (older / name).read_text()
        assert old in text
        (older / name).write_text(text.replace(old, new, 1))

    problems = [Problem.of(batch=1, heads=1, seq=64, dim=32, causal=causal) for causal in (False, True)]
    path = table_file(tmp_path / "t.json", *(entry_for(problem, CARD, "cuda_sm90") for problem in problems))
    kernels = script["kernels_of_tree"](older, path, [(0, 0), (1, 0)], compile=False)
    pairs, compiler = zip(load_table(path), kernels, strict=True), compiler_version("cuda")
    table_file(path, *(replace(entry, source_hash=kernel.source_hash, compiler=compiler) for entry, kernel in pairs))

    stale, count = script["renew"](path, older)
    standing = ["causal" if entry.problem.causal else "plain" for entry in load_table(path) if not staleness(entry)]
    assert (stale, count) == (2, len(standing))
    return standing


def test_only_entries_with_the_same_machine_code_are_renewed(tmp_path):
    assert renewed(tmp_path, [(TEMPLATE, "", UNUSED + CAUSAL_ONLY)]) == ["plain"]


def test_the_same_source_needs_no_compiler_but_the_same_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path / "cache"))
    other_launch = (FAMILY, 'bool(config["early_launch"])', "not variant.spec.causal")
    assert renewed(tmp_path, [(TEMPLATE, "", "{% set unused = 1 %}\n"), other_launch]) == ["plain"]
    assert not list(tmp_path.glob("cache/**/*.bin"))
