"""`tunekit run`, on scripts that know nothing of tunekit."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support.flash import write_flash_attn
from tests.support.results import entry, table_file
from tunekit import api
from tunekit.cli import main
from tunekit.cli.run_report import report_gain
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.shapes import Shape, read_shapes
from tunekit.tuning.search import gain
from tunekit.tuning.search.search import Task
from tunekit.tuning.workers.outcomes import Candidate, Outcome, Race, Timing

ATTENDING = """
import os, sys
assert "torch" not in sys.modules
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

for keys in (1001, 1002, 1003):
    x = torch.zeros(1, 2, keys, 64, dtype=torch.float16)
    sdpa(x[:, :, :1], x, x)
sdpa(x[:, :, :1], x[:, :, :2], x[:, :, :2])
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site:{request.config.rootpath}")


def test_the_script_keeps_its_arguments_output_and_exit_status(tmp_path, capfd):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('own sitecustomize')")
    (tmp_path / "s.py").write_text("import sys; print(__name__, sys.argv); print('\\x1b[1m', file=sys.stderr); exit(7)")
    assert main(["run", "s.py", "--tune", "-h", "two words"]) == 7
    out, err = capfd.readouterr()
    assert out == "own sitecustomize\n__main__ ['s.py', '--tune', '-h', 'two words']\n"
    assert err.startswith("\x1b[1m\ntunekit: no attention call was counted, since the script did not import torch")


def test_batch_invariance_is_asked_of_the_script_and_its_processes(tmp_path, capfd):
    (tmp_path / "s.py").write_text("import os; print(os.environ.get('TUNEKIT_BATCH_INVARIANT'))")
    assert main(["run", "--batch-invariant", "s.py"]) == main(["run", "s.py"]) == 0
    assert capfd.readouterr().out == "1\nNone\n"


def test_a_script_that_a_refused_call_ends_is_not_said_to_have_made_none(tmp_path, capfd):
    (tmp_path / "s.py").write_text(ATTENDING)
    assert main(["run", "--batch-invariant", "s.py"]) == 1
    err = capfd.readouterr().err
    assert "no kernel can make this call batch-invariant" in err
    assert err.endswith("no attention call was counted, since the script failed before any was served\n")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{ATTENDING}os._exit(0)", "the script was killed, called os._exit"),
        ("import torch; torch.nn.MultiheadAttention(8, 1)(*torch.ones(3, 2, 8))", "pass need_weights=False"),
        ("import torch, flash_attn.flash_attn_interface", "add --flash-attn"),
    ],
    ids=["cut off", "torch.nn", "flash-attn"],
)
def test_a_run_with_no_call_says_why(tmp_path, capfd, script, cause):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "flash_attn_interface.py").touch()
    (tmp_path / "s.py").write_text(script)
    assert main(["run", "s.py"]) == 0
    err = capfd.readouterr().err
    assert "no attention call was counted" in err and cause in err


def test_a_module_runs_with_its_own_flags(tmp_path, capfd):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__main__.py").write_text(f"{ATTENDING}print(__package__, sys.argv[1:])")
    assert main(["run", "-m", "package", "--tune", "-m", "x"]) == 0
    out, err = capfd.readouterr()
    assert out == "package ['--tune', '-m', 'x']\n" and "kernels served 0 of 4" in err


OTHER_INTERFACES = """
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.attention.varlen import varlen_attn
from flash_attn import flash_attn_func
from tests.support import flash

torch.library.impl("aten::_flash_attention_forward", "cpu", flash.forward)
offsets, rows = torch.tensor([0, 1], dtype=torch.int32), x[0, :1, :2]
varlen_attn(rows, rows, rows, offsets, offsets, 1, 1)
for _ in range(2):
    flash_attn_func(rows[None], rows[None], rows[None])
with torch.no_grad():
    torch.nn.MultiheadAttention(4, 2, batch_first=True).eval()(*[torch.ones(1, 1, 4)] * 3)
flex_attention(x, x, x)
"""


def test_the_calls_of_each_interface_are_counted(tmp_path, capfd):
    write_flash_attn(tmp_path / "site")
    (tmp_path / "s.py").write_text(ATTENDING + OTHER_INTERFACES)
    assert main(["run", "s.py"]) == 0
    assert capfd.readouterr().err.splitlines()[-8:-2] == [
        "tunekit: kernels served 0 of 9 attention calls (0%)",
        "tunekit:   flash-attn: 0 of 2",
        "tunekit:   flex_attention: 0 of 1",
        "tunekit:   torch.nn's fast path: 0 of 1",
        "tunekit:   varlen_attn: 0 of 1",
        "tunekit:   SDPA and tunekit's own functions: 0 of 4",
    ]


FOR_FLASH_ATTN = """
import importlib.metadata
import flash_attn, torch
from flash_attn.bert_padding import unpad_input
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

assert importlib.metadata.version("flash_attn") == flash_attn.__version__
assert importlib.metadata.packages_distributions()["flash_attn"][0] == "flash-attn"
qkv = torch.ones(2, 4, 3, 1, 8).half()
flash_attn.flash_attn_qkvpacked_func(qkv)
tokens, _, offsets, longest, _ = unpad_input(qkv, torch.ones(2, 4))
flash_attn_varlen_qkvpacked_func(tokens, offsets, longest)
"""


def test_flash_attn_is_stood_in_for_only_when_asked(tmp_path, capfd):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    (tmp_path / "s.py").write_text(FOR_FLASH_ATTN)
    assert main(["run", "s.py"]) == 1
    assert "undefined symbol" in capfd.readouterr().err
    assert main(["run", "--flash-attn", "s.py"]) == 0
    assert "kernels served 0 of 2 attention calls" in capfd.readouterr().err


FOR_TRANSFORMERS = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=50, num_hidden_layers=1, hidden_size=256, num_attention_heads=2, intermediate_size=64
)
tokens, mask = torch.randint(50, (2, 512), device="cuda"), torch.ones(2, 512, device="cuda", dtype=torch.long)
mask[0, :100] = 0
logits = []
for name in ("eager", "flash_attention_2"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16, attn_implementation=name)
    with torch.no_grad():
        logits.append(model.cuda()(tokens, attention_mask=mask).logits[mask.bool()])
torch.testing.assert_close(*logits, atol=1e-2, rtol=0)
"""


@pytest.mark.gpu
def test_transformers_takes_the_stand_in_for_flash_attn(tmp_path, capfd):
    (tmp_path / "s.py").write_text(FOR_TRANSFORMERS)
    assert main(["run", "--flash-attn", "s.py"]) == 0
    assert "kernels served 1 of 1 attention calls" in capfd.readouterr().err


def test_a_killed_script_gives_a_shells_status(tmp_path):
    (tmp_path / "s.py").write_text("import os; os.kill(os.getpid(), 15)")
    assert main(["run", "s.py"]) == 143


WAITING = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while True:
    print(int(signal.sigwait(signal.valid_signals())), flush=True)
"""


@pytest.fixture
def waiting(tmp_path):
    """The command in a process group of its own, over a script that prints each signal that it gets."""
    (tmp_path / "s.py").write_text(WAITING)
    command = [sys.executable, "-m", "tunekit", "run", "s.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_for_the_command_or_its_group_reaches_the_script_once(waiting, number):
    for send in (os.kill, os.killpg, os.kill):
        send(waiting.pid, number)
        assert waiting.stdout.readline() == f"{number:d}\n"
        time.sleep(0.2)  # for a second one to arrive
        waiting.send_signal(signal.SIGUSR1)
        assert waiting.stdout.readline() == f"{signal.SIGUSR1:d}\n"


def test_the_script_dies_with_the_command(waiting):
    waiting.kill()
    assert waiting.communicate(timeout=30)[0] == ""  # the pipe closes only when the script has gone


POOL = """
import multiprocessing
def attend(_):
    import torch
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8).half())
if __name__ == "__main__":
    {imports}
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        pool.map(attend, range(10))
"""


@pytest.mark.parametrize(("method", "imports"), [("fork", "import torch"), ("spawn", "")])
def test_the_calls_of_a_pool_are_counted_though_it_terminates_its_workers(tmp_path, capfd, method, imports):
    (tmp_path / "s.py").write_text(POOL.format(method=method, imports=imports))
    assert main(["run", "--record", "shapes.csv", "s.py"]) == 0
    assert "kernels served 0 of 10 attention calls" in capfd.readouterr().err
    assert [shape.calls for shape in read_shapes("shapes.csv")] == [10]


def test_counts_that_cannot_be_written_take_one_line(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    (tmp_path / "s.py").write_text(ATTENDING + no_room)
    result = subprocess.run([sys.executable, "-m", "tunekit", "run", "s.py"], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert result.stderr.count("cannot write this process's counts") == 1 and "File too large" in result.stderr


@pytest.mark.parametrize(("ending", "status"), [("", 2), ("exit(7)", 7)])
def test_a_recording_that_cannot_be_written_leaves_the_scripts_failure_alone(tmp_path, capfd, ending, status):
    (tmp_path / "s.py").write_text(f"{ATTENDING}os.mkdir('shapes.csv')\n{ending}")
    assert main(["run", "--record", "shapes.csv", "s.py"]) == status
    assert capfd.readouterr().err.endswith("tunekit: cannot write shapes.csv: Is a directory\n")


def test_calls_of_a_child_process_are_counted_recorded_and_tuned(tmp_path, capfd, monkeypatch):
    searches = []
    monkeypatch.setattr(api, "run_search", lambda *arguments: searches.append(arguments) or [])
    (tmp_path / "child.py").write_text(ATTENDING)
    (tmp_path / "s.py").write_text("import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)")
    assert main(["run", "--record", "shapes.csv", "--tune", "--time-limit", "9", "--results", "r", "s.py"]) == 0
    out, err = capfd.readouterr()
    assert out == ""
    assert "kernels served 0 of 4 attention calls (0%)" in err
    assert "PyTorch served 4, since the tensors are on cpu: move the model to an NVIDIA GPU" in err
    costly, cheap = read_shapes("shapes.csv")
    assert (costly.problem, costly.calls) == (Problem.of(batch=1, heads=2, seq=1, kv_seq=1002, dim=64), 3)
    assert cheap.problem.kv_seq == 2
    ((shapes, _, results, _, time_limit),) = searches
    assert ([shape.problem for shape in shapes], results.name, time_limit) == ([costly.problem], "r", 9)


@pytest.mark.parametrize(
    ("tuned_us", "line"),
    [
        (50.0, "gained 1.25x: this run's calls of the tuned problems take 3.200 ms"),
        (99.0, "gained nothing: this run's calls of the tuned problems take 4.000 ms"),
    ],
    ids=["faster", "within the noise"],
)
def test_the_gain_is_that_of_a_race_with_the_shipped_config_weighted_by_calls(monkeypatch, capsys, tuned_us, line):
    winner, target = Candidate("triton", {"block_m": 1}), for_arch("sm_90")._replace(gpu="NVIDIA H100 80GB HBM3")

    def final(problem, candidates):
        assert {each.family for each in candidates} == {"triton", "cuda_sm90"}
        times = {each: tuned_us if each == winner and problem.dim == 64 else 100.0 for each in candidates}
        return Race([Outcome(each, "ok", timing=Timing(us, 2.0)) for each, us in times.items()], Timing(500.0, 0), None)

    monkeypatch.setattr(gain, "Worker", lambda: contextlib.nullcontext(SimpleNamespace(final=final)))
    shapes = [Shape(Problem.of(seq=2048, dim=dim), calls=calls) for dim, calls in ((64, 16), (128, 24))]
    report_gain(*gain.gain_of([Task(shape, target, 1, final=SimpleNamespace(winner=winner)) for shape in shapes]))
    assert line in capsys.readouterr().err


FORKING = """
import multiprocessing, os
def attend():
    import torch
    torch.set_num_threads(1)  # a pool of OpenMP threads would hang a later fork
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8).half())
def attend_in_a_fork():
    child = multiprocessing.get_context("fork").Process(target=attend)
    child.start()
    child.join()
attend_in_a_fork()
attend()
attend_in_a_fork()
if os.fork():
    os.wait()
else:
    attend()
"""


def test_each_call_of_a_forking_script_counts_once(tmp_path, capfd):
    (tmp_path / "s.py").write_text(FORKING)
    assert main(["run", "--record", "shapes.csv", "s.py"]) == 0
    assert "kernels served 0 of 4 attention calls" in capfd.readouterr().err
    assert [shape.calls for shape in read_shapes("shapes.csv")] == [4]


def test_a_script_may_reach_for_tunekit_before_torch_and_reset_its_stats(tmp_path, capfd):
    script = "from tunekit import attention, stats; import torch; attention(*torch.ones(3, 1, 2, 8)); stats(reset=True)"
    (tmp_path / "s.py").write_text(script)
    assert main(["run", "s.py"]) == 0
    assert "kernels served 0 of 1 attention calls" in capfd.readouterr().err


def test_later_runs_are_given_the_tuned_table_under_the_named_one(tmp_path, capfd):
    (tmp_path / "r").mkdir()
    for path in ("t.json", "r/best.json"):
        table_file(tmp_path / path, entry())
    (tmp_path / "s.py").write_text("import os; print(os.environ['TUNEKIT_TABLE'])")
    assert main(["run", "--table", "t.json", "--results", "r", "s.py"]) == 0
    assert capfd.readouterr().out == f"{tmp_path}/t.json:{tmp_path}/r\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gone.py", "gone.py: No such file"),
        ("python3 s.py", "leave out `python3`"),
        ("env s.py", "give its path, /"),
        ("--table gone.json s.py", "gone.json: No such file"),
        ("--record no/shapes.csv s.py", "cannot write no/shapes.csv"),
        ("--record s.py s.py", "would overwrite s.py"),
        ("--record link.csv s.py", "would overwrite link.csv"),
        ("--record t.json s.py t.json", "would overwrite t.json"),
        ("--record t.json --table t.json s.py", "would overwrite t.json"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(tmp_path, capfd, line, cause):
    (tmp_path / "s.py").write_text("print('ran')")
    (tmp_path / "link.csv").symlink_to("s.py")
    table_file(tmp_path / "t.json", entry())
    assert main(["run", *line.split()]) == 2
    out, err = capfd.readouterr()
    assert out == "" and cause in err
