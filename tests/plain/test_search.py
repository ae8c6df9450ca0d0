"""The search's decisions, on a simulated card."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import tunekit
from tests.support.search import GPU, SIX, SIX_FLAGS, SimulatedWorker, simulate, tile
from tunekit.cli import main
from tunekit.errors import TunekitError
from tunekit.tuning.store.log import LogWriter, read_logs


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return simulate(monkeypatch)


def search(**options):
    return tunekit.search(**{"seq": 1024, "dim": 64, "family": "triton", "set": SIX} | options)


def entry():
    return tunekit.load_table("results").lookup(seq=1024, dim=64, gpu=GPU)


def test_more_trials_than_configs_measure_each_once(card):
    trials = search(trials=50)
    assert len(card.measured) == len(set(card.measured)) == len(trials) == 6
    assert tile(entry().config) == (128, 64) and entry().sdpa_us == 1000


def test_an_exhaustive_search_measures_every_config(card):
    assert len(search(exhaustive=True)) == len(set(card.measured)) == 6


def test_trials_go_to_the_winning_family(card):
    families = tunekit.search(seq=1024, dim=64, trials=48).family.value_counts()
    assert families["cuda_sm90"] >= 40 and set(families.index) == {"cuda_sm90", "cuda_sm80", "triton"}
    assert len(set(card.measured)) == 48 and entry().family == "cuda_sm90"


def test_trials_move_to_a_family_that_turns_out_faster(card):
    smooth = card.time
    card.time = lambda problem, each: smooth(problem, each) / (4 if each.family == "triton" else 1)
    assert tunekit.search(seq=1024, dim=64, trials=32).family.value_counts()["triton"] >= 20


def test_a_problem_starts_from_its_neighbours_winner_and_compiles_ahead(card):
    tunekit.search(seq=[1024, 2048], dim=64, trials=16, set={"l2_hints": False})  # only the shorter one tries those
    second = [candidate for problem, candidate in card.measured if problem.seq == 2048]
    assert entry().config in [candidate.config for candidate in second[:8]]
    assert {when for problem, when, _ in card.precompiled if problem.seq == 2048} == {0}


def test_the_same_command_resumes_and_says_so(card, capsys):
    for trials in ("2", "5", "5"):
        assert main(["search", *SIX_FLAGS, "--trials", trials]) == 0
    err = capsys.readouterr().err
    assert "Resuming --seq 1024 --dim 64: 2 of 5 trials are done" in err and "5 of 5 trials are done" in err
    assert len(card.measured) == len(set(card.measured)) == 5 and len(card.finals) == 2


def test_adding_a_value_keeps_the_old_trials(card):
    search(set=SIX | {"block_n": [32, 128]})
    assert len(search()) == 6
    assert [candidate.config["block_n"] for _, candidate in card.measured[4:]] == [64, 64]


def test_a_new_compiler_sets_the_old_trials_aside(card, monkeypatch, capsys):
    search()
    for module in ("tests.support.search", "tunekit.tuning.search.tuner"):
        monkeypatch.setattr(f"{module}.compiler_version", lambda _: "triton 99")
    assert main(["search", *SIX_FLAGS]) == 0
    assert len(card.measured) == 12 and "6 earlier trials of another template or compiler" in capsys.readouterr().err


def test_a_new_torch_repeats_only_the_final(card):
    search()
    card.versions = {"torch": "9"}
    search()
    assert (len(card.measured), len(card.finals), entry().versions["torch"]) == (6, 2, "9")


def test_the_final_and_not_the_trials_picks_the_winner(card):
    card.final_time = lambda _, each: 50 if tile(each.config) == (128, 128) else 60
    search()
    assert (tile(entry().config), entry().time_us) == ((128, 128), 50)


@pytest.mark.parametrize(("challenger_us", "winner"), [(99.5, (64, 64)), (95, (128, 64))])
def test_the_incumbent_keeps_a_tie_and_loses_to_a_clear_win(card, capsys, challenger_us, winner):
    search(set=SIX | {"block_m": 64})
    card.final_time = lambda _, each: {(64, 64): 100, (128, 64): challenger_us}.get(tile(each.config), 200)
    assert main(["search", *SIX_FLAGS, "--verbose"]) == 0
    assert tile(entry().config) == winner
    assert ("ties with 1 other within the noise, so the previous" in capsys.readouterr().out) == (winner == (64, 64))


def test_a_default_outside_the_pinned_values_is_only_compared(card):
    search(set=SIX | {"block_m": 64, "block_n": 32})
    assert tile(entry().config) == (64, 32) and entry().runners_up[0].time_us < entry().time_us


def test_leaders_that_fail_the_full_check_give_way(card):
    card.full_fault = lambda each: None if tile(each.config) == (64, 32) else "off on peaked inputs"
    trials = search()
    assert [tile(choice.config) for choice in entry().leaders] == [(64, 32)]
    assert list(trials.status).count("ok") == 1
    assert list(search().status).count("ok") == 1 and len(card.measured) == 6


def test_where_sdpa_wins_the_kernels_are_runners_up(card):
    card.sdpa_us = 10
    search()
    assert (entry().family, entry().config, tile(entry().runners_up[0].config)) == ("torch", {}, (128, 64))


def test_all_failing_is_an_error_and_no_entry(card, capsys, tmp_path):
    card.gate_fault = lambda _: "writes zeros"
    assert main(["search", *SIX_FLAGS]) == 1
    assert "all 6 variants failed (6 wrong); the first: writes zeros" in capsys.readouterr().err
    assert len(tunekit.load_results()) == 6 and not (tmp_path / "results" / "best.json").exists()
    with pytest.raises(TunekitError, match="all 6 variants failed"):
        search()


def test_a_standing_winner_found_wrong_loses_its_entry(card):
    search(trials=2)
    card.full_fault = lambda _: "off on peaked inputs"
    with pytest.raises(TunekitError, match="all 6 variants failed"):
        search()
    assert entry() is None


def test_one_bad_problem_does_not_lose_the_others(card, capsys):
    def too_large(problem):
        if problem.seq == 4096:
            raise TunekitError("too large for the card")

    card.before_trial = too_large
    assert main(["search", *SIX_FLAGS, "--seq", "4096,1024", "--dim", "63,64"]) == 2
    err = capsys.readouterr().err
    assert "--seq 4096 --dim 64: too large" in err and "--dim 63: no config can serve" in err
    assert [each.problem.seq for each in tunekit.load_table("results")] == [1024]


def test_the_costliest_shape_goes_first_and_the_saving_is_estimated(card, tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text("name,seq,dim,calls\nrare,2048,64,1\noften,1024,64,60\nagain,1024,64,39\n")
    card.time = lambda *_: 250
    assert main(["search", *SIX_FLAGS, "--shapes", "shapes.csv"]) == 0
    assert card.measured[0][0].seq == 1024 and entry().name == "often"
    assert "75.00 of 100.00 ms (75%) on the recorded calls" in capsys.readouterr().out


def test_ctrl_c_finishes_with_the_best_so_far(card, capsys):
    card.before_trial = lambda _: len(card.measured) == 2 and signal.raise_signal(signal.SIGINT)
    assert main(["search", *SIX_FLAGS, "--seq", "1024,2048", "--dim", "64"]) == 0
    assert len(card.measured) == 3 and entry().match == "exact"
    assert "Stopped after 3 of 80 trials of --seq 1024 --dim 64, and with 1 problem still" in capsys.readouterr().out
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_quits_and_keeps_the_trials(card):
    card.before_trial = lambda _: len(card.measured) == 2 and [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    assert main(["search", *SIX_FLAGS]) == 130
    assert len(tunekit.load_results()) == 2 and not card.finals


def test_a_time_limit_that_has_passed_still_gives_one_result(card):
    assert len(search(seq=[1024, 2048], time_limit=1e-9)) == 1 and entry().match == "exact"


def test_a_full_disk_ends_the_search_and_keeps_what_was_written(card, monkeypatch, capsys):
    class FillingUp:
        def __init__(self, file):
            self.file, self.fileno, self.close = file, file.fileno, file.close

        def write(self, data):
            if len(card.measured) < 9:
                return self.file.write(data)
            self.file.write(data[:40])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def small_log(folder):
        log = LogWriter(folder)
        log._file = FillingUp(log._file)
        return log

    command = ["search", *SIX_FLAGS, "--seq", "1024,2048,4096", "--dim", "64"]
    with monkeypatch.context() as patch:
        patch.setattr("tunekit.tuning.store.results.LogWriter", small_log)
        assert main(command) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert len(card.measured) == 9 and len(tunekit.load_results()) == 8 and entry().match == "exact"
    assert main(command) == 0 and len(card.measured) == 9 + 10


def test_a_table_left_behind_its_log_catches_up(card, tmp_path):
    search()
    before = entry()
    (tmp_path / "results" / "best.json").unlink()
    search()
    assert entry() == before and len(card.finals) == 1


def test_eight_searches_on_one_folder_lose_nothing(card):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda batch: search(batch=batch), range(1, 9)))
    assert sorted(each.problem.batch for each in tunekit.load_table("results")) == list(range(1, 9))
    assert len(tunekit.load_results()) == 48


def test_cards_of_one_model_share_the_problems_and_each_model_gets_its_entries(card, monkeypatch, tmp_path):
    cards = [card, SimulatedWorker(), SimulatedWorker("Simulated H200")]
    simulate(monkeypatch, *cards)
    search(seq=[512, 1024, 2048], devices="all")
    first, second, other = ({problem.seq for problem, _ in each.measured} for each in cards)
    assert not first & second and first | second == other == {512, 1024, 2048}
    assert len(tunekit.load_table("results")) == len(read_logs(tmp_path / "results").finals) == 6


def test_trials_of_another_gpu_are_not_resumed(card):
    search()
    card.target = card.target._replace(gpu="Simulated H200")
    search()
    assert len(card.measured) == 12


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seq 0 --dim 64", "must be between 1"),
        ("--seq 64", "give --dim"),
        ("--family cuda_sm91", "did you mean 'cuda_sm90'"),
        ("--set blok_m=64", "did you mean 'block_m'"),
        ("--trials 0", "trials must be"),
        ("--trials 3 --exhaustive", "takes no number of trials"),
        ("--time-limit 0", "time limit must be"),
        ("--space missing.yaml", "cannot read the search space"),
        ("--results file", "it is not a folder"),
        ("--results file/inner", "cannot write to the results folder"),
        ("--devices 0,1", "there is no GPU 1"),
        ("--devices first", "devices must be"),
        ("--devices 0 --scheduler tcp://127.0.0.1:1", "not both"),
        ("--arch sm_90", "goes with --dry-run"),
        ("--replay .", "no timed trials"),
    ],
)
def test_bad_input_gets_one_line(card, tmp_path, capsys, flags, cause):
    (tmp_path / "file").touch()
    assert main(["search", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not card.measured


def test_refresh_with_nothing_changed(card, capsys):
    search()
    before = entry()
    assert main(["refresh", "--check"]) == main(["refresh"]) == 0
    assert "same winner" in capsys.readouterr().out
    assert replace(entry(), measured=before.measured) == before and len(card.measured) == 6


@pytest.mark.parametrize(("slowdown", "status"), [(1.02, 0), (1.04, 1)])
def test_refresh_check_fails_an_entry_that_is_behind_and_changes_nothing(card, tmp_path, slowdown, status):
    search()
    files, winner = {path: path.read_bytes() for path in (tmp_path / "results").iterdir()}, entry().config
    card.final_time = lambda _, each: 100 * (slowdown if each.config == winner else 1)
    assert main(["refresh", "--check"]) == status
    assert {path: path.read_bytes() for path in (tmp_path / "results").iterdir()} == files


def test_refresh_mends_a_wrong_entry_from_the_table_alone(card, tmp_path, capsys):
    search(seq=[1024, 2048])
    winner, table = entry().config, tmp_path / "production.json"
    (tmp_path / "results" / "best.json").rename(table)
    card.full_fault = lambda each: "off by one" if each.config == winner else None
    assert main(["refresh", "--table", str(table), "--check"]) == 1
    assert main(["refresh", "--table", str(table), "--seq", "1024"]) == 0
    assert "the winner failed (wrong): off by one; new winner triton" in capsys.readouterr().out
    mended, untouched = sorted(tunekit.load_table(table), key=lambda each: each.problem.seq)
    assert winner not in [choice.config for choice in mended.leaders] and untouched.config == winner


def test_refresh_takes_the_shipped_entries_on_another_hopper_model_but_where_it_has_its_own(card, capsys):
    shipped = [each for each in tunekit.load_table("shipped") if (each.problem.seq, each.problem.dim) == (197, 64)]
    filters = ["--seq", "197", "--dim", "64"]
    assert shipped and card.target.gpu not in {each.gpu for each in shipped}
    assert main(["refresh", "--table", "shipped", "--results", "results", *filters]) == 0
    refreshed = {(each.gpu, each.problem) for each in tunekit.load_table("results")}
    assert refreshed == {(card.target.gpu, each.problem) for each in shipped}
    capsys.readouterr()
    assert main(["refresh", "--table", "results:shipped", "--check", *filters]) == 0
    assert f"\n{len(shipped)} checked on {card.target.gpu}" in capsys.readouterr().out


def test_refresh_gives_the_entry_to_a_faster_sdpa(card):
    search()
    card.sdpa_us = 10
    assert main(["refresh"]) == 0 and entry().family == "torch"


def test_refresh_leaves_an_entry_whose_family_it_was_not_given(card, tmp_path, capsys):
    search()
    table = tmp_path / "results" / "best.json"
    table.write_text(text := table.read_text().replace('"triton"', '"mine"'))
    for log in table.parent.glob("*.jsonl"):
        log.unlink()
    assert main(["refresh"]) == 1
    assert "name the module of its family, mine" in capsys.readouterr().err and table.read_text() == text
