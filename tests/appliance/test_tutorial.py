"""The commands of docs/tutorial.md, run as they stand."""

import re
import shlex
import shutil
from textwrap import indent

import pytest
from helpers import ROOT, read_reports

from bitproof.cli import main
from bitproof.report.causes import causes

TEXT = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", TEXT, re.DOTALL)


def test_its_code_is_that_of_the_examples():
    sources = [path.read_text() for path in (ROOT / "examples").glob("my_*.py")]
    assert all(len(source.splitlines()) < 30 for source in sources)
    assert [sum(code in source for source in sources) for code in blocks("python")] == [1, 1]


@pytest.mark.long
def test_its_commands_do_what_it_says(tmp_path, monkeypatch, capsys):
    for path in (ROOT / "examples").glob("my_*"):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BITPROOF_RESULTS", raising=False)
    commands = "".join(blocks("sh")).splitlines()
    for line in commands:
        assert main(shlex.split(line, comments=True)[1:]) == int("# exits 1" in line), line
    output = capsys.readouterr().out
    assert "failed -> known: whole-gradient-counted-per-rank" in output
    assert "plain_among_shards" in (tmp_path / "results/report.html").read_text()
    assert read_reports(tmp_path / "mine/numerics")[0].counts()["passed"] > 30

    source = tmp_path / "my_backend.py"
    source.write_text(source.read_text().replace("amax.new_tensor(448) / amax", "448 / amax"))
    again = shlex.split(commands[-2])[1:]
    assert main(again) == 1
    output += capsys.readouterr().out
    (cause,) = causes(read_reports(tmp_path / "mine/numerics")[0].cases)
    assert cause.case.harm == "other-bits"
    assert all(block in output for block in blocks("text"))
    assert main([*again, "--fail-on", "more-error", "--case", "quantize/*"]) == 0
    source.write_text(f"{source.read_text()}\n{indent(cause.case.define, '    ')}\n")
    assert main(again) == 0
