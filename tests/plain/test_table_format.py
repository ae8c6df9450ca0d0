import json
from pathlib import Path

import pytest

import tunekit
from tests.support.results import H100, entry, problem, table_file
from tunekit import TunekitError, load_table
from tunekit.table import Choice, dumps

SAMPLE = Path(__file__).parents[1] / "samples" / "table-v1.json"


def test_version_1_opens_with_its_evidence():
    found = load_table(SAMPLE).lookup(seq=1024, dim=64, gpu="Example GPU")
    assert (found.family, found.config, found.match) == ("triton", {"block_m": 128, "separate_loops": True}, "exact")
    assert (found.time_us, found.spread, found.error, found.sdpa_us, found.speedup) == (100, 0.01, 0.0003, 125, 1.25)
    assert (found.source_hash, found.compiler) == ("0123456789abcdef01234567", "triton 3.6.0")
    assert found.versions == {"driver": "13.0", "torch": "2.11.0", "cudnn": "9.19.0"}
    assert [choice.time_us for choice in found.leaders] == [100, 104]


def test_entries_survive_a_round_trip_one_to_a_line_in_any_order(tmp_path):
    runner_up = Choice(family="cuda_sm80", config={"share_kv": False, "split_keys": 0}, time_us=7.25, error=0.0)
    entries = [
        entry(problem(window_left=0, softcap=30, ragged="packed", align="top_left"), runners_up=(runner_up,)),
        entry(name="na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve\n", family="torch", config={}),
    ]
    assert list(load_table(table_file(tmp_path / "t.json", *entries))) == entries[::-1]
    assert dumps(entries) == dumps(reversed(entries))
    assert len(dumps(entries).splitlines()) == 2 + len(entries)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda table: table.update(version=3), "version 3, newer"),
        (lambda table: table.pop("version"), '"version" is missing'),
        (lambda table: table.pop("format"), "not a tunekit table"),
        (lambda table: table.update(entries={}), '"entries"'),
        (lambda table: table["entries"].append(3), "entry 3: expected an object"),
        (lambda table: table["entries"][0].pop("config"), 'entry 1: the field "config" is missing'),
        (lambda table: table["entries"][1].update(time_us="fast"), "entry 2: the field \"time_us\" cannot be 'fast'"),
        (lambda table: table["entries"][0].update(time_us=float("nan")), '"time_us" cannot be nan'),
        (lambda table: table["entries"][0].update(sms=0), '"sms" cannot be 0'),
        (lambda table: table["entries"][0]["config"].update(block_m=[1]), r"'block_m' in .config. cannot be \[1\]"),
        (lambda table: table["entries"][0]["config"].update(block_m=10**30), "entry 1: 'block_m' .* cannot be 1000"),
        (lambda table: table["entries"][0]["config"].update(block_m=1e30), r"entry 1: 'block_m' .* cannot be 1e\+30"),
        (lambda table: table["entries"][0]["runners_up"][0]["config"].update(x=-(10**30)), "'x' .* cannot be -1000"),
        (lambda table: table["entries"][0]["problem"].pop("dim"), "dim is required"),
        (lambda table: table["entries"][0].update(time_us=10**400), '"time_us" cannot be 1000'),
        (lambda table: table["entries"][0].update(sdpa_us=1e-320), '"sdpa_us" cannot be 1e-320'),
        (lambda table: table["entries"][0].update(spread=10**400), '"spread" cannot be 1000'),
        (lambda table: table["entries"][0].update(sms=10**400), '"sms" cannot be 1000'),
        (lambda table: table["entries"][0].update(versions={"torch": [2]}), "'torch' in .versions. cannot be"),
        (lambda table: table["entries"][0]["runners_up"][0].update(error=-(10**400)), '"error" cannot be -1000'),
        (lambda table: table["entries"][0]["problem"].update(softcap=10**400), "softcap must be"),
        (lambda table: table["entries"][0]["problem"].update(batch=10**400), "batch must be"),
        (lambda table: table["entries"][0]["runners_up"][0].pop("family"), '"family" is missing'),
    ],
)
def test_a_bad_table_is_refused_with_file_and_cause(tmp_path, damage, cause):
    table = json.loads(SAMPLE.read_text())
    damage(table)
    (tmp_path / "bad.json").write_text(json.dumps(table))
    with pytest.raises(TunekitError, match=rf"bad\.json.*{cause}"):
        load_table(tmp_path / "bad.json")


@pytest.mark.parametrize("data", [b"", SAMPLE.read_bytes()[:300], b"\xff\x00\x80", b"[" * 100_000], ids=len)
def test_a_truncated_or_foreign_file_is_refused(tmp_path, data):
    (tmp_path / "cut.json").write_bytes(data)
    with pytest.raises(TunekitError, match=r"cut\.json is truncated or not JSON"):
        load_table(tmp_path / "cut.json")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TunekitError, match=r"best\.json: No such file"):
        load_table(tmp_path)


def test_fields_that_a_later_release_adds_are_ignored(tmp_path):
    table = json.loads(SAMPLE.read_text())
    table["entries"][0]["watts"] = table["signed"] = 1
    (tmp_path / "t.json").write_text(json.dumps(table))
    assert load_table(tmp_path / "t.json").entries == load_table(SAMPLE).entries


def test_the_first_layer_wins_and_the_rest_show_through(tmp_path, monkeypatch):
    mine = table_file(tmp_path / "mine.json", entry(name="mine"))
    base = table_file(tmp_path / "best.json", entry(name="base"), entry(problem(dim=128), name="base"))
    monkeypatch.setenv("TUNEKIT_TABLE", f"{mine}:{base}")
    for table in (load_table(mine, tmp_path), load_table(load_table(mine), base), load_table()):
        assert [table.lookup(seq=1024, dim=dim, gpu=H100).name for dim in (64, 128)] == ["mine", "base"]
        assert table.sources[:2] == (mine, base)


def test_the_default_is_the_shipped_table_and_never_the_interpreters():
    table = load_table()
    assert table.sources == (tunekit.paths.SHIPPED / "best.json",)
    assert "cpu-interpreter" not in table.gpus
