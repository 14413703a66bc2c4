"""What users wrote against release 0.1.0, or saved with it, works unchanged.

The expected results in data/users-v1 are those of that release.
"""

import json
import os
import subprocess
import sys

import torch
from helpers import ROOT, run_suite

USERS = ROOT / "tests/data/users-v1"
ENV = os.environ | {"PYTHONPATH": str(USERS)}


def test_a_program_gives_the_same_results():
    output = subprocess.check_output([sys.executable, USERS / "program.py"])
    # It goes through RECIPES, which has gained one.
    results = {key: value for key, value in json.loads(output).items() if "mxfp4" not in key}
    assert results == json.loads((USERS / "expected.json").read_text())


def test_pickled_layers_and_tensors_open():
    saved = torch.load(USERS / "pickled.pt", weights_only=False)
    for layer, y in saved["layers"]:
        assert torch.equal(layer(saved["x"]), y)
    for q, values in saved["quantized"]:
        assert torch.equal(q.dequantize(), values)


def test_backends_pass_numerics(tmp_path):
    checks = ("cast_fp32_edges", "shape", "dequantize", "gemm_bounded", "linear")
    run = run_suite(
        tmp_path,
        *("--backend", "user_backends:Plain,user_backends:Derived", "--recipe", "mxfp8"),
        *("--require", *(f"--case={check}/*" for check in checks)),
        env=ENV,
    )
    assert run.code == 0, run.output
    assert ["narrow this run" in warning for warning in run.report.warnings] == [True]
    assert {case.verdict for case in run.report.cases} == {"passed"}
    assert len({(case.backend, case.check) for case in run.report.cases}) == 2 * len(checks)


def test_a_clipping_function_passes(tmp_path):
    options = "--backend", "user_backends:clip", "--ranks", "2", "--case", "layout/*-fsdp-*"
    run = run_suite(tmp_path, *options, suite="grad-norm", env=ENV)
    assert (run.code, run.report.counts()) == (0, {"passed": 3}), run.output
