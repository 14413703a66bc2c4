"""`--tensors`: a user's own safetensors."""

import json

import pytest
import torch
from helpers import run_suite
from safetensors.torch import save_file

from bitproof.errors import BadInput
from bitproof.stored.tensors import list_tensors


def test_a_model_folder_of_odd_tensors(tmp_path):
    model = tmp_path / "my model"
    model.mkdir()
    save_file(
        {"w": torch.randn(64, 96).bfloat16(), "ids": torch.arange(4)}, model / "a.safetensors"
    )
    odd = {
        "w": torch.zeros(32, 32),
        "<b>[red] ü\n" + "n" * 300: torch.randn(2, 3, 5).half(),
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 4),
    }
    save_file(odd, model / "b.safetensors")
    (model / "._a.safetensors").write_bytes(b"left by macOS")
    run = run_suite(tmp_path, "--tensors", model, "--case", "tensor/*")
    assert run.code == 0, run.output
    ours = [case.verdict for case in run.report.cases if case.backend == "bitproof"]
    assert ours == ["passed"] * 5 * 7
    assert run.case("tensor/file-a:ids").verdict == "skipped"
    assert "1 of the 6 tensors" in run.output
    assert run.case("tensor/torchao-nvfp4-b:w").findings == ["torchao-nvfp4-zero-tensor"]


def with_missing_shard(file):
    index = {"weight_map": {"w": file.name, "v": "second.safetensors"}}
    file.with_name("model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is truncated"),
        (lambda file: file.write_bytes(b""), "is truncated"),
        (
            lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda file: file.unlink(), "holds no .safetensors file"),
        (lambda file: save_file({"ids": torch.arange(4)}, file), "holds no float32"),
        (with_missing_shard, "second.safetensors is missing"),
    ],
)
def test_a_broken_folder_is_named(tmp_path, damage, message):
    save_file({"w": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    damage(tmp_path / "model.safetensors")
    with pytest.raises(BadInput, match=message):
        list_tensors(tmp_path)


def test_a_quantized_checkpoint_is_not_taken_for_weights(tmp_path):
    codes = torch.ones(32, 32).to(torch.float8_e4m3fn)
    spoilt = torch.full((32, 32), torch.nan).to(torch.float8_e4m3fn)
    first = {"a.weight": codes, "b.weight": spoilt, "norm.scale": torch.randn(64)}
    save_file(first, tmp_path / "1.safetensors")
    save_file({"a.weight_scale_inv": torch.ones(1, 1)}, tmp_path / "2.safetensors")
    options = "--backend=bitproof", "--recipe=current", "--case=tensor/*"
    run = run_suite(tmp_path / "out", "--tensors", tmp_path, *options)
    assert {case.id.removeprefix("tensor/"): case.verdict for case in run.report.cases} == {
        "file-1:a.weight": "skipped",
        "file-1:b.weight": "failed",
        "bitproof-current-1:norm.scale": "passed",
        "file-2:a.weight_scale_inv": "skipped",
    }
    assert "codes that are not finite: 1024" in run.output
    assert "2 of the 4 tensors" in run.report.warnings[0]
    assert run.report.warnings[1].endswith("2:a.weight_scale_inv")
