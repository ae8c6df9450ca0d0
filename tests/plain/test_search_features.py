"""Searches of the backward pass, of paged caches and of features that SDPA lacks, on a simulated card."""

import pytest

import tunekit
from tests.support.results import entry, problem, run
from tests.support.search import GPU, SIX, SIX_FLAGS, simulate
from tunekit.kernels.registry import built_in


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return simulate(monkeypatch)


@pytest.mark.parametrize("feature", [{"window_left": 256}, {"mask": "bool"}, {"softcap": 30.0, "ragged": "padded"}])
def test_a_feature_starts_from_the_plain_entry_that_it_borrows(card, monkeypatch, feature):
    default = built_in("triton").default(problem(), card.target)
    plain = entry(gpu=GPU, config={**default, "block_m": 64, "block_n": 32, "stages": 4})
    other = entry(problem(seq=1000, alibi=True, **feature), gpu=GPU, config={**default, "block_n": 128})
    monkeypatch.setattr("tunekit.tuning.store.results.load_table", lambda _: [plain, other])
    tunekit.search(seq=1024, dim=64, trials=1, **feature)
    ((_, first),) = card.measured
    assert (first.family, first.config["block_n"], first.config["stages"]) == ("triton", 32, 4)


@pytest.mark.parametrize(
    ("flags", "name"), [("--window-left 9", "SDPA with a mask"), ("--ragged packed", "SDPA on a padded batch")]
)
def test_an_sdpa_that_needs_other_inputs_is_compared_and_cannot_win(card, capsys, flags, name):
    card.sdpa_us = 10
    assert f"x {name}, which takes 10.0 us" in run(capsys, "search", *SIX_FLAGS, *flags.split())[1]
    (found,) = tunekit.load_table("results")
    assert (found.family, found.sdpa_us) == ("triton", 10)


def test_nor_does_it_inherit_an_entry_whose_kernels_all_fail(card, capsys):
    tunekit.search(seq=1024, dim=64, window_left=9, family="triton", set=SIX)
    card.full_fault = lambda _: "off"
    assert "the entry goes" in run(capsys, "refresh")[1] and not len(tunekit.load_table("results"))
