import contextlib
import csv
import math
import shlex

import pytest
import torch
from safetensors.torch import save_file

from tests.support.checks import assert_right
from tests.support.planted import plant
from tests.support.search import SimulatedWorker
from tunekit.cli import main
from tunekit.cli import verify as command
from tunekit.kernels.target import INTERPRETER, for_arch
from tunekit.problem import Problem
from tunekit.table import Choice, Entry, dumps, load_table
from tunekit.tuning.check.tensor_file import describe_file, read_inputs
from tunekit.tuning.check.verify import from_spaces
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.workers.worker import Worker

SMALL = ["--seq", "20", "--dim", "16"]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def interpreter():
    with Worker("cpu") as worker:
        yield worker


@pytest.fixture
def verify(interpreter, monkeypatch, capsys):
    """Runs the command, with one worker for all tests."""
    monkeypatch.setattr(command, "Worker", lambda device: contextlib.nullcontext(interpreter))
    return lambda *arguments: (main(["verify", *map(str, arguments)]), "".join(capsys.readouterr()))


def test_a_wrong_variant_fails_with_a_command_that_finds_it_again(verify, family, tmp_path):
    flags = [*SMALL, "--batch", 16, "--causal", "--family", family]
    status, text = verify(*flags, "--set", "fault=none,too_large", "--csv", tmp_path / "out.csv")
    right, wrong = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (status, right["status"], wrong["status"]) == (1, "ok", "wrong")
    assert 0 < float(right["error_uniform_off_tile"]) < float(wrong["error_normal"])
    assert float(right["used"]) < 1 < float(wrong["used"])
    assert float(wrong["used"]) == pytest.approx(float(wrong["out_error"]) / float(wrong["out_allowed"]))
    for name, title in (("out", "output"), ("lse", "LSE   ")):
        error, allowed = float(right[f"{name}_error"]), float(right[f"{name}_allowed"])
        assert f"{title} error {error:.1e} is {error / allowed:4.0%} of the {allowed:.1e} allowed" in text
    (again,) = [line for line in text.splitlines() if "tunekit verify" in line]
    status, text = verify(*shlex.split(again)[2:])
    assert status == 1
    assert wrong["reason"] in text


def test_variants_of_different_families_are_compared(verify, family, tmp_path):
    status, _ = verify(*SMALL, "--family", "triton", "--family", family, "--sample", 2, "--csv", tmp_path / "out.csv")
    first, second = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (status, first["family"], second["family"]) == (0, "triton", family)
    assert float(second["apart"]) < 0.01


def test_all_sample_and_set_choose_the_variants(family):
    problem, target, settings = Problem.of(seq=1024, dim=64), for_arch("sm_90"), SearchSettings.of([family])
    assert len(from_spaces(problem, target, settings, varied=(), sample=None)) == 1
    assert len(from_spaces(problem, target, settings, varied=None, sample=None)) == 2
    sample = from_spaces(problem, target, SearchSettings.of([family, "triton"]), varied=None, sample=7)
    assert [each.family for each in sample] == [family] * 2 + ["triton"] * 5


def test_a_table_is_checked_by_its_winners_or_all_its_leaders(verify, family, tmp_path):
    def choice(fault):
        return {"family": "planted", "config": {"block_m": 64, "block_n": 64, "fault": fault}, "time_us": 1.0}

    place = {"gpu": INTERPRETER.gpu, "arch": "cpu", "sms": 4, "problem": Problem.of(seq=20, dim=16, batch=1, heads=1)}
    table = tmp_path / "best.json"
    table.write_bytes(dumps([Entry(**place, **choice("none"), runners_up=(Choice(**choice("writes_zeros")),))]))
    assert verify("--table", table, "--family", family)[0] == 0
    assert verify("--table", table, "--family", family, "--all")[0] == 1
    status, text = verify("--table", table)
    assert status == 1
    assert "planted is not built in" in text
    assert verify("--table", table, "--dim", 64)[0] == 2


def test_the_shipped_entries_are_checked_on_another_hopper_model(verify, monkeypatch):
    subjects, shipped = [], load_table("shipped")
    monkeypatch.setattr("tunekit.cli.verify.Worker", lambda _: SimulatedWorker())
    monkeypatch.setattr("tunekit.cli.verify._report", lambda worker, chosen, *_: subjects.extend(chosen))
    assert verify("--table", "shipped", "--seq", 197, "--dim", 64)[0] == 0
    expected = {entry.problem for entry in shipped if (entry.problem.seq, entry.problem.dim) == (197, 64)}
    assert expected and {subject.problem for subject in subjects} == expected


def tensors(shape=(1, 2, 20, 16)):
    return {name: torch.randn(shape, generator=torch.manual_seed(seed)).half() for seed, name in enumerate("qkv")}


def test_a_users_own_tensors_are_checked(verify, family, tmp_path):
    given = tensors()
    given["q"][0, 0, 3] = math.nan
    save_file(given | {"scale": torch.tensor(0.7)}, tmp_path / "dense")
    status, text = verify(
        "--inputs", tmp_path / "dense", "--causal", "--family", family, "--set", "fault=none,too_large"
    )
    assert status == 1
    assert "1 ok, 1 wrong" in text
    assert f"--causal --device cpu --inputs {tmp_path}/dense" in text

    save_file(tensors() | {"attn_mask": torch.randn(20, 20)}, tmp_path / "masked")
    assert verify("--inputs", tmp_path / "masked", "--layout", "blhd")[0] == 0
    offsets = {name: torch.tensor([0, 0, 7, 18]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    save_file(tensors((20, 2, 16)) | offsets, tmp_path / "packed")
    assert verify("--inputs", tmp_path / "packed", "--causal")[0] == 0


def test_a_file_may_pose_a_backward_or_a_paged_call(tmp_path):
    save_file(tensors() | {"d_out": tensors()["q"]}, tmp_path / "backward")
    problem = describe_file(tmp_path / "backward", {"dropout": 0.1, "deterministic": True})
    assert problem == Problem.of(batch=1, heads=2, seq=20, dim=16, backward=True, dropout=0.1, deterministic=True)
    operands, settings = read_inputs(tmp_path / "backward", problem, torch.device("cpu"))
    assert_right((operands.saved_out, operands.saved_lse), operands._replace(d_out=None), settings)

    save_file(tensors() | {"d_out": tensors()["q"], "attn_mask": torch.randn(20, 20)}, tmp_path / "learned")
    assert describe_file(tmp_path / "learned", {"mask_gradient": True}).spec.mask_gradient == "summed"

    pages = {"page_table": torch.tensor([[2, -1], [0, 1]]), "kv_lengths": torch.tensor([3, 7])}
    save_file(tensors((3, 4, 2, 16)) | pages | {"q": torch.ones(2, 1, 4, 16).half()}, tmp_path / "paged")
    problem = describe_file(tmp_path / "paged", {})
    assert problem == Problem.of(requests="2x1/8", heads=4, kv_heads=2, dim=16, page=4)
    assert describe_file(tmp_path / "paged", {"shared_prefix": 4}).shared_prefix == 4


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"valeu": torch.ones(1)}, [], "did you mean 'value'"),
        ({"v": torch.ones(1, 2, 20, 16)}, [], "float16 or bfloat16"),
        ({"k": torch.ones(1, 2, 9, 16).half()}, [], "one length"),
        ({"query": torch.ones(1)}, [], "two names"),
        ({}, ["--seq", 21], "--seq is 21"),
        ({}, ["--backward"], "needs a tensor d_out"),
        ({"d_out": torch.ones(1, 2, 20, 8).half()}, [], "d_out must be (1, 2, 20, 16)"),
        (None, [], "cannot read"),
    ],
)
def test_bad_tensors_are_refused(verify, tmp_path, change, flags, cause):
    save_file(tensors() | change, tmp_path / "in") if change is not None else (tmp_path / "in").write_text("no")
    status, text = verify("--inputs", tmp_path / "in", *flags)
    assert (status, text.count("\n")) == (2, 1)
    assert cause in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--all", "--sample", 2], "not both"),
        (["--family", "cuda_sm90"], "no variant serves"),
        (["--set", "block_mm=64"], "did you mean"),
        (["--table", "shipped", "--sample", 2], "--table names its own"),
    ],
)
def test_bad_choices_are_refused(verify, arguments, cause):
    status, text = verify(*arguments)
    assert status == 2
    assert cause in text
