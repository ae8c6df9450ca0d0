"""A user's table on top of the shipped one, other cards, later releases' entries, and the limits of the files."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import tunekit
from tests.support.results import H100, entry, final, logged, problem, run, table_file
from tunekit import Table, TunekitError, load_table
from tunekit.kernels import target
from tunekit.select.bundle import write_bundle
from tunekit.table import dumps, serving_table
from tunekit.table.gpus import Card, architecture
from tunekit.tuning.store.derive import update_table

SAMPLES = Path(__file__).parents[1] / "samples"
HOPPERS = [H100, "NVIDIA H100 PCIe", "NVIDIA H100 NVL", "NVIDIA GH200 480GB", f"{H100} MIG 3g.40gb"]


@pytest.fixture
def mine(tmp_path):
    return table_file(tmp_path / "best.json", entry())


def source_of(table, **flags):
    found = table.lookup(**{"seq": 1024, "dim": 64, "gpu": H100} | flags)
    return found and found.source


def test_a_path_lies_on_top_of_the_shipped_table_and_a_table_stands_alone(mine, monkeypatch):
    def sources(table):
        return source_of(table), source_of(table, dim=128)

    layered, alone = (str(mine), "shipped"), (str(mine), None)
    assert sources(tunekit.use_table(mine, shipped=False)) == sources(tunekit.use_table(load_table(mine))) == alone
    assert sources(tunekit.use_table(mine.parent)) == layered
    monkeypatch.setenv("TUNEKIT_TABLE", str(mine))
    assert sources(tunekit.use_table()) == sources(load_table()) == layered
    assert sources(tunekit.use_table(shipped=False)) == alone
    tunekit.use_table(Table())


@pytest.mark.parametrize("gpu", HOPPERS)
def test_the_shipped_entries_serve_every_hopper_card_also_from_under_an_entry_of_another_model(tmp_path, gpu):
    mine = table_file(tmp_path / "best.json", entry(gpu="NVIDIA H20"))
    found = serving_table(mine).lookup(seq=1024, dim=64, gpu=gpu)
    assert (found.source, found.match, found.problem) == ("shipped", "near", problem())
    assert source_of(load_table("shipped", same_arch=False), gpu=gpu) is None
    assert source_of(load_table("shipped"), gpu=gpu, same_arch=False) is None


@pytest.mark.parametrize("gpu", ["NVIDIA A100-SXM4-80GB", "NVIDIA B200", "Z9", "cpu-interpreter"])
def test_the_shipped_entries_serve_no_other_architecture(gpu):
    assert source_of(load_table("shipped"), gpu=gpu) is None


def test_a_far_entry_of_this_model_does_not_displace_a_close_shipped_one(tmp_path):
    own = table_file(tmp_path / "t.json", entry(problem(seq=256), gpu="NVIDIA H200"))
    assert source_of(load_table(own), gpu="NVIDIA H200", seq=1000) == str(own)
    assert source_of(serving_table(own), gpu="NVIDIA H200", seq=1000) == "shipped"
    assert source_of(serving_table(own), gpu="NVIDIA H200", seq=300) == str(own)


def test_another_model_is_served_for_its_own_number_of_sms():
    table = Table((entry(problem(batch=batch, heads=8), name=str(batch)) for batch in (1, 8)), same_arch=True)
    names = [next(table.candidates(problem(batch=1, heads=8), "Slice", "sm_90", sms)).name for sms in (132, 16)]
    assert names == ["1", "8"]


def test_the_commands_say_which_table_an_entry_came_from(mine, capsys, tmp_path):
    lookup = ["lookup", "--table", mine, "--gpu", H100, "--seq", 1024]
    rows = map(json.loads, run(capsys, *lookup, "--dim", "64,128", "--json")[1].splitlines())
    assert [row["table"] for row in rows] == [str(mine), "shipped"]
    assert "table   shipped" in run(capsys, *lookup, "--dim", 128)[1]
    assert "borrowed: --seq 1024 --dim 64" in run(capsys, *lookup, "--dim", 64, "--sinks", "--no-shipped")[1]
    said = run(capsys, "export", "--table", f"{mine}:shipped", "--dim", 64, "--out", tmp_path / "x.json")[2]
    assert f"1 from {mine}" in said and "from shipped" in said


def test_cpp_for_a_shipped_problem_is_the_shipped_entrys(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, said = run(capsys, "export", "--format=cpp", "--out=cpp", "--seq=1024", "--dim=64", "--arch=sm_90")
    assert status == 0 and "the winner of --seq 1024 --dim 64" in said and "from shipped" in said


def test_a_table_as_a_data_frame():
    frame = Table([entry(name="a", sdpa_us=150.0), entry(problem(dim=128), name="b")]).to_frame()
    assert frame[["name", "dim", "block_m"]].to_numpy().tolist() == [["a", 64, 128], ["b", 128, 128]]
    assert frame["speedup"][0] == 1.5


def test_new_cards_are_known_by_name_and_an_unknown_one_by_its_driver(monkeypatch):
    names = ["Orin", "NVIDIA B300 SXM6 AC", "NVIDIA GB300", "NVIDIA Thor", "NVIDIA GB10"]
    archs = ["sm_87", "sm_103", "sm_103", "sm_110", "sm_121"]
    assert [target.for_arch(architecture(name)).arch for name in names] == archs
    monkeypatch.setattr(target.gpus, "local_card", lambda: Card("Future", "sm_130", 200))
    monkeypatch.setattr(target, "target_at", lambda _: target.Target("sm_130", 300 * 1024, 200, 2**27, "Future"))
    assert target.for_arch("sm_130").shared_per_block == 299 * 1024
    with pytest.raises(TunekitError, match="unknown architecture 'sm_131'"):
        target.for_arch("sm_131")


def test_version_2_opens():
    backward, paged = sorted(load_table(SAMPLES / "table-v2.json"), key=lambda each: each.name)
    assert (backward.problem, backward.family) == (problem(backward=True, dropout=0.1), "triton_backward")
    assert paged.problem == problem(seq=None, requests="1x1/4096 3x1/100", page=16)


def test_entries_of_a_later_release_are_skipped_with_one_warning_and_survive_a_rewrite(tmp_path):
    document = json.loads(dumps([entry(problem(seq=seq)) for seq in (8, 16, 32, 64)]))
    for row, flags in zip(document["entries"], ({"rope": 1}, {"dtype": "fp4"}, {"rope": False}, {}), strict=True):
        row["problem"] |= flags
    (tmp_path / "best.json").write_text(json.dumps(document))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [each.problem.seq for each in load_table(tmp_path)] == [32, 64]
    assert len(caught) == 1 and "2 entries" in str(caught[0].message) and "'rope'" in str(caught[0].message)

    with pytest.warns(UserWarning, match="skipping 2 entries"):
        update_table(logged(tmp_path, final()))
    rewritten = json.loads((tmp_path / "best.json").read_text())
    assert (rewritten["version"], len(rewritten["entries"])) == (2, 5)
    assert all(row in rewritten["entries"] for row in document["entries"][:2])


def test_an_endless_file_is_refused(capsys):
    status, _, error = run(capsys, "lookup", "--table", "/dev/zero", "--seq", 8, "--dim", 64)
    assert (status, error) == (2, "error: /dev/zero is larger than a table can be (256 MB)\n")


def test_a_table_too_large_to_read_is_not_written(monkeypatch):
    monkeypatch.setattr("tunekit.table.format.MAX_BYTES", 1000)
    with pytest.raises(TunekitError, match="10 entries would be larger"):
        dumps(entry(problem(seq=seq)) for seq in range(1, 11))


def test_terminal_escapes_in_a_table_come_out_as_plain_text(tmp_path, capsys):
    escape = "\x1b]0;title\x07"
    stored = entry(gpu=escape, name=escape, family=escape, config={escape: escape}, compiler=escape)
    path = table_file(tmp_path / "t.json", stored, replace(stored, gpu=f"{escape}2", arch=escape))
    lookup = ["lookup", "--table", path, "--seq", 1024, "--dim", 64, "--gpu"]
    screens = [repr(load_table(path)), *run(capsys, *lookup, escape)[1:], *run(capsys, *lookup, "other")[1:]]
    with warnings.catch_warnings(record=True, action="always") as caught:
        write_bundle(load_table(path), tmp_path / "bundle")
    text = "".join([*screens, *(str(warning.message) for warning in caught)])
    assert len(caught) == 2 and "\\x1b]0;title" in text
    assert "\x1b" not in text and "\x07" not in text


@pytest.mark.parametrize("text", ['{"format": "tunekit-ta', '{"format": "tunekit-table", "version": 99}'])
def test_a_standard_table_that_cannot_be_read_is_passed_over_unless_it_is_named(text, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path))
    (tmp_path / "standard").mkdir()
    (tmp_path / "standard" / "best.json").write_text(text)
    with pytest.warns(UserWarning, match=r"standard/best\.json.*without it"):
        assert len(serving_table(None)) == len(load_table("shipped"))
    with pytest.raises(TunekitError, match="best"):
        load_table(tmp_path / "standard")
