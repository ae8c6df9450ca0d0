"""What a search or a refresh keeps, and what it tries again, after something has gone wrong around it."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import tunekit
from tests.support.results import run
from tests.support.search import GPU, SIX_FLAGS, simulate

SEARCH = ["search", *SIX_FLAGS, "--dim", "64", "--seq"]


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return simulate(monkeypatch)


def failing(card, status, which=lambda _: True):
    """A stand-in for the card's `measure`."""
    measure = card.measure
    return lambda *arguments: (
        replace(each, status=status, reason="no space left", timing=None) if which(each.candidate) else each
        for each in measure(*arguments)
    )


@pytest.mark.parametrize(
    ("status", "exit_status", "measured"),
    [("compile_error", 0, 12), ("crashed", 0, 12), ("timeout", 0, 12), ("wrong", 1, 6)],
)
def test_a_family_of_which_nothing_ran_is_tried_again(card, monkeypatch, capsys, status, exit_status, measured):
    with monkeypatch.context() as patch:
        patch.setattr(card, "measure", failing(card, status))
        assert run(capsys, *SEARCH, 1024)[0] == 1
    assert run(capsys, *SEARCH, 1024)[0] == exit_status
    assert len(card.measured) == measured and len(tunekit.load_results()) == 6


def test_a_crash_among_trials_that_ran_is_not_repeated(card, capsys):
    card.measure = failing(card, "crashed", lambda candidate: candidate.config["block_n"] == 32)
    assert run(capsys, *SEARCH, 1024)[0] == run(capsys, *SEARCH, 1024)[0] == 0
    assert len(card.measured) == 6


def test_a_short_time_limit_gets_further_each_time(card, capsys):
    for tuned in (1, 2, 3):
        assert run(capsys, *SEARCH, "1024,2048,4096", "--time-limit", 1e-9)[0] == 0
        assert len(tunekit.load_table("results")) == tuned


def test_the_table_catches_up_while_the_next_problem_runs(card, monkeypatch, capsys):
    seen = []

    def before_trial(problem):
        if problem.seq == 2048:
            monkeypatch.setattr("tunekit.tuning.store.results._TABLE_SECONDS", -1)
            seen.append(Path("results/best.json").exists())

    monkeypatch.setattr("tunekit.tuning.store.results._TABLE_SECONDS", 10**6)
    card.before_trial = before_trial
    run(capsys, *SEARCH, "1024,2048")
    assert seen[:2] == [False, True]


def test_a_final_replaces_an_entry_from_a_clock_that_is_ahead(card, capsys):
    run(capsys, *SEARCH, 1024)
    for file in Path("results").glob("*.json*"):
        file.write_text(file.read_text().replace('"at":"20', '"at":"30').replace('"measured":"20', '"measured":"30'))
    card.sdpa_us = 10
    assert run(capsys, "refresh")[0] == 0
    assert tunekit.load_table("results").lookup(seq=1024, dim=64, gpu=GPU).family == "torch"


def test_an_interrupted_refresh_keeps_the_changes_that_it_printed(card, capsys):
    run(capsys, *SEARCH, "1024,2048")
    shutil.copy("results/best.json", "production.json")
    card.sdpa_us = 10
    card.final_time = lambda problem, _: signal.raise_signal(signal.SIGINT) if problem.seq == 2048 else 100
    assert run(capsys, "refresh", "--table", "production.json")[0] == 130
    families = {entry.problem.seq: entry.family for entry in tunekit.load_table("production.json")}
    assert families == {1024: "torch", 2048: "triton"}


def test_a_slip_in_a_users_rules_gets_one_line_with_its_place(card, capsys):
    module = shutil.copytree(Path(__file__).parents[2] / "examples" / "my_family", Path("mine")) / "family.py"
    module.write_text(text := module.read_text() + "type(FAMILY).default = lambda *_: {}['rows']\n")
    status, _, err = run(capsys, "search", "--family", "mine")
    assert status == 2
    assert err.splitlines()[-1] == f"error: {module.resolve()}, line {len(text.splitlines())}: KeyError: 'rows'"
