"""Odd paths and configs get a short message that names the cause, and get it quickly."""

from pathlib import Path

import pytest

from bitproof.cli import main
from bitproof.errors import BadInput
from bitproof.train.config.document import read_document
from bitproof.train.data.text import read_lines

BASE = "base_model: org/model\ndatasets:\n  - path: org/data\n    type: alpaca\nlearning_rate: 1\n"
NOBODY = "~no-such-user"
LONG = "x" * 300


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags, file="c.yaml"):
        (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
        assert main(["train", file, "--check", *flags]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("path", [f"{NOBODY}/x", f"./{LONG}"], ids=["user", "long"])
@pytest.mark.parametrize(
    "flag",
    [
        "--output-dir=PATH",
        "--base-model=PATH",
        "--resume-from-checkpoint=PATH",
        "--capture=PATH",
        "--datasets=[{path: PATH, type: alpaca}]",
    ],
)
def test_a_path_that_cannot_exist_is_named(refusal, flag, path):
    said = refusal(BASE, flag.replace("PATH", path))
    assert (NOBODY if "~" in path else "File name too long") in said


@pytest.mark.parametrize("path", [f"{NOBODY}/c.yaml", LONG], ids=["user", "long"])
def test_a_config_that_cannot_exist_is_named(refusal, path):
    assert f"cannot read {path}" in refusal(BASE, file=path)


@pytest.mark.parametrize(
    "text",
    [
        BASE.replace("base_model: ", "base_model:\xa0"),
        BASE.replace("path: ", "path:\xa0"),
        BASE.replace("    type", "\xa0\xa0\xa0\xa0type"),
        BASE.replace("rate: ", "rate:\xa0"),
        BASE.replace("rate: ", "rate:\xa0") + "seed: 1\n",
        BASE + "fsdp_config:\n  offload_params:\xa0true\n",
        "base_model:\xa0org/model\n",
    ],
    ids=range(7),
)
def test_a_no_break_space_is_shown(refusal, text):
    assert r"\xa0" in refusal(text)


def test_a_no_break_space_inside_a_value_is_text(tmp_path):
    (tmp_path / "c.yaml").write_text("a: b\xa0c\nd: |\n  e:\xa0f\n", encoding="utf-8")
    notes = []
    assert read_document(tmp_path / "c.yaml", notes) == {"a": "b\xa0c", "d": "e:\xa0f\n"}
    assert not notes


def test_a_nul_is_named(tmp_path):
    (tmp_path / "x.csv").write_bytes(b"a,b\n1,\0\n")
    with pytest.raises(BadInput, match="line 2: a NUL"):
        list(read_lines(tmp_path / "x.csv"))


@pytest.mark.parametrize(
    "text",
    ["tokens: [" + "a," * 500_000 + "]", "tokens:\n" + "- a\n" * 200_000, "a: " + "[" * 500_000],
    ids=["flow", "block", "deep"],
)
def test_a_config_over_a_limit_is_refused_before_its_end_is_parsed(refusal, text):
    assert "over 32 levels or 100000 values" in refusal(BASE + text + "\n\t}{ not YAML")


def test_an_endless_config_is_refused():
    with pytest.raises(BadInput, match="over the limit of 1 MB"):
        read_document(Path("/dev/zero"), [])
