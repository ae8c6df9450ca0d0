import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.results import H100, final, logged, problem, trial
from tunekit import TunekitError, load_table
from tunekit.tuning.store.derive import derive_table, update_table


def times(table):
    return {entry.problem.seq: entry.time_us for entry in table}


def test_the_newest_final_makes_the_entry_and_trials_never_do(tmp_path):
    ranking = [("cuda_sm90", 110.0 + n) for n in range(5)] + [("torch", 121.0), ("triton", 130.0), ("triton", 131.0)]
    logged(tmp_path, final(), trial(time_us=1.0), final(ranking=ranking, labels={"name": "n"}, versions={"torch": "2"}))
    update_table(tmp_path)
    (entry,) = load_table(tmp_path)
    assert (entry.gpu, entry.family, entry.time_us, entry.sdpa_us) == (H100, "cuda_sm90", 110, 121)
    assert (entry.name, entry.versions) == ("n", {"torch": "2"})
    assert [choice.time_us for choice in entry.runners_up] == [111, 112, 113, 130]


def test_pytorch_can_win(tmp_path):
    (entry,) = update_table(logged(tmp_path, final(ranking=[("torch", 90.0), ("triton", 95.0)])))
    assert (entry.family, entry.config, entry.speedup, entry.runners_up[0].family) == ("torch", {}, 1, "triton")


def test_a_final_with_no_winner_removes_the_entry(tmp_path):
    update_table(logged(tmp_path, final()))
    assert len(update_table(logged(tmp_path, final(ranking=[])))) == 0


def test_an_entry_outlives_its_log_and_an_older_log_does_not_undo_it(tmp_path):
    older = final(ranking=[("triton", 200.0)])
    update_table(logged(tmp_path, final()))
    next(tmp_path.glob("*.jsonl")).unlink()
    assert times(update_table(logged(tmp_path, older, final(problem(seq=8))))) == {1024: 100, 8: 100}


def test_folders_merge_by_the_newest_final_and_stay_untouched(tmp_path):
    first = logged(tmp_path / "a", final(), final(problem(seq=8)))
    second = logged(tmp_path / "b", final(ranking=[("triton", 150.0)]))
    assert times(derive_table(first, second)) == times(derive_table(second, first)) == {1024: 150, 8: 100}
    assert len(list(tmp_path.glob("*/*"))) == 2


def test_a_damaged_table_is_set_aside_and_rebuilt(tmp_path):
    (logged(tmp_path, final()) / "best.json").write_text('{"format":')
    with pytest.warns(UserWarning, match="truncated"):
        update_table(tmp_path)
    assert times(load_table(tmp_path)) == {1024: 100}
    assert (tmp_path / "best.damaged").read_text() == '{"format":'


def test_a_newer_releases_table_is_not_overwritten(tmp_path):
    newer = '{"format":"tunekit-table","version":99}'
    (logged(tmp_path, final()) / "best.json").write_text(newer)
    with pytest.raises(TunekitError, match="version 99"):
        update_table(tmp_path)
    assert (tmp_path / "best.json").read_text() == newer


def test_a_full_disk_leaves_the_table_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    update_table(logged(tmp_path, final()))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TunekitError, match=r"best\.json: No space left"):
        update_table(logged(tmp_path, final(problem(seq=8))))
    assert times(load_table(tmp_path)) == {1024: 100}


def test_a_kill_while_writing_leaves_the_table_whole_and_the_lock_free(tmp_path):
    update_table(logged(tmp_path, final()))
    logged(tmp_path, final(problem(seq=8)))
    script = (
        "import os, pathlib, sys; from tunekit.tuning.store.derive import update_table\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9); update_table(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2]).returncode == -9
    assert times(load_table(tmp_path)) == {1024: 100}
    assert times(update_table(tmp_path)) == {1024: 100, 8: 100}
    assert not list(tmp_path.glob(".*.partial"))


def test_eight_writers_lose_no_entry(tmp_path):
    def search(first):
        for seq in range(first, first + 4):
            update_table(logged(tmp_path, final(problem(seq=seq))))
            assert seq in times(load_table(tmp_path))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(search, range(1, 33, 4)))
    assert set(times(load_table(tmp_path))) == set(range(1, 33))


def test_an_entry_keeps_the_best_of_each_kind_of_tile(tmp_path):
    tiles = [(256, 0)] * 5 + [(192, 0), (192, 0), (256, 1), (256, 2)]
    raced = final(ranking=[("cuda_sm90", 100.0 + place) for place in range(len(tiles))])
    for contestant, (block_m, split_keys) in zip(raced.contestants, tiles, strict=True):
        contestant.config.update(block_m=block_m, split_keys=split_keys)
    (entry,) = update_table(logged(tmp_path, raced))
    assert [choice.time_us for choice in entry.runners_up] == [101, 102, 103, 105, 107]
