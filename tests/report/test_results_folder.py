"""A results folder never shows a stale or partial run as passed, and keeps the user's files."""

import errno
from pathlib import Path

import numpy as np
import pytest
from samples import case, report, saved, training

from bitproof.cli import main
from bitproof.formats import E4M3
from bitproof.judge.check import CastInput
from bitproof.report.folder import claim
from bitproof.stored.golden.writing import save_vector

WRONG_USE = ("check", "numerics", "--seed", "-1", "--results")


@pytest.fixture
def green(tmp_path):
    """A passed run, with the pages of the folder and of the session."""
    saved(tmp_path, report(case()))
    assert main(["report", str(tmp_path)]) == main(["report", str(tmp_path / "numerics")]) == 0
    return tmp_path


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def summary(folder):
    assert main(["report", str(folder)]) == 0
    return (folder / "summary.md").read_text()


def test_a_new_run_takes_the_old_pages_away(green):
    assert main([*WRONG_USE, str(green)]) == 2
    assert names(green) == {f"numerics/{n}" for n in ("report.json", "junit.xml", "pytest.log")}


def test_only_our_own_files_are_removed(tmp_path, capsys):
    folder = tmp_path / "numerics"
    for name in ("01-stale", "02-input", "03-annotated", "04-original"):
        save_vector(folder / "failures" / name, CastInput(np.ones(1, np.float32), E4M3))
    (folder / "failures/04-original").rename(folder / "failures/04-renamed")
    for name in ("summary.md", "numerics/failures/03-annotated/notes", "numerics/failures/mine"):
        (tmp_path / name).write_text("mine")
    before = names(tmp_path)
    with claim(folder, [folder / "failures/02-input"]):
        pass
    assert names(tmp_path) - {"numerics/pytest.log"} == {n for n in before if "stale" not in n}
    assert main(["report", str(tmp_path)]) == 2
    assert "summary.md is not a page that bitproof wrote" in capsys.readouterr().err
    assert (tmp_path / "summary.md").read_text() == "mine"


def test_a_second_run_at_once_is_refused_and_touches_nothing(tmp_path, capsys):
    with claim(tmp_path / "numerics", []):
        assert main([*WRONG_USE, str(tmp_path)]) == 2
        assert names(tmp_path) == {"numerics/pytest.log"}
    assert "another run is writing to" in capsys.readouterr().err


@pytest.mark.parametrize("too_much", ["pytest.log", "report.json", "junit.xml"])
def test_a_full_disk_leaves_nothing_green(green, monkeypatch, capsys, too_much):
    write = Path.write_bytes

    def fill(path, data):
        write(path, data[:10])
        if too_much in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert main([*WRONG_USE, str(green)]) == 3
    assert "No space left on device" in capsys.readouterr().err
    assert names(green) <= {"numerics/pytest.log"}


@pytest.mark.parametrize("left", ["junit.xml", "pytest.log"])
def test_a_session_without_its_report_is_incomplete(green, left):
    saved(green, training())
    (green / "e2e-fp8/pytest.log").touch()
    for file in (green / "e2e-fp8").iterdir():
        if file.name != left:
            file.unlink()
    assert summary(green).startswith("# bitproof: incomplete")


def test_a_report_beside_the_sessions_hides_none_of_them(green):
    saved(green, report(session="grad-norm", status="incomplete"))
    (green / "report.json").write_bytes((green / "numerics/report.json").read_bytes())
    assert summary(green).startswith("# bitproof: incomplete")


def test_the_results_of_other_tools_are_no_session(green):
    (green / "unit").mkdir()
    (green / "unit/junit.xml").write_text('<testsuites name="pytest tests"/>')
    assert summary(green).startswith("# bitproof: passed")


def test_a_session_from_another_stack_is_pointed_out(green):
    later = {"started": "2026-02-01T00:00:00+00:00", "stack": {"torch": "2.14.1"}}
    saved(green, report(case(), session="grad-norm", **later))
    assert "numerics is from an earlier run than grad-norm, with torch 2.13.0" in summary(green)


def test_paths_that_the_system_rejects_get_a_message(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*WRONG_USE, "~no-such-user/out"]) == 2
    assert main([*WRONG_USE, "x" * 300]) == 2
    assert main(["verify", "x" * 300]) == 2
    assert capsys.readouterr().err.count("File name too long") == 2
