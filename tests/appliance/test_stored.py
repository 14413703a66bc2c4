"""What the releases at 95bafc4 and 7d82f06 stored still opens. test_train.py resumes their runs."""

import json
import shutil

import jsonschema
import pytest
import torch
from helpers import ROOT, SCHEMA

from bitproof.cli import main
from bitproof.report.model import Report
from bitproof.train.output.earlier import moved_checkpoint

DATA = ROOT / "tests/data"


@pytest.mark.parametrize(
    "file", sorted(DATA.glob("reports/*/*.json")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_a_report_opens_whole_and_gives_a_page_and_a_diff(file, tmp_path):
    stored = json.loads(file.read_text())
    jsonschema.validate(stored, SCHEMA)
    assert Report(**stored).model_dump(mode="json", exclude_unset=True) == stored
    (tmp_path / file.stem).mkdir()
    shutil.copy(file, tmp_path / file.stem / "report.json")
    assert main(["report", str(tmp_path)]) == 0
    assert file.stem in (tmp_path / "report.html").read_text()
    assert main(["diff", str(file), str(tmp_path)]) == 0


def test_pickled_layers_and_tensors_open():
    saved = torch.load(DATA / "pickled-v1.pt", weights_only=False)
    for layer, y in saved["layers"]:
        assert torch.equal(layer(saved["x"]), y)
    for q, values in saved["quantized"]:
        assert torch.equal(q.dequantize(), values)


def test_a_checkpoint_that_was_set_aside_is_found(tmp_path):
    place = shutil.copytree(DATA / "training-v2/earlier-run-1", tmp_path / "earlier-run-1")
    assert moved_checkpoint(tmp_path / "checkpoint-1") == place / "checkpoint-1"
