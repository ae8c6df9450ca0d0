import gzip
import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import tunekit
from tests.support.results import final, run, trial
from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.tuning.store.log import MAX_LINE_BYTES, LogWriter, decode, encode, read_logs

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


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        pytest.param(b"[" * 100_000, "nested too deeply", id="nested"),
        pytest.param(b"x" * (2 * MAX_LINE_BYTES) + LINES[2].strip(), "longer than 4 MB", id="long"),
        pytest.param(LINES[2].strip().replace(b'"sms":4', b'"sms":0'), '"sms" cannot be 0', id="sms"),
        pytest.param(
            LINES[2].strip().replace(b'"time_us":', b'"time_us":1' + b"0" * 400 + b',"x":'),
            '"time_us" cannot be 1000',
            id="time",
        ),
    ],
)
def test_a_skipped_line_has_its_cause_and_costs_only_itself(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(LINES[0] + line + b"\n" + LINES[1])
    with pytest.warns(UserWarning, match=f"skipped 1 damaged line.*line 2: .*{cause}"):
        assert read_logs(tmp_path) == replace(read_logs(SAMPLE), finals=[])


@pytest.mark.parametrize(
    ("filler", "cause"),
    [(b"x", "16 MB of it are damaged"), (b"x\n", "16 MB of it are damaged"), (b"\n", "passes the limit of 32 MB")],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_given_up(tmp_path, monkeypatch, filler, cause):
    monkeypatch.setattr("tunekit.tuning.store.log.MAX_LOG_BYTES", 32 * 2**20)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES[0]) + gzip.compress(filler * 2**20) * 2500)
    with pytest.warns(UserWarning) as caught:
        assert len(read_logs(tmp_path).trials) == 1
    assert cause in str(caught[0].message)


def test_only_ordinary_files_are_logs(tmp_path):
    (tmp_path / "a.jsonl").symlink_to("/dev/zero")
    os.mkfifo(tmp_path / "b.jsonl")
    (tmp_path / "c.jsonl").mkdir()
    assert not read_logs(tmp_path).trials


def edits(values, replacements):
    """Copies of a JSON value, each with one part replaced."""
    for key in values if isinstance(values, dict) else range(len(values)) if isinstance(values, list) else ():
        for replacement in (*replacements, *edits(values[key], replacements)):
            edited = values.copy()
            edited[key] = replacement
            yield edited


def test_no_value_of_any_field_breaks_a_command_or_the_table(tmp_path, capsys):
    extremes = [None, True, 0, -1, 1e-320, 1e300, 2**31 - 1, 10**400, math.nan, math.inf, "", "\ud800", [[]], {"": {}}]
    telemetry = {"other_processes": 1, "throttling": "power"}
    records = [trial(error=0.1, registers=1, labels={"name": "n"}), final(versions={"torch": "2"}, telemetry=telemetry)]
    lines = []
    for record in records:
        for edited in edits(json.loads(encode(record)), extremes):
            if isinstance(edited["problem"], dict) and edited["problem"].get("kv_seq") == 1024:
                edited["problem"] = edited["problem"] | {"kv_seq": 1 + len(lines)}  # so that none hides another
            if edited["format"] != 2**31 - 1:
                lines.append(json.dumps(edited))
    (tmp_path / "a.jsonl").write_text("\n".join(lines) + "\n")
    assert run(capsys, "report", "--results", tmp_path, "--csv", tmp_path / "t.csv")[0] == 0
    assert run(capsys, "report", "--results", tmp_path)[0] == 0
    status, _, err = run(capsys, "export", "--results", tmp_path, "--out", tmp_path / "t.json")
    assert status == 0 and "out of the table" not in err
    assert len(tunekit.load_table(tmp_path / "t.json")) > 20


def test_lines_with_features_of_a_later_release_are_skipped_with_one_warning(tmp_path, capsys):
    for name, feature in (("a", b'"rotary":true,'), ("b", b'"mask":"sparse",'), ("c", b'"rotary":false,')):
        (tmp_path / f"{name}.jsonl").write_bytes(SAMPLE.read_bytes().replace(b'"problem":{', b'"problem":{' + feature))
    status, out, err = run(capsys, "report", "--results", tmp_path)
    assert status == 0 and "2 trials" in out.replace("(s)", "s")
    assert err == "warning: skipping the log lines with features that this tunekit lacks ('rotary', mask 'sparse')\n"


def test_a_line_leaves_out_the_features_that_are_off():
    sizes = {"batch", "heads", "kv_heads", "seq", "kv_seq", "dim", "v_dim"}
    assert set(json.loads(encode(trial()))["problem"]) == sizes | {"dtype", "align", "layout"}


def test_copies_count_once_and_inner_folders_not_at_all(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES[1] + LINES[0]))
    (tmp_path / "b.jsonl").write_bytes(LINES[0])
    (tmp_path / "recordings").mkdir()
    shutil.copy(SAMPLE, tmp_path / "recordings")
    assert read_logs(tmp_path) == replace(read_logs(SAMPLE), finals=[])
