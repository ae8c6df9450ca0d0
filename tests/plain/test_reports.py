import csv
import itertools
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.results import H100, entry, final, logged, problem, run, trial
from tunekit.kernels.registry import BUILT_IN
from tunekit.problem import FIELDS
from tunekit.reports import analysis, charts
from tunekit.reports.ceilings import Ceilings, nominal
from tunekit.reports.frames import trials_frame
from tunekit.reports.html import _colours, page
from tunekit.table.frame import entries_frame
from tunekit.tuning.store.records import Contestant, History

FORMULA, MARKUP = "=1+1", "<b>x</b> $\\oops$"
# block_m doubles the time, block_n adds a tenth, and stages does nothing.
GRID = [
    trial(config={"block_m": m, "block_n": n, "stages": s}, time_us=100.0 * m / 64 * (1.1 if n == 32 else 1))
    for m, n, s in itertools.product((128, 64), (32, 64), (2, 3))
]


@pytest.fixture
def results(tmp_path):
    other, none, labels = problem(dim=128), problem(seq=8), {"name": MARKUP, "status": "@mine"}
    return logged(
        tmp_path / "results",
        *GRID,
        final(labels={"name": FORMULA}),
        trial(other, labels=labels),
        trial(other, family="<i>own</i>", config={"flag": True}, time_us=300.0, labels=labels),
        final(other, [("torch", 80.0), ("triton", 100.0)], labels=labels),
        trial(none, status="wrong", reason="<script>off</script> by 0.5", time_us=None, labels={"name": FORMULA}),
    )


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_fixed_columns_are_the_documented_ones():
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    documented = re.findall(r"^    (family,.*?)\n\n", manual, re.MULTILINE | re.DOTALL)
    fixed = [list(frame.columns) for frame in (trials_frame([]), entries_frame([]))]
    assert [["name", "gpu", *FIELDS, *re.findall(r"\w+", columns)] for columns in documented] == fixed


def test_a_knob_or_a_label_takes_no_name_from_a_field():
    frame = trials_frame([trial(problem(page=16), config={"page": "big"}, labels={"dropout": "none"})])
    assert list(frame.columns[-3:]) == ["measured", "knob_page", "shape_dropout"]
    assert list(frame.loc[0, ["knob_page", "shape_dropout", "page", "backward"]]) == ["big", "none", 16, False]


def test_a_frame_keeps_types_and_only_the_newest_of_a_repeat():
    repeat = trial(status="wrong", time_us=None)
    frame = trials_frame([trial(), trial(config={"flag": True}, time_us=50.0), repeat])
    assert list(frame.status) == ["wrong", "ok"]
    assert (str(frame.block_m.dtype), str(frame.flag.dtype)) == ("Int64", "boolean")
    assert frame.tflops[1] == pytest.approx(4 * 16 * 12 * 1024**2 * 64 / 50e-6 / 1e12)


def test_csv_holds_every_trial_and_users_text_stays_text(results, tmp_path, capsys):
    assert run(capsys, "report", "--results", results, "--csv", tmp_path / "t.csv")[0] == 0
    rows = rows_of(tmp_path / "t.csv")
    assert len(rows) == 11
    assert [rows[0][name] for name in ("block_m", "time_us", "flag", "window_left")] == ["128", "220.0", "", ""]
    assert (rows[8]["name"], rows[8]["status"], rows[8]["shape_status"]) == (MARKUP, "ok", "'@mine")
    assert (rows[10]["name"], rows[10]["time_us"]) == ("'" + FORMULA, "")


def test_exported_csv_holds_the_winners(results, tmp_path, capsys):
    assert run(capsys, "export", "--results", results, "--out", tmp_path / "best.csv")[0] == 0
    found = [(row["name"], row["family"], row["speedup"]) for row in rows_of(tmp_path / "best.csv")]
    assert found == [("'" + FORMULA, "triton", "1.25"), (MARKUP, "torch", "1.0")]


def test_the_summary_names_winners_and_failures(results, capsys):
    status, out, _ = run(capsys, "report", "--results", results)
    assert status == 0
    assert "3 problems, 11 trials, 1 failed" in out
    assert re.search(r"triton +100\.0 +515\.4 +1\.25x +8 +=1\+1", out)
    assert "The forward pass: 1.12x SDPA, as the geometric mean of 2 problems" in out
    assert "1 failed in triton (wrong)" in out
    assert "1 problem, 2 trials" in run(capsys, "report", "--results", results, "--dim", 128)[1]


def test_the_page_is_whole_in_itself_and_users_text_stays_text(results, tmp_path, capsys):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name.endswith(("href", "src")))

        def handle_data(self, data):
            texts.append(data.strip())

    tags, links, texts = [], [], []
    assert run(capsys, "report", "--results", results, "--html", tmp_path / "r.html")[0] == 0
    Page().feed((tmp_path / "r.html").read_text())
    assert not {"b", "script", "link", "img"} & set(tags)
    assert all(link.startswith("#") for link in links)
    assert tags.count("svg") == 3  # the roofline, and the progress of the two problems that have a time
    assert {FORMULA, MARKUP, "<i>own</i>", "<script>off</script> by 0.5", "1.25x", "52%"} <= set(texts)


def test_one_large_speed_up_does_not_flatten_the_other_bars():
    entries = [entry(sdpa_us=125.0), entry(problem(dim=128), sdpa_us=2000.0)]
    winners = page(analysis.by_gpu(History(), entries)).partition("Distance from")[0]
    assert re.findall(r"<div style=.width: ([\d.]+)%", winners) == ["50.0", "100"]


def test_no_name_in_the_roofline_hides_a_dot_or_another_name():
    entries = [entry(problem(batch=n), time_us=10.0 * n, name=f"crowded {n}") for n in range(1, 6)]  # all on one spot
    group = analysis.by_gpu(History(), [*entries, entry(problem(seq=1), name="apart")])[0].problems
    svg = charts.roofline(group, nominal(H100), {"triton": "#000"})
    assert (svg.count("crowded"), svg.count("apart")) == (2, 1)


def text_of(folder, capsys):
    assert run(capsys, "report", "--results", folder, "--html", folder / "r.html")[0] == 0
    body = (folder / "r.html").read_text().partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]*>", " ", body).split())


def test_the_finals_times_are_not_drawn_among_the_trials():
    (results,) = analysis.by_gpu(History(GRID), [entry(sdpa_us=125.0)])[0].problems
    assert "SDPA" not in charts.progress(results, {"triton": "#000"})


def test_the_page_says_why_a_slower_config_won(tmp_path, capsys):
    kept = Contestant(family="triton", config={"block_m": 64}, time_us=100.0, roles=("incumbent",))
    faster = Contestant(family="triton", config={"block_m": 128}, time_us=99.9, tied=True)
    results = logged(tmp_path / "results", trial(), final(contestants=(kept, faster)))
    assert run(capsys, "report", "--results", results, "--html", tmp_path / "r.html")[0] == 0
    text = (tmp_path / "r.html").read_text()
    assert "(previous winner)" in text and "The winner is not the fastest here" in text


def test_a_family_is_compared_only_on_enough_trials(tmp_path, capsys):
    tried_often = [trial(family="often", config={"n": n}, time_us=150.0 + n) for n in range(9)]
    text = text_of(logged(tmp_path, *GRID, *tried_often, trial(family="once", time_us=160.0)), capsys)
    assert "100.0 best, 8 trials" in text and "150.0 +50%, 9 trials" in text
    assert "160.0 only 1 trial" in text and "+60%" not in text


def test_the_page_gives_the_error_the_versions_the_date_and_other_processes(tmp_path, capsys):
    winner = Contestant(family="triton", config={}, time_us=100.0, error=0.00125, compiler="triton 3.6")
    quiet = final(at="2026-01-02T03:04:05", versions={"torch": "2.11"}, telemetry={"other_processes": 0})
    text = text_of(logged(tmp_path, replace(quiet, contestants=(winner,))), capsys)
    assert "Measured on 2026-01-02. Versions: torch 2.11, triton 3.6. No other process was seen" in text
    assert "1.3e-03" in text and "GPU shared" not in text

    later = final(problem(seq=8), at="2026-02-03", versions={"torch": "2.12"}, telemetry={"other_processes": 2})
    text = text_of(logged(tmp_path, later, final(problem(seq=9), at="2026-02-01")), capsys)
    assert "from 2026-01-02 to 2026-02-03. Versions: torch 2.11 and 2.12" in text
    assert "Other processes used the GPU during 1 final" in text and "--seq 8 --dim 64 GPU shared" in text
    assert "For 1 final, it is not known" in text


def test_the_passes_are_kept_apart_and_paged_problems_are_described(tmp_path, capsys):
    backward = final(problem(backward=True), [("triton", 50.0), ("torch", 100.0)], labels={"name": "train"})
    paged = final(problem(seq=None, requests="2x8/64 1/32", page=16), [("triton", 5.0)], labels={"name": "serve"})
    text = text_of(logged(tmp_path, final(), backward, paged), capsys)
    assert "1.25x SDPA forward pass, 1 problem" in text and "2.00x SDPA backward pass, 1 problem" in text
    assert "train backward" in text and "serve paged" in text and "pages of 16" in text


def test_effects_rank_the_knobs_and_tiles_keep_their_best():
    trials = analysis.by_gpu(History(GRID), [])[0].problems[0].families["triton"]
    block_m, _, stages = effects = analysis.effects(trials)
    assert {effect.knob for effect in effects[1:]} == {"block_n", "stages"}
    assert (block_m.knob, stages.importance) == ("block_m", 0)
    assert block_m.importance > 0.95
    assert list(block_m.levels.itertuples()) == [(64, 4, 1, pytest.approx(1.05)), (128, 4, 2, pytest.approx(2.1))]
    assert analysis.best_by_tile(trials)["best"].to_dict() == pytest.approx(
        {(64, 64): 100, (64, 32): 110, (128, 64): 200, (128, 32): 220}
    )


def test_failures_that_differ_only_in_numbers_are_one_kind():
    reasons = ["spilled 200 bytes", "spilled 48 bytes", "serialised"]
    trials = [trial(config={"n": n}, status="rejected", reason=why, time_us=None) for n, why in enumerate(reasons)]
    assert list(analysis.by_gpu(History(trials), [])[0].failures().trials) == [2, 1]


def test_shares_of_the_ceilings():
    sizes = {"batch": 1, "heads": 1, "seq": 1000, "dim": 125}  # 5e8 operations on 1e6 bytes
    assert Ceilings(1000, 4).shares(problem(**sizes), 1.0) == pytest.approx((0.5, 0.25))
    assert Ceilings(1000, 4).shares(problem(**sizes, qk_dtype="int8"), 1.0) == pytest.approx((0.375, 0.1875))
    assert nominal("NVIDIA H20") is None


def test_each_built_in_family_and_a_users_first_has_a_colour_of_its_own():
    colours = _colours()
    assert len({colours[family] for family in (*BUILT_IN, "mine", "torch")}) == len(BUILT_IN) + 2
