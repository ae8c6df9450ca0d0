"""Whole searches with the real worker and real kernels."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import tunekit
from tests.support.cluster import ROOT, wait_for
from tunekit.cli import main
from tunekit.tuning.store.log import read_logs


def test_a_search_survives_kill_and_ctrl_c_and_distrusts_an_edited_template(tmp_path):
    family, results = shutil.copytree(ROOT / "examples" / "my_family", tmp_path / "family"), tmp_path / "results"
    results.mkdir()

    def start(*flags):
        command = [sys.executable, "-m", "tunekit", "search", "--seq", "100", "--dim", "16", "--devices", "cpu"]
        command += ["--family", family, "--results", results, "--set", "block_m=32,64,128 block_n=32,64,128", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes)

    def interrupt(process, how):
        before = len(read_logs(results).trials)
        wait_for(lambda: len(read_logs(results).trials) > before or process.poll() is not None)
        os.killpg(process.pid, how)
        return process.communicate(timeout=240)  # a worker that outlived it would hold the pipes open

    _, err = interrupt(start("--exhaustive"), signal.SIGKILL)
    assert err.startswith("These times tell nothing about a GPU")
    survivors = len(read_logs(results).trials)

    _, err = interrupt(resumed := start("--exhaustive"), signal.SIGINT)
    assert resumed.returncode == 0 and f"{survivors} of 9 trials are done" in err and "best so far" in err
    trials, (entry,) = read_logs(results).trials, tunekit.load_table(results)
    assert 0 < survivors < len(trials) == len({trial.identity for trial in trials}) < 9
    assert (entry.gpu, entry.family, entry.problem.batch, entry.problem.heads) == ("cpu-interpreter", "my_family", 1, 1)

    template = family / "attention.py.j2"
    template.write_text(template.read_text().replace("result.to(DTYPE)", "(result * 1.05).to(DTYPE)"))
    _, err = (edited := start("--trials", "2")).communicate(timeout=240)
    assert edited.returncode == 1 and "all 2 variants failed (2 wrong)" in err
    assert f"{len(trials)} earlier trials of another template" in err


@pytest.mark.gpu
def test_a_search_on_a_gpu_fills_a_table_that_refreshes(tmp_path, capsys):
    flags = ["--seq", "256,512", "--dim", "64", "--batch", "2", "--results", str(tmp_path)]
    assert main(["search", *flags, "--trials", "6", "--devices", "0"]) == 0
    assert tunekit.load_table(tmp_path).lookup(seq=512, dim=64, batch=2).match == "exact"
    trials = tunekit.load_results(tmp_path)
    assert len(trials) == 12 and set(trials.status) <= {"ok", "rejected"}
    assert main(["refresh", *flags]) == 0
    assert " failed (" not in capsys.readouterr().out
