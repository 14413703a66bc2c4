"""The suites pass on each simulated GPU, and their reports say what ran."""

import pytest
import torch.nn.functional as F
from helpers import run_suite

from bitproof.recipes import RECIPES

pytestmark = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="torch is older than 2.10")

FLOAT_SCALES = {"delayed", "current", "rowwise"}
ON_TENSOR_CORES = {
    "a100": set(),
    "ada": FLOAT_SCALES,
    "h100": FLOAT_SCALES | {"block"},
    "b200": FLOAT_SCALES | {"mxfp8", "nvfp4"},
}
each_gpu = pytest.mark.parametrize("gpu", ON_TENSOR_CORES)


def passed(run, gpu):
    assert run.code == 0, run.output
    assert f"simulated {gpu}" in run.report.stack["device"]
    assert any("is simulated" in warning for warning in run.report.warnings)
    assert "native" not in {case.arithmetic for case in run.report.cases}
    return [case for case in run.report.cases if case.verdict == "passed"]


def simulated_recipes(cases):
    return {case.recipe for case in cases if case.arithmetic == "simulated"}


@pytest.mark.slow
@each_gpu
@pytest.mark.parametrize("suite", ["numerics", "e2e-fp8"])
def test_a_whole_suite(tmp_path, suite, gpu):
    cases = passed(run_suite(tmp_path, "--simulate", gpu, suite=suite), gpu)
    assert simulated_recipes(cases) == ON_TENSOR_CORES[gpu] & {case.recipe for case in cases}


@pytest.mark.slow
def test_numerics_on_an_h100(tmp_path):
    """This leaves out bitproof's quantizers and emulated recipes, which are as on any CPU."""
    recipes = ON_TENSOR_CORES["h100"]
    emulated = " or ".join(f"bitproof-{name}" for name in RECIPES.keys() - recipes)
    quantizers = "bitproof- and (test_quantizers.py or test_casts.py or test_stochastic.py)"
    run = run_suite(tmp_path, "--simulate=h100", "-k", f"not ({emulated} or {quantizers})")
    cases = passed(run, "h100")
    assert simulated_recipes(cases) == recipes
    schedules = [case for case in cases if case.check == "schedule"]
    assert {case.backend for case in schedules} == {"bitproof", "torch", "torchao"}
    assert all("h100" in case.notes["schedule"] for case in schedules)
    assert any("torchao-rowwise-rounds-to-bf16" in case.findings for case in run.report.cases)


@pytest.mark.slow
def test_e2e_on_an_h100(tmp_path):
    """The checks that share one run of the small Llama. `test_a_whole_suite` has the others."""
    checks = "quantized_gemms", "gathered_bytes", "captured_step", "outputs", "loss_falls"
    cases = [f"--case={check}/*-small" for check in checks]
    run = run_suite(tmp_path, "--simulate=h100", "--recipe=current", *cases, suite="e2e-fp8")
    assert simulated_recipes(passed(run, "h100")) == {"current"}


def test_require_native_refuses_a_simulation(tmp_path):
    run = run_suite(tmp_path, "--simulate=h100", "--require=native", "--backend=torch", "--case=*")
    assert (run.code, run.report.cause) == (3, "--require native, but the h100 is simulated")
