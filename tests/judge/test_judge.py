"""The judge works on plain arrays, outside any suite, and can collect every mismatch."""

import json
import subprocess
import sys

import numpy as np
import pytest

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.formats import E4M3
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.findings import Finding
from bitproof.judge.quantizer import check_cast, check_quantized
from bitproof.judge.results import Case
from bitproof.judge.step import GEMMS, check_step
from bitproof.judge.verdicts import conclude
from bitproof.oracle.modes import EMULATED
from bitproof.oracle.steps import Parameters, unquantized_step

RNG = np.random.default_rng(0)
X, W, DY = (RNG.standard_normal(s).astype(np.float32) for s in ((48, 64), (32, 64), (48, 32)))
PARAMETERS = Parameters(W, W[:, 0].copy())


def modules_after(program):
    listing = "\nimport json, sys; print(json.dumps(list(sys.modules)))"
    return set(json.loads(subprocess.check_output([sys.executable, "-c", program + listing])))


def test_importing_the_judge_loads_no_pytest_options_files_or_llvm():
    loaded = modules_after("""
import importlib, pkgutil, bitproof.judge
for module in pkgutil.iter_modules(bitproof.judge.__path__, "bitproof.judge."):
    importlib.import_module(module.name)
""")
    assert {"bitproof.judge.step", "bitproof.judge.backend"} <= loaded
    ours = {f"bitproof.{name}" for name in ("harness", "stored", "report", "cluster", "files")}
    assert not loaded & {"pytest", "llvmlite", "safetensors", *ours}


def test_comparing_arrays_and_supervising_a_run_load_no_torch():
    modules = "bitproof.judge.step, bitproof.judge.quantizer, bitproof.cli.check"
    assert "torch" not in modules_after(f"import {modules}")


def judge_step(check, got):
    modes = dict.fromkeys(GEMMS, EMULATED)
    check_step(check, oracle.Linear("mxfp8"), X, PARAMETERS, DY, got, modes=modes)
    return [str(mismatch) for mismatch in check.mismatches]


def right_step():
    return oracle.Linear("mxfp8").step(X, W, PARAMETERS.bias, DY)


def test_a_right_step_has_no_mismatch():
    check = Check(keep_going=True)
    assert judge_step(check, right_step()) == []
    assert {"y", "dgrad", "wgrad", "bgrad"} <= check.measures.keys()
    assert conclude(Case(id="step/x"), check, None, []).verdict == "passed"


def test_each_wrong_result_of_a_step_is_collected_once():
    got = right_step()
    got["y"] = unquantized_step(X, PARAMETERS, DY)["y"].astype(np.float32)
    got["dgrad"] = got["dgrad"][:-1]
    got["wgrad"][3, 5] *= 1.001
    del got["bgrad"]
    check = Check(keep_going=True)
    y, dgrad, wgrad, bgrad = judge_step(check, got)
    assert "not quantized" in y
    assert bgrad == "bgrad is missing"
    assert dgrad.startswith("dgrad has shape (47, 64)")
    assert wgrad.startswith("wgrad: 1 of 2048 are out of bounds. First at [3, 5]")
    assert [m.map and m.map.name for m in check.mismatches] == ["y", None, "wgrad", None]
    with pytest.raises(Mismatch, match="not quantized"):
        judge_step(Check(), got)


def test_every_kind_of_comparison_is_collected():
    check = Check(keep_going=True)
    check_cast(check, X, oracle.cast(2 * X, E4M3), E4M3)
    check_quantized(check, X, oracle.quantize(2 * X, "nvfp4"))
    check_quantized(check, X, oracle.quantize(X[:5], "nvfp4"), name="short")
    check_quantized(check, X, oracle.quantize(X, "nvfp4"), name="right")
    check.at_most("loss", 2, 1)
    check.same_bits("bits", X, X.astype(np.float16))
    names = [str(mismatch).split()[0].rstrip(":") for mismatch in check.mismatches]
    assert names == ["codes", "rowwise", "short", "loss", "bits"]
    assert check.mismatches[0].failing_input.x.tolist() == [X[0, 0]]


@pytest.mark.parametrize(
    ("error", "verdict"), [(None, "failed"), (Unsupported("no"), "failed"), (KeyError(), "error")]
)
def test_collected_mismatches_decide_the_verdict(error, verdict):
    check = Check(keep_going=True)
    check.at_most("first", 2, 1)
    check.at_most("second", 2, 1)
    excuse = Finding(id="f", backend="torch", summary="s", cases=["*"], message="first")
    case = conclude(Case(id="step/x"), check, error, [excuse])
    assert case.verdict == verdict
    assert case.message.startswith("second" if verdict == "failed" else "KeyError")


@pytest.mark.parametrize(
    ("measure", "verdict"),
    [
        ((1, 1), "passed"),
        ((-2, -1), "passed"),
        ((5, 0), "failed"),
        ((1, -1), "failed"),
        ((np.nan, 1), "failed"),
        ((1, np.nan), "failed"),
        ((0.1, 1, 0.5), "failed"),
    ],
)
def test_a_verdict_follows_from_the_measures(measure, verdict):
    check = Check()
    check.measure("error", *measure)
    check.measure("error", 0.9, 1)
    assert conclude(Case(id="step/x"), check, None, []).verdict == verdict
    skipped = conclude(Case(id="step/x"), check, Unsupported("no more"), [])
    assert skipped.verdict == verdict.replace("passed", "skipped")


@pytest.mark.parametrize(
    ("x", "covers"), [(X, {"values"}), (0 * X, set()), (X[:0], set()), (X[:1, :1], set())]
)
def test_only_real_data_is_coverage(x, covers):
    check = Check()
    check_quantized(check, x, oracle.quantize(x, "current"))
    check_cast(check, X, oracle.cast(X, E4M3), E4M3)
    assert check.covers == {"casts", *covers}
