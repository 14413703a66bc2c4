"""`bitproof verify` on folders laid out like Transformer Engine's tensor dumps."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

import bitproof
from bitproof import oracle
from bitproof.cli import main
from bitproof.judge.check import Check, Mismatch
from bitproof.oracle.operand import Operand
from bitproof.oracle.schedules import multiply, usual_schedule
from bitproof.stored.golden.dumps import read_dumps
from bitproof.stored.golden.reference import ORACLE

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
SCALINGS = {
    "current": f"ScalingType.PER_TENSOR_16_256_128_7_{{}}_{E4}_{E4}_{E5}",
    "block": f"ScalingType.VECTOR_TILED_X_AND_G_BLOCK_TILED_W_16_256_128_7_{{}}_{E4}_{E4}_{E4}",
}


def dump(folder, recipe="block", norm=None, bias=True, dtype=torch.bfloat16):
    torch.manual_seed(7)
    x, w = torch.randn(16, 256, dtype=dtype, requires_grad=True), torch.randn(128, 256, dtype=dtype)
    if norm:
        options = {"normalization": norm, "return_layernorm_output": True}
        layer = bitproof.LayerNormLinear(256, 128, bias, "meta", dtype, recipe=recipe, **options)
    else:
        layer = bitproof.Linear(256, 128, bias, "meta", dtype, recipe=recipe)
    layer.to_empty(device="cpu")
    layer.weight.data = w
    if bias:
        layer.bias.data = torch.randn(128, dtype=dtype)
    if norm:
        layer._reset_norm()
    tensors = dict(zip(("y", "ln_out"), layer(x), strict=True)) if norm else {"y": layer(x)}
    tensors["y"].backward(torch.randn(16, 128, dtype=dtype))
    tensors |= {"dgrad": x.grad, "wgrad": layer.weight.grad}
    tensors |= {"bgrad": layer.bias.grad} if bias else {}
    tail = (f"{norm}_" if norm else "") + SCALINGS[recipe].format(dtype)
    for name, tensor in tensors.items():
        torch.save(tensor, folder / f"{name}_{tail}.pt")
    return {name: folder / f"{name}_{tail}.pt" for name in tensors}


def verify(capsys, folder, backend="bitproof"):
    return main(["verify", str(folder), "--backend", backend]), "".join(capsys.readouterr())


def test_dumps_of_every_kind_match(tmp_path, capsys):
    for recipe in SCALINGS:
        dump(tmp_path, recipe)
        dump(tmp_path, recipe, "LayerNorm")
        dump(tmp_path, recipe, "RMSNorm", bias=False, dtype=torch.float32)
    code, output = verify(capsys, tmp_path)
    assert code == 0, output
    assert "6 of 6 cases" in output


@pytest.mark.parametrize("name", ["y", "dgrad", "wgrad", "bgrad", "ln_out"])
def test_one_flipped_bit_is_located(tmp_path, capsys, name):
    file = dump(tmp_path, norm="LayerNorm" if name == "ln_out" else None)[name]
    tensor = torch.load(file).detach()
    tensor.view(torch.int16).view(-1)[5] ^= 1
    torch.save(tensor, file)
    code, output = verify(capsys, tmp_path)
    assert code == 1
    assert f"{name}: 1 of {tensor.numel()} are out of bounds" in output
    assert f"{name} against the dump: 1 of" in output
    assert "5]" in output


def test_a_faulty_backend_does_not_match(tmp_path, capsys):
    dump(tmp_path)
    assert verify(capsys, tmp_path, "bitproof.faults.layers:Unquantized")[0] == 1


@pytest.mark.parametrize("name", ["y", "dgrad", "wgrad", "bgrad", "ln_out"])
def test_a_partial_set_is_an_error(tmp_path, capsys, name):
    file = dump(tmp_path, norm="LayerNorm")[name]
    file.unlink()
    code, output = verify(capsys, tmp_path)
    assert code == 2
    assert f"{file.name} is missing" in output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:100]), "is truncated"),
        (lambda file: torch.save({"y": 1}, file), "holds a dict"),
        (lambda file: torch.save(torch.ones(3), file), "not [16, 128]"),
        (lambda file: file.rename(file.with_name("y.pt")), "is not named like"),
    ],
)
def test_a_broken_dump_is_named(tmp_path, capsys, damage, message):
    damage(dump(tmp_path)["y"])
    code, output = verify(capsys, tmp_path)
    assert code == 2
    assert message in output


def test_a_dump_from_a_gpu_gets_the_limits_of_tensor_cores(tmp_path):
    dump(tmp_path, "current", bias=False, dtype=torch.float32)
    (found,) = read_dumps(sorted(tmp_path.iterdir()))
    operands = oracle.Linear("current").operands(*(found.inputs[n] for n in ("x", "w", "dy")))
    left, right = map(Operand.of, operands["y"])
    y = multiply(left, right, usual_schedule("h100", left, right, fast=True))

    def judge(y, from_gpu):
        changed = replace(found, expected=found.expected | {"y": y}, from_gpu=from_gpu)
        changed.judge(Check(), ORACLE)

    judge(y, from_gpu=True)
    for wrong, from_gpu in ((y, False), (y * np.float32(1.001), True)):
        with pytest.raises(Mismatch, match="out of bounds"):
            judge(wrong, from_gpu)


def test_a_dump_from_a_gpu_needs_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    file = dump(tmp_path)["y"]
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    code, output = verify(capsys, tmp_path)
    assert code == 3
    assert "saved from a GPU" in output
