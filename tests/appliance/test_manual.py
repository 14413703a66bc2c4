"""The manual's programs and commands run as they stand, and its links and tables are current."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from textwrap import indent

import pytest
from exporting import by_compressed_tensors, make_original
from helpers import ROOT, read_reports

from bitproof.cli import main
from bitproof.report.causes import causes

PAGES = [*sorted(ROOT.glob("docs/*.md")), ROOT / "README.md", ROOT / "CHANGELOG.md"]
TUTORIAL = ROOT / "docs/backends.md"
ONE_RANK = """import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
SCRIPT = """import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + int(os.environ["RANK"]))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def blocks(language, page=TUTORIAL):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("s[ru]*/**/*.py"), ROOT / "Dockerfile", ROOT / "scripts/lib.sh"]
    named = {name for file in files for name in re.findall(r"docs/\S+\.md", file.read_text())}
    assert named
    assert {ROOT / name for name in named} <= set(PAGES)


def test_its_tables_are_those_of_their_sources():
    tables = runpy.run_path(ROOT / "scripts/tables.py")
    text = "".join(page.read_text() for page in PAGES)
    assert sorted(re.findall(r"<!-- table: (\w+)", text)) == sorted(tables["TABLES"])
    assert tables["refreshed"](text) == text, "run python scripts/tables.py"


def test_it_quotes_the_examples_as_they_are():
    assert blocks("python")[0] in (ROOT / "examples/my_backend.py").read_text()
    assert blocks("toml", ROOT / "docs/findings.md") == [
        (ROOT / "examples/my_findings.toml").read_text()
    ]


def test_its_programs_run():
    programs = [code for page in PAGES for code in blocks("python", page)]
    assert len(programs) > 5
    ending = "dist.destroy_process_group()"
    subprocess.run([sys.executable, "-c", "".join([ONE_RANK, *programs, ending])], check=True)


@pytest.mark.long
def test_its_other_commands_pass(tmp_path, monkeypatch):
    """To be quick, they run on two ranks and a part of numerics, and no model is downloaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BITPROOF_RESULTS", raising=False)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")  # for torchrun
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/fp8-fsdp2.yaml", "config.yaml")
    (tmp_path / "train.py").write_text(SCRIPT)
    by_compressed_tensors(
        make_original(tmp_path / "my-model"), tmp_path / "my-model-fp8", "FP8_DYNAMIC"
    )
    shell = "".join(code for page in PAGES if page != TUTORIAL for code in blocks("sh", page))
    shell = shell.replace(
        "--nproc-per-node 8", "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    )
    lines = re.findall(r"(?m)^bitproof (?!.*OPTIONS)(.*)", shell)
    assert len(lines) > 10
    for words in dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines):
        more = ["--check"] * (words[0] == "train") + ["--case=shape/*"] * ("numerics" in words)
        assert main([*words, *more]) == 0, words


@pytest.mark.slow
def test_the_commands_for_code_of_your_own_do_what_it_says(tmp_path, monkeypatch, capsys):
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
