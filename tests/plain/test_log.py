import gzip
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import tunekit
from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.tuning.store.log import LogWriter, decode, encode, read_logs

SAMPLE = Path(__file__).parents[1] / "samples" / "log-v1.jsonl"
LINES = SAMPLE.read_bytes().splitlines(keepends=True)


def test_a_log_of_version_1_opens():
    history = read_logs(SAMPLE)
    (final,) = history.finals
    assert [trial.status for trial in history.trials] == ["ok", "ok"]
    assert final.problem == Problem.of(seq=1024, dim=64, batch=1, heads=1)
    assert (final.winner.family, final.winner.config["block_m"], final.baseline.family) == ("triton", 256, "torch")
    assert list(tunekit.load_results(SAMPLE).time_us) == [trial.time_us for trial in history.trials]


def test_records_come_back_as_written(tmp_path):
    history = read_logs(SAMPLE)
    with LogWriter(tmp_path) as log:
        for record in (*history.trials, *history.finals):
            log.write(record)
        assert read_logs(tmp_path) == history  # before the file is closed
    assert read_logs(tmp_path, trials=False) == replace(history, trials=[])


def test_an_infinite_error_is_still_json():
    wrong = replace(decode(LINES[0]), status="wrong", time_us=None, error=math.inf)
    assert "error" not in json.loads(encode(wrong), parse_constant=pytest.fail)


@pytest.mark.filterwarnings("error")
def test_a_torn_last_line_costs_only_itself(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES[0] + LINES[1][:100])
    assert len(read_logs(tmp_path).trials) == 1


EDITS = [{"status": "fine"}, {"gpu": 5}, {"at": None}, {"error": "big"}, {"config": {"block_m": [1]}}, {"labels": "x"}]


@pytest.mark.parametrize(
    "damage", [b"\xff\x00", b"[]", b"{}", *(json.dumps(json.loads(LINES[0]) | edit).encode() for edit in EDITS)]
)
def test_other_damage_is_skipped_with_a_warning(tmp_path, damage):
    (tmp_path / "a.jsonl").write_bytes(LINES[0] + damage + b"\n" + LINES[1])
    with pytest.warns(UserWarning, match="a.jsonl: skipped 1 damaged line.*line 2"):
        assert len(read_logs(tmp_path).trials) == 2


def test_added_fields_and_kinds_are_passed_over_but_a_newer_format_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"format":1,"record":"note"}\n{"colour":"red",' + LINES[0][1:])
    assert read_logs(tmp_path).trials == [decode(LINES[0])]
    (tmp_path / "b.jsonl").write_bytes(LINES[0].replace(b'"format":1', b'"format":2'))
    with pytest.raises(TunekitError, match=r"b\.jsonl: its format version is 2"):
        read_logs(tmp_path)


def test_copies_count_once_and_inner_folders_not_at_all(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES[1] + LINES[0]))
    (tmp_path / "b.jsonl").write_bytes(LINES[0])
    (tmp_path / "recordings").mkdir()
    shutil.copy(SAMPLE, tmp_path / "recordings")
    assert read_logs(tmp_path) == replace(read_logs(SAMPLE), finals=[])
