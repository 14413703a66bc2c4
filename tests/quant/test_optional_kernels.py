"""The CPU kernels load on first use, and everything runs without them."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from bitproof.cli import doctor, main
from bitproof.quant.cpu import jit, loading

IMPORTS = """
import importlib, pkgutil, sys
import bitproof.backends.runtime, bitproof.judge, bitproof.parallel, bitproof.quant
for module in pkgutil.iter_modules(bitproof.judge.__path__):
    importlib.import_module(f"bitproof.judge.{module.name}")
assert "llvmlite" not in sys.modules

import torch
bitproof.quantize(torch.ones(4, 32), "mxfp8")
assert "llvmlite" in sys.modules
"""
EVERYTHING = """
import sys
import numpy as np, torch
import bitproof
from bitproof import oracle
from bitproof.judge.backend import from_backend
from bitproof.judge.check import Check
from bitproof.judge.quantizer import check_quantized
from bitproof.oracle import bounds
from bitproof.parallel import clip_grad_norm_
from bitproof.quant import gemm
from bitproof.quant.cpu.loading import why_no_cpu_kernels
from bitproof.recipes import RECIPES

torch.manual_seed(0)
x = torch.randn(40, 256)
for recipe in RECIPES.values():
    for columnwise in (False, True):
        q = bitproof.quantize(x, recipe, columnwise=columnwise)
        got = from_backend(q, q.spec)
        check_quantized(Check(), x.numpy(), got, columnwise=columnwise)
        Check().same_bits("values", q.dequantize().numpy(), got.dequantize())
        want = bounds.product(got, got, bounds.summation_error(q.shape[1], bounds.FLOAT32_BITS))
        Check().within("product", gemm(q, q).numpy(), want.rounded(np.float32))
    layer = bitproof.Linear(256, 24, bias=False, recipe=recipe)
    layer(x).sum().backward()
    norm = layer.weight.grad.double().norm().item()
    assert abs(clip_grad_norm_(layer.parameters(), 1.0) / norm - 1) < 1e-12
assert "bitproof.quant.cpu.jit" not in sys.modules
print(why_no_cpu_kernels())
"""


def run(script, **settings):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def test_llvmlite_is_imported_by_the_first_call_and_no_sooner():
    run(IMPORTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "on_import", "reason"),
    [
        ("0.44.0", "raise SystemExit('imported')", "is older than 0.50"),
        (
            "0.50.0",
            "raise OSError('no libllvmlite.so')",
            "does not load: OSError: no libllvmlite.so",
        ),
    ],
    ids=["old", "broken"],
)
def test_everything_runs_beside_an_llvmlite_that_is_no_use(version, on_import, reason, tmp_path):
    (tmp_path / "llvmlite.py").write_text(on_import)
    record = tmp_path / f"llvmlite-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: llvmlite\nVersion: {version}\n")
    assert run(EVERYTHING, PYTHONPATH=str(tmp_path)) == f"llvmlite {version} {reason}"


def test_an_absent_llvmlite_is_named(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    assert loading.why_no_cpu_kernels.__wrapped__() == "llvmlite is not installed"


def test_an_llvmlite_that_imports_but_cannot_compile_is_named(monkeypatch):
    def refuse(*_):
        raise OSError("cannot allocate executable memory")

    monkeypatch.setattr(jit.machine, "load", refuse)
    assert "cannot allocate executable memory" in loading.why_no_cpu_kernels.__wrapped__()


def test_doctor_says_whether_the_kernels_are_in_use(monkeypatch, capsys):
    def output(*flags):
        assert main(["doctor", "--backend", "bitproof", *flags]) == 0
        return capsys.readouterr().out

    assert "CPU kernels   in use" in output()
    assert json.loads(output("--json"))["cpu_kernels"] == {"in_use": True}

    monkeypatch.setattr(doctor, "why_no_cpu_kernels", lambda: "llvmlite is not installed")
    found = json.loads(output("--json"))
    assert found["schema_version"] == 1
    kernels = found["cpu_kernels"]
    assert kernels.pop("in_use") is False
    assert kernels["reason"] == "llvmlite is not installed"
    assert "slower" in kernels["effect"]
    assert "llvmlite>=0.50" in kernels["remedy"]
    text = output()
    assert all(sentence in text for sentence in kernels.values())
