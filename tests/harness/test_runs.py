"""Whole runs: their options, their exit codes, and the reports that even a bad end leaves."""

import json
import signal
import subprocess
import sys
import time

import pytest
from helpers import ENV, ONE_RUNNER, ROOT, command, read_reports, run_suite

from bitproof.cli import main
from bitproof.errors import CannotRun
from bitproof.harness.options import Options
from bitproof.harness.plan import Plan
from bitproof.judge import backend

CAST = ("--case", "cast_every_value/*")


@pytest.mark.slow
def test_the_stock_stack_passes_and_repeats_its_digests(tmp_path):
    run = run_suite(tmp_path / "all", "--recipe", "nvfp4")  # the image's tests run them all
    assert run.code == 0, run.output
    ours = [case for case in run.report.cases if case.backend == "bitproof"]
    assert {case.verdict for case in ours} == {"passed"}
    assert all(case.digest and case.arithmetic == "emulated" for case in ours)
    assert all(case.message for case in run.report.cases if case.verdict == "skipped")
    properties = {item.name for item in run.junit.properties()}
    assert {"torch", "torchao", "device", "image", "seed"} <= properties

    some = ("--recipe", "nvfp4", "--backend", "bitproof", "-k", "stochastic or gemm_bounded")
    again, other = (run_suite(tmp_path / seed, *some, "--seed", seed) for seed in "01")
    assert all(case.digest == run.case(case.id).digest for case in again.report.cases)
    assert all(case.digest != run.case(case.id).digest for case in other.report.cases)


def test_the_tutorial_backend_passes(tmp_path):
    env = ENV | {"PYTHONPATH": str(ROOT / "examples")}
    run = run_suite(tmp_path, "--backend", "my_backend:MyQuantizer", ONE_RUNNER, env=env)
    assert run.code == 0, run.output
    assert run.report.counts()["passed"] > 30
    assert "has no linear method" in run.output
    refused = run.case("available/my_backend:MyQuantizer-current.e5m2")
    assert (refused.verdict, refused.message[:20]) == ("skipped", "only per-tensor E4M3")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--backend", "torchoa"], 2, "Did you mean 'torchao'"),
        (["--backend", "planted:Nope"], 2, "has no attribute 'Nope'"),
        (["--backend", "pathlib:Path"], 2, "has no method quantize"),
        (["--backend", "planted:GivesUpOnLoad"], 2, "my kernels are not built"),
        (["--backend", "planted:ExitsOnLoad"], 3, "code 0 at start-up, while it loaded planted"),
        (["--recipe", "fp8"], 2, "unknown recipe 'fp8'"),
        (["--level", "slow"], 2, "invalid choice: 'slow'"),
        (["--seed", "-1"], 2, "--seed -1"),
        (["--frobnicate"], 2, "unrecognized arguments: --frobnicate"),
        (["--tensors", "nowhere"], 2, "nowhere does not exist"),
        (["--golden", "nowhere"], 2, "nowhere does not exist"),
        (["--device", "gpu"], 2, "unknown device 'gpu'"),
        (["--device", "cuda:99"], 3, "--device cuda:99"),
        (["--case", "nothing"], 2, "matches no case"),
        (["-k", "nothing_at_all"], 3, "nothing was checked"),
        (["--require"], 3, "delayed on torchao is required but unavailable"),
        (["--require", "block"], 3, "block on torchao is required but unavailable"),
        (["--require", "native"], 3, "delayed on bitproof is emulated"),
        (["--require", "blok"], 2, "Did you mean 'block'"),
        (["--backend", "bitproof,planted:OffersNothing"], 3, "not on this device"),
    ],
)
def test_a_refusal_is_short_and_reported(tmp_path, arguments, code, message):
    run = run_suite(tmp_path, *arguments, ONE_RUNNER)
    assert (run.code, run.report.exit_code) == (code, code)
    assert message in run.output
    assert message in run.report.cause
    assert "Traceback" not in run.output
    assert len(run.output.splitlines()) <= 3


def test_a_backend_that_is_installed_must_load(tmp_path):
    (tmp_path / "torchao.py").write_text("raise ImportError('libfoo.so not found')")
    env = ENV | {"PYTHONPATH": str(tmp_path)}
    run = run_suite(tmp_path, ONE_RUNNER, env=env)
    assert run.code == 3
    assert "cannot load backend 'torchao': ImportError: libfoo.so" in run.report.cause
    assert b"libfoo.so" in subprocess.check_output(command("doctor"), env=env)


@pytest.mark.parametrize("promised", ["", "transformer_engine"])
def test_an_absent_backend_is_a_skip_unless_the_image_promises_it(monkeypatch, promised):
    monkeypatch.setenv("BITPROOF_PROMISES", promised)
    monkeypatch.setattr(backend, "for_device", lambda *_: ["transformer_engine"])
    options = Options(suite="numerics", recipe=["mxfp8"])
    if promised:
        with pytest.raises(CannotRun, match="transformer_engine is required here"):
            Plan(options)
    else:
        assert "No module named" in Plan(options).unavailable["transformer_engine", "mxfp8"]


def test_an_unwritable_results_folder_is_named_first(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["check", "numerics", "--results", str(tmp_path / "file")]) == 2
    assert f"cannot write to the results folder {tmp_path}/file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause", "stack"),
    [
        ("Segfaults", "crashed with SIGSEGV", "planted.py"),
        ("Exits", "exited early with code 0", ""),
        ("Hangs", "hung for over 3 s", "planted.py"),
    ],
)
def test_a_crash_or_hang_names_the_case(tmp_path, fault, cause, stack):
    run = run_suite(tmp_path, "--backend", f"planted:{fault}", "--timeout", 3, *CAST)
    first, *rest = run.report.cases
    assert (run.code, run.report.running, first.verdict) == (1, first.id, "error")
    assert cause in first.message
    assert stack in first.message
    assert {case.verdict for case in rest} == {"not_run"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_says_what_was_running(tmp_path, number):
    arguments = command("check", "numerics", "--results", tmp_path, "--backend", "planted:Hangs")
    report = tmp_path / "numerics/report.json"
    with subprocess.Popen([*arguments, *CAST], env=ENV, stdout=subprocess.PIPE) as process:
        deadline = time.monotonic() + 120
        while not (report.exists() and json.loads(report.read_text())["running"]):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode != 0
    cause = read_reports(report.parent)[0].cause
    assert "cast_every_value/planted:Hangs-e4m3-bf16" in cause
    assert ("did not finish" if number == signal.SIGKILL else number.name) in cause


def test_a_hostile_message_stays_small_and_inert(tmp_path):
    run = run_suite(tmp_path, "--backend", "planted:Shouts", *CAST)
    assert run.code == 1
    assert "<b>[red]]]>&" in run.output
    assert "\x1b" not in run.output
    assert all("<b>[red]]]>&" in case.result[0].text for case in run.junit)
    assert all(file.stat().st_size < 10**5 for file in run.folder.iterdir())


def test_help_loads_no_torch():
    code = "import sys, bitproof.cli, bitproof.oracle, bitproof.harness.supervisor\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_doctor_gives_a_reason_for_everything(capsys):
    assert main(["doctor", "--json"]) == 0
    backends = json.loads(capsys.readouterr().out)["backends"]
    assert {offer["status"] for offer in backends["bitproof"].values()} == {"emulated"}
    assert backends["torchao"]["delayed"]["status"] == "unavailable"
    assert backends["torchao"]["nvfp4"]["reason"].startswith("quantizer only")
    assert all(offer["reason"] for offers in backends.values() for offer in offers.values())
