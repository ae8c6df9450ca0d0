"""Release 0.2.0 named the paged kernel `cuda_sm90`. What it stored, and its command lines, still reach that kernel."""

import json
import warnings
from pathlib import Path

import pytest

from tests.support.results import H100, run
from tunekit.kernels.family import format_config
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.select.bundled import BundledBinaries
from tunekit.table import load_table
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.store.log import read_logs
from tunekit.tuning.store.selection import one_problem

OLD = Path(__file__).parents[1] / "samples" / "release-0.2.0"
CARD = for_arch("sm_90")._replace(gpu=H100)
FAMILIES = ["cuda_sm90", "cuda_sm90_paged"]
CONFIGS = [row["config"] for row in json.loads((OLD / "best.json").read_text())["entries"]]
PROBLEMS = [entry.problem for entry in load_table(OLD)]
each_kernel = pytest.mark.parametrize(
    ("name", "problem", "config"), list(zip(FAMILIES, PROBLEMS, CONFIGS, strict=True))
)


def assert_current(stored, name, problem):
    family = built_in(name)
    assert stored.family == name
    assert family.why_not(problem.spec, family.complete(stored.config), CARD) is None


@each_kernel
def test_a_table_a_log_and_a_bundle_open_with_todays_family(name, problem, config):
    table, history = load_table(OLD), read_logs(OLD / "log.jsonl")
    entry = table.get(problem, H100)
    (trial,) = one_problem(history.trials, None, "cuda_sm90", problem.flags(), "the log")
    (final,) = (each for each in history.finals if each.problem == problem)
    (default,) = (each for each in BundledBinaries(table.sources).defaults if each.problem == problem)
    for stored in (*entry.leaders, trial, *final.contestants, default):
        assert_current(stored, name, problem)
    kept = {knob.name: config[knob.name] for knob in built_in(name).knobs}
    assert entry.config == trial.config == final.winner.config == default.config == kept


@each_kernel
def test_a_search_space_narrows_both_kernels(name, problem, config):
    with warnings.catch_warnings(action="error"):
        grids = SearchSettings.of(spaces=[OLD / "space.yaml"]).runnable(problem, CARD)
    assert list(grids) == [name]
    assert grids[name].values["block_n"] == (48, 64)


@each_kernel
def test_a_search_takes_the_old_name_and_knobs(name, problem, config):
    with warnings.catch_warnings(action="error"):
        settings = SearchSettings.of(["cuda_sm90"], pins={knob: [value] for knob, value in config.items()})
        grids = settings.runnable(problem, CARD)
    assert list(grids) == [name]
    assert grids[name].values == {knob.name: (config[knob.name],) for knob in built_in(name).knobs}


@each_kernel
def test_render_takes_the_old_name_and_knobs(name, problem, config, capsys):
    flags = ["--dim", 128, *(["--page", 16] if problem.paged else [])]
    status, source, _ = run(capsys, "render", *flags, "--family", "cuda_sm90", "--set", format_config(config))
    assert status == 0 and f"BLOCK_N = {config['block_n']}," in source
    assert ("load_pages" in source) == problem.paged
