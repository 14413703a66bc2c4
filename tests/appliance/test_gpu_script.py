"""scripts/test-gpu: which steps it plans, when it stops, and what it leaves."""

import json
import runpy
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from helpers import ROOT

script = SimpleNamespace(**runpy.run_path(ROOT / "scripts/gpu/run.py"))


def doctor(gpus, engine_status):
    def offer(status, reason=""):
        return {"current": {"status": status, "reason": reason}}

    backends = {
        "bitproof": offer("native"),
        "torchao": offer("native"),
        "torch": offer("native", "GEMM only: torch has no quantizer"),
        "transformer_engine": offer(engine_status),
    }
    return {"gpus": gpus, "backends": backends}


@pytest.mark.parametrize(("gpus", "status"), [(1, "unavailable"), (8, "native")])
def test_the_steps_name_only_what_the_machine_has(tmp_path, gpus, status):
    steps = script.plan(["--device=cuda"], tmp_path, doctor(gpus, status))
    assert [step.name for step in steps[:4]] == [
        "gemms",
        "audits",
        "quick/numerics",
        "quick/e2e-fp8",
    ]
    assert len({step.name for step in steps}) == len(steps)
    assert any("all-gather" in step.name for step in steps) == (gpus > 1)
    named = {s.command[-1] for s in steps if "--backend" in s.command}
    engine = ",transformer_engine" * (status == "native")
    assert named == {f"torchao{engine}", f"bitproof,torchao{engine}"}


@pytest.mark.parametrize(
    ("verdict", "required", "code"),
    [("passed", True, 3), ("passed", False, 0), ("failed", False, 1)],
)
def test_a_step_that_runs_out_of_time_counts_by_what_it_found(tmp_path, verdict, required, code):
    cases = [{"id": "done", "verdict": verdict}, {"id": "stopped", "verdict": "error"}]
    (tmp_path / "report.json").write_text(json.dumps({"running": "stopped", "cases": cases}))
    step = script.Step("slow", ["sleep", "600"], tmp_path / "report.json", required)
    script.run(step, tmp_path, 0.05)
    assert script.exit_code([step]) == code


def test_a_wheel_does_not_replace_an_installed_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")
    for name in ("numpy", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "FROM_WHEEL = True")
    script.unpack_wheels(tmp_path, tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["not_installed"]
    subprocess.run([sys.executable, "-c", "import not_installed"], check=True)


@pytest.mark.slow
def test_the_sound_runs_pass_on_a_simulated_gpu_and_their_times_are_recorded(tmp_path):
    audits = ROOT / "scripts/gpu/audits.py", tmp_path, "--device=cpu", "--simulate=h100"
    subprocess.run([sys.executable, *audits], check=True)
    _, *rows = (line.split("\t") for line in (tmp_path / "times.tsv").read_text().splitlines())
    assert [row[1:3] for row in rows] == [["0", "True"]] * 6
    assert all(float(seconds) > 0 for row in rows for seconds in row[3:])


def test_a_missing_folder_of_wheels_is_wrong_use(tmp_path):
    command = [ROOT / "scripts/test-gpu", "--wheels", "nowhere"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "nowhere is not a folder" in done.stderr) == (2, True)
