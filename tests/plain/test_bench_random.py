import csv
import statistics
from collections import Counter

import pytest

from tunekit.cli import main
from tunekit.cli.bench_random import is_slow
from tunekit.shapes import read_shapes
from tunekit.tuning.measure.draws import KINDS, draw_shapes
from tunekit.tuning.measure.survey import Survey


def test_a_seed_gives_the_same_calls_and_they_cover_what_users_pose():
    shapes = draw_shapes(300, seed=1)
    assert shapes[:40] == draw_shapes(40, seed=1) != draw_shapes(40, seed=2)
    assert Counter(shape.extra["kind"] for shape in shapes) == {kind.name: 15 * kind.share for kind in KINDS}
    problems = [shape.problem for shape in shapes]
    assert {problem.heads // problem.kv_heads for problem in problems} >= {1, 3, 7, 12, 71}
    assert {(problem.dim, problem.v_dim) for problem in problems} >= {(16, 16), (512, 512), (192, 128)}
    assert any(problem.paged and problem.kv_seq > problem.groups[0].keys for problem in problems)


@pytest.mark.parametrize(("ours", "peer", "slow"), [(100, 96, True), (100, 98, False), (5, 4.2, False), (5, 4, True)])
def test_a_call_is_slow_if_it_loses_three_percent_and_a_microsecond(ours, peer, slow):
    assert is_slow({"time_us": ours, "peer_us": peer, "ratio": peer / ours}) == slow


def test_each_kind_is_raced_and_a_call_that_crashes_costs_only_itself(tmp_path, capsys, monkeypatch):
    def crash_once(survey, function, *arguments):
        if next(calls) == 1:
            return survey._remotes[0].call("abort", timeout_s=60, module="os")
        return call(survey, function, *arguments)

    call, calls = Survey._call, iter(range(12))
    monkeypatch.setattr(Survey, "_call", crash_once)
    monkeypatch.setattr(Survey, "compile", lambda *_: 0)
    table, worst = tmp_path / "rows.csv", tmp_path / "worst.csv"
    assert main(["bench", "--random", "12", "--csv", str(table), "--worst", str(worst)]) == 1

    first, crashed, *others = csv.DictReader(table.read_text().splitlines())
    assert "died of signal" in crashed["reason"]
    rows = [first, *others]
    assert {row["kind"] for row in rows} == {kind.name for kind in KINDS}
    ratios = [float(row["peer_us"]) / float(row["time_us"]) for row in rows]
    text = capsys.readouterr().out
    summary = next(line.split() for line in text.splitlines() if line.startswith("all "))
    assert summary[1:4] == ["12", f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]

    (tmp_path / "printed.csv").write_text(text.partition("shapes file:")[2].partition("FAILED")[0])
    assert read_shapes(tmp_path / "printed.csv") == read_shapes(worst)
    assert read_shapes(worst)[0].name.endswith(f"{min(ratios):.2f}x")


@pytest.mark.parametrize("arguments", ["--random 3 --seq 8", "--random 3 --peers all", "--seed 1", "--random 0"])
def test_flags_that_would_have_no_effect_are_refused(arguments, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert "--random" in capsys.readouterr().err
