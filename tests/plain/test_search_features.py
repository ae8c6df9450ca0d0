"""Searches of the backward pass, of paged caches and of features that SDPA lacks, on a simulated card."""

import pytest

import tunekit
from tests.support.results import entry, problem, run
from tests.support.search import GPU, SIX, SIX_FLAGS, simulate
from tunekit.kernels.registry import BACKWARD, built_in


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


def test_a_backward_search_tries_backward_families_and_all_that_follows_knows_it(card, capsys, tmp_path):
    status, out, err = run(capsys, "search", "--backward", "--sinks", "--dropout", 0.1, "--trials", 6)
    assert status == 0 and "warning" not in err
    assert {each.family for _, each in card.measured} <= set(BACKWARD)
    assert "backward pass, fp16" in out and "dropout_p=0.1" in out and "out.backward(grad)" in out

    (found,) = tunekit.load_table("results")
    assert found.problem == problem(backward=True, dropout=0.1)  # sinks reach that pass only through the LSE
    trials = tunekit.load_results()
    assert trials.backward.all() and (trials.dropout == 0.1).all()
    assert len(tunekit.load_study(backward=True).trials) == 6
    assert "1 checked" in run(capsys, "refresh", "--backward", "--check")[1]
    assert run(capsys, "report", "--backward", "--html", tmp_path / "r.html")[0] == 0


def test_one_familys_name_and_one_file_serve_both_passes(card, tmp_path):
    (tmp_path / "s.csv").write_text("seq,dim,backward\n1024,64,no\n1024,64,yes\n")
    tunekit.search(shapes="s.csv", family="triton", set={"warps": 4}, trials=3)
    tried = {(each.backward, candidate.family, candidate.config["warps"]) for each, candidate in card.measured}
    assert tried == {(False, "triton", 4), (True, "triton_backward", 4)}


def test_a_knob_of_the_other_pass_is_refused(card, capsys):
    status, _, err = run(capsys, "search", "--set", "fold_heads=1")
    assert status == 2 and "unknown knob 'fold_heads'" in err


def test_a_paged_batch_of_unequal_requests(card, capsys):
    flags = ["--requests", "2x64/4k 6x1/512", "--dim", 64, "--page", 16, "--kv-dtype", "e4m3", "--trials", 3]
    status, out, _ = run(capsys, "search", *flags)
    assert status == 0 and "attention_paged(q, k_cache, v_cache, page_table, kv_lengths," in out
    assert set(tunekit.load_results().requests) == {"2x64/4096 6x1/512"}
    assert "3 of 3 trials are done" in run(capsys, "search", *flags)[2]
