"""The checkpoint suite's pass over weights in files, against decoding and subtracting in torch."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from timing import OURS, race

import bitproof
from bitproof.judge.check import Check
from bitproof.judge.weights.verdict import check_weight
from bitproof.recipes import RECIPES, FloatScaling, NVFP4Scaling
from bitproof.stored.checkpoint.export import Export

SHAPE, WEIGHTS = (4096, 4096), 8
# For each format: its spec, its config, and the suffix under which each scale is stored.
FORMATS = {
    "block": (
        FloatScaling(tile=(128, 128)),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        ["_scale_inv"],
    ),
    "mxfp4": (RECIPES["mxfp4"].weight, {"quant_algo": "MXFP4"}, ["_scale"]),
    "nvfp4": (NVFP4Scaling(convention="torchao"), {"quant_algo": "NVFP4"}, ["_scale", "_scale_2"]),
}


def write(folder, tensors, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"{n}.weight{end}": x.clone() for n in range(WEIGHTS) for end, x in tensors.items()}
    save_file(named, folder / "model.safetensors")


@pytest.mark.parametrize("name", FORMATS)
def test_checkpoint(check, backend, name, tmp_path):
    spec, config, suffixes = FORMATS[name]
    x = torch.randn(SHAPE).bfloat16()
    q = bitproof.quantize(x, spec)
    stored = {"": q.codes, **dict(zip(suffixes, q.scales.values(), strict=True))}
    for end in {"block": [""], "nvfp4": ["_scale"]}.get(name, ()):
        stored[end] = stored[end].view(torch.float8_e4m3fn)
    write(tmp_path / "original", {"": x}, {})
    write(tmp_path / "export", stored, {"quantization_config": config})
    export = Export(tmp_path / "export", tmp_path / "original")
    errors = {}

    def ours():
        for (pair,) in export.pairs.values():
            check_weight(own := Check(), pair.values(), pair.own.entry.coded())
        errors[OURS] = own.figures["error"]

    def subtract():
        for original in load_file(tmp_path / "original/model.safetensors").values():
            wide = original.float()
            power, squares = (y.square().sum() for y in (wide, q.dequantize() - wide))
        errors["torch"] = (squares / power).sqrt().item()

    contenders = {OURS: ours, "decode and subtract": subtract}
    seconds = race(check, torch.device("cpu"), contenders, rounds=7)[OURS]
    check.notes[OURS] += f", {WEIGHTS * x.numel() / seconds / 1e6:.0f}M parameters a second"
    check.at_most("difference of the errors", abs(errors[OURS] / errors["torch"] - 1), 1e-4)
