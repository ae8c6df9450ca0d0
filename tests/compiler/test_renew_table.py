"""benchmarks/renew_table.py: a measurement stands where only the template's text has changed."""

import runpy
import shutil
from dataclasses import replace
from pathlib import Path

from tests.support.results import H100, table_file
from tests.support.serving import entry_for
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select.stale import staleness
from tunekit.table import load_table

ROOT = Path(__file__).parents[2]
CARD = for_arch("sm_90")._replace(gpu=H100)
# In the older tree, every kernel has an unused constant, and the causal ones have an instruction more.
UNUSED = "\nconstexpr int UNUSED = 1;\n"
CAUSAL_ONLY = "{% if causal %}\n#define __syncthreads() (__threadfence(), __syncthreads())\n{% endif %}\n"


def test_only_entries_with_the_same_machine_code_are_renewed(tmp_path):
    script, older = runpy.run_path(str(ROOT / "benchmarks" / "renew_table.py")), tmp_path / "older"
    for folder in ("tunekit", "templates"):
        shutil.copytree(ROOT / folder, older / folder)
    template = older / "templates" / "cuda" / "sm90/forward/kernel.cu.j2"
    template.write_text(CAUSAL_ONLY + template.read_text() + UNUSED)

    problems = [Problem.of(batch=1, heads=1, seq=64, dim=32, causal=causal) for causal in (False, True)]
    path = table_file(tmp_path / "t.json", *(entry_for(problem, CARD, "cuda_sm90") for problem in problems))
    kernels = script["kernels_of_tree"](older, path, [(0, 0), (1, 0)])
    pairs = zip(load_table(path), kernels, strict=True)
    table_file(path, *(replace(entry, source_hash=kernel[0], compiler=kernel[1]) for entry, kernel in pairs))

    assert script["renew"](path, older) == (2, 1)
    stale = {entry.problem.causal: bool(staleness(entry)) for entry in load_table(path)}
    assert stale == {False: False, True: True}
