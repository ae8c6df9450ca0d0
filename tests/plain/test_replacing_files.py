import os
import stat

import pytest

from tests.support.results import entry, final, logged, problem, run, trial
from tunekit.select.bundle import write_bundle
from tunekit.shapes import Shape, write_shapes
from tunekit.table import Table
from tunekit.tuning.store.derive import update_table


def command(*arguments):
    def write(path, capsys):
        results = logged(path.parent / "results", trial(), final())
        assert run(capsys, *arguments, path, "--results", results)[0] == 0

    return write


def bundle(path, _):
    (path.parent / "bundle.json").touch()
    write_bundle(Table([entry(gpu="cpu-interpreter", arch="cpu")]), path.parent)


WRITERS = {
    "export": ("t.json", command("export", "--out")),
    "export csv": ("t.csv", command("export", "--out")),
    "report": ("t.csv", command("report", "--csv")),
    "record": ("s.csv", lambda path, _: write_shapes(path, [Shape(problem())])),
    "search": ("best.json", lambda path, _: update_table(logged(path.parent, final()))),
    "bundle": ("best.json", bundle),
    "manifest": ("bundle.json", bundle),
}


@pytest.mark.filterwarnings("ignore:.*truncated or not JSON")
@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_keeps_its_mode_and_a_link_stays_one(tmp_path, capsys, writer, linked, mode):
    name, write = WRITERS[writer]
    file = tmp_path / ("elsewhere" if linked else name)
    file.write_text("old")
    file.chmod(mode)
    if linked:
        (tmp_path / name).symlink_to(file)
    write(tmp_path / name, capsys)
    assert file.read_text() != "old"
    assert (stat.S_IMODE(file.stat().st_mode), (tmp_path / name).is_symlink()) == (mode, linked)


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_shapes(tmp_path / "s.csv", [Shape(problem())])
    assert (tmp_path / "s.csv").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner(tmp_path):
    (file := tmp_path / "s.csv").touch()
    os.chown(file, 1234, 5678)
    write_shapes(file, [Shape(problem())])
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)
