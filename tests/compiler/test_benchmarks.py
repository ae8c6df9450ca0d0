"""The scripts in benchmarks/, at sizes that the interpreter can run."""

import csv
import importlib
import sys
from pathlib import Path

import pytest
import torch

import tunekit
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.shapes import read_shapes
from tunekit.table import load_table

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
pytestmark = pytest.mark.filterwarnings("ignore:.*only carried along")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def run(script, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            script(name).main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_a_table_is_built_once_and_resumed_where_it_has_new_problems(run, tmp_path):
    shapes, arguments = tmp_path / "shapes.csv", [tmp_path / "results", "--device", "cpu", "--workers", 1]
    for rows, fresh in ((["20"], 1), (["20", "30"], 1), (["20", "30"], 0)):
        shapes.write_text("dim,batch,heads,seq\n" + "".join(f"16,1,1,{seq}\n" for seq in rows))
        failed, text = run("build_table", shapes, *arguments)
        assert not failed
        assert f" {fresh} problems, " in text
        assert len(load_table(tmp_path / "results")) == len(rows)


def test_the_tables_problems_leave_out_the_held_out_shapes_and_the_seeds_can_race(script):
    entrants = script("table_entrants")
    problems, seeds = {shape.problem for shape in script("make_table_shapes").table_shapes()}, entrants.read_seeds()
    held_out = {shape.problem for shape in read_shapes(BENCHMARKS / "held_out.csv")}
    assert not held_out & (problems | {seed.problem for seed in seeds})

    problem = Problem.of(seq=2048, dim=64, window_left=100)
    seed = entrants.Seed(problem, "cuda_sm90", {"block_m": 64, "block_n": 48})
    (field,) = entrants.entrants([problem], [load_table("shipped")], [seed], for_arch("sm_90")).values()
    assert len(field) > 2
    assert any(seed.config.items() <= each.config.items() for each in field)


def test_the_rows_to_search_cover_both_passes_of_the_benchmarks_and_lead_the_table(script, tmp_path):
    script("make_table_shapes").main(tmp_path / "table.csv", tmp_path / "rows.csv")
    table, rows = ([shape.problem for shape in read_shapes(tmp_path / name)] for name in ("table.csv", "rows.csv"))
    assert rows == table[: len(rows)] != table
    assert {shape.problem for shape in read_shapes(BENCHMARKS / "shapes.csv")} < set(rows)
    assert any(problem.backward for problem in rows)


def test_each_masks_row_says_how_much_its_pattern_hides(script):
    masks = script("masks")
    for shape in read_shapes(BENCHMARKS / "masks.csv"):
        if shape.problem.mask == "bool":
            mask = masks.attn_mask(shape.extra["pattern"], shape.problem)
            assert 1 - mask.count_nonzero().item() / mask.numel() == pytest.approx(shape.problem.mask_hidden, abs=0.01)


def test_masks_are_raced_and_charted(run, script, tmp_path):
    (tmp_path / "masks.csv").write_text(
        "name,batch,heads,seq,dim,mask,mask_axes,pattern,peer\n"
        "padded,2,2,40,16,bool,bk,right_padding,sdpa\nbias,2,2,40,16,additive,hqk,bias,sdpa\n"
    )
    assert not run("masks", "--shapes", tmp_path / "masks.csv", "--csv", tmp_path / "out.csv")[0]
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    script("chart").main(f"Masks={tmp_path}/out.csv", f"{tmp_path}/out.csv", f"{tmp_path}/chart.svg")
    assert [(tmp_path / "chart.svg").read_text().count(f">{row['name']}<") for row in rows] == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_server", [("cuda", "cuda_sm90"), ("cuda", "triton")], indirect=True, ids=str)
def test_a_small_language_model_learns_as_it_does_with_sdpa(script, gpu_server):
    model = script("train_lm")
    losses = model.compare(model.Sizes(), 200, torch.device("cuda"))
    assert not tunekit.stats()["fallbacks"]
    assert losses[-1][0] < 0.8 * losses[0][0]
    assert [ours for ours, _ in losses] == pytest.approx([theirs for _, theirs in losses], rel=model.TOLERANCE)
