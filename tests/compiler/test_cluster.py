import signal
import subprocess
import sys
import threading

import pytest

import tunekit
from tests.support.cluster import ROOT, running_cluster, wait_for
from tunekit.cli import main
from tunekit.cli.search_progress import Progress
from tunekit.tuning.search.search import Search
from tunekit.tuning.store.log import read_logs

pytest.importorskip("distributed")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def cluster(tmp_path):
    with running_cluster(tmp_path / "cluster") as cluster:
        yield cluster


def test_a_lost_workers_problem_is_finished_by_the_other(cluster, tmp_path):
    doomed, _ = cluster.add_worker(**NO_GPU), cluster.add_worker(**NO_GPU)
    cluster.wait_for_workers(2)
    results = tmp_path / "results"
    results.mkdir()

    def kill_once_trials_arrive():
        wait_for(lambda: read_logs(results).trials)
        doomed.kill()

    threading.Thread(target=kill_once_trials_arrive, daemon=True).start()
    with pytest.warns(UserWarning, match="was lost; .* goes on elsewhere"):
        tunekit.search(seq=[130, 140], dim=16, family="triton", trials=3, results=results, scheduler=cluster.address)
    history = read_logs(results)
    assert len(history.trials) == len({trial.identity for trial in history.trials}) == 6
    entries = sorted((entry.problem.seq, entry.gpu, entry.family) for entry in tunekit.load_table(results))
    assert entries == [(130, "cpu-interpreter", "triton"), (140, "cpu-interpreter", "triton")]
    assert not list(cluster.folder.rglob("*.jsonl"))


@pytest.mark.parametrize("silent", ["worker", "scheduler"])
def test_a_stopped_process_does_not_outlast_the_time_limit(cluster, tmp_path, capsys, monkeypatch, silent):
    """Were it waited for, the search would end only when Dask gives a worker up, after five minutes."""
    monkeypatch.setattr("tunekit.tuning.workers.cluster._SILENT_SECONDS", 10**6)
    worker = cluster.add_worker(**NO_GPU)
    cluster.wait_for_workers(1)

    def stop_and_reach_the_limit(self, task):
        if task.trials:
            {"worker": worker, "scheduler": cluster.processes[0]}[silent].send_signal(signal.SIGSTOP)
            monkeypatch.setattr(Search, "_deadline", property(lambda _: 0.0), raising=False)

    monkeypatch.setattr(Progress, "measured", stop_and_reach_the_limit)
    flags = ["--seq", "130", "--dim", "16", "--family", "triton", "--trials", "40", "--time-limit", "3600"]
    status = main(["search", *flags, "--scheduler", cluster.address, "--results", str(tmp_path / "results")])
    cause = {"worker": "has no winner yet, but its trials are kept", "scheduler": "the Dask scheduler has gone"}
    assert cause[silent] in capsys.readouterr().err and status == (2 if silent == "scheduler" else 0)
    assert read_logs(tmp_path / "results").trials


def test_a_worker_with_another_version_is_refused(cluster, tmp_path, capsys):
    (tmp_path / "old" / "tunekit").mkdir(parents=True)
    (tmp_path / "old" / "tunekit" / "__init__.py").touch()
    (tmp_path / "old" / "tunekit" / "version.py").write_text('__version__ = "0.0.1"')
    cluster.add_worker(PYTHONPATH=str(tmp_path / "old"))
    assert main(["search", "--scheduler", cluster.address, "--results", str(tmp_path / "results")]) == 2
    assert "is refused: it has tunekit 0.0.1" in capsys.readouterr().err


def test_a_lost_scheduler_gets_one_line(cluster, tmp_path):
    command = [sys.executable, "-m", "tunekit", "search", "--scheduler", cluster.address, "--results", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as search:
        assert "Waiting" in search.stderr.readline()
        cluster.processes[0].kill()
        assert search.stderr.read() == "error: the Dask scheduler has gone; the trials so far are kept\n"
    assert search.returncode == 2


@pytest.mark.parametrize("address", ["", "not an address", "tcp://127.0.0.1"])
def test_a_malformed_address_is_refused_before_dask_sees_it(monkeypatch, capsys, address):
    monkeypatch.delattr("distributed.Client")
    assert main(["search", "--scheduler", address]) == 2
    assert capsys.readouterr().err == f"error: a scheduler's address is like tcp://HOST:8786, not {address!r}\n"


@pytest.mark.gpu
def test_a_worker_with_a_gpu_makes_that_gpus_entry(cluster, tmp_path):
    import torch

    cluster.add_worker()
    trials = tunekit.search(seq=256, dim=64, batch=2, trials=4, results=tmp_path, scheduler=cluster.address)
    (entry,) = tunekit.load_table(tmp_path)
    assert entry.gpu == torch.cuda.get_device_name() and entry.problem.batch == 2 and entry.sdpa_us
    assert len(trials) == 4 and "ok" in set(trials.status)
