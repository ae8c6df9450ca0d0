"""Nothing that a file holds reaches the terminal as a control character."""

import pytest

from tests.support.results import run
from tests.support.search import SIX_FLAGS, SimulatedWorker, simulate
from tunekit.terminal import printable

ESCAPES = "a\x1b[2J\x9b31m\x07\u202eb"
SPELT = r"a\x1b[2J\x9b31m\x07\u202eb"


def test_controls_are_spelt_out_and_other_text_stays():
    assert printable(f"{ESCAPES}\ncafé 注意") == f"{SPELT} café 注意"


@pytest.mark.parametrize(
    "command", ["search --shapes s.csv", "report", "refresh", "lookup --shapes s.csv --table results"]
)
def test_no_command_prints_the_escapes_in_a_name(command, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    simulate(monkeypatch, SimulatedWorker(ESCAPES))
    (tmp_path / "s.csv").write_text(f"name,seq,dim\n{ESCAPES},1024,64\n")
    assert run(capsys, "search", *SIX_FLAGS, "--shapes", "s.csv")[0] == 0
    _, out, err = run(capsys, *command.split(), *(SIX_FLAGS if command.startswith("search") else ()))
    assert SPELT in out + err
    assert (out + err).replace("\n", "").isprintable()
