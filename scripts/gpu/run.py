"""The steps of scripts/test-gpu. It imports only the standard library, so it runs anywhere."""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

BITPROOF = [sys.executable, "-P", "-m", "bitproof"]
STOPPING = 8  # seconds that a step gets to write its reports, once it is told to stop
PACKING = 7  # seconds that are kept for the HTML pages and the archive
OUTCOMES = {0: "passed", 1: "FAILED", 2: "could not run", 3: "could not run"}


@dataclass
class Step:
    name: str
    command: list
    report: Path | None = None
    required: bool = True  # otherwise it only uses time that is left over
    outcome: str = "not started: out of time"
    seconds: float = 0.0


def parse():
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", allow_abbrev=False)
    parser.add_argument("--archive", type=Path, required=True)
    parser.add_argument("--wheels", type=Path)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--simulate")
    args = parser.parse_args()
    if args.wheels and not args.wheels.is_dir():
        parser.error(f"--wheels: {args.wheels} is not a folder")
    if not STOPPING + PACKING < 60 * args.minutes < 10**6:
        parser.error(f"--minutes {args.minutes:g} is too short, or too long")
    return args


def unpack_wheels(folder, site):
    """A package that is already installed stays as it is, since it is what the user asks about."""
    installed = {canonical(package.name or "") for package in distributions()}
    for wheel in sorted(folder.glob("*.whl")):
        if canonical(wheel.name.partition("-")[0]) not in installed:
            try:
                with zipfile.ZipFile(wheel) as contents:
                    contents.extractall(site)
            except zipfile.BadZipFile:
                refuse(2, f"{wheel} is not a wheel")
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(site)))
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def canonical(name):
    return re.sub(r"[-_.]+", "_", name).lower()


def survey(device, out, seconds):
    """What `bitproof doctor` says of this machine."""
    command = [*BITPROOF, "doctor", "--json", *device]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        refuse(3, "time ran out in bitproof doctor")
    (out / "doctor.log").write_text(done.stderr)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        hint = ". See --fetch-wheels, in --help" if "ModuleNotFoundError" in cause else ""
        refuse(2 if done.returncode == 2 else 3, cause + hint)
    (out / "doctor.json").write_text(done.stdout)
    return json.loads(done.stdout[done.stdout.index("{") :])


def plan(device, out, doctor):
    """The steps, the most telling first."""

    def check(suite, *options, level="quick", required=True):
        folder = out / (level if required or level == "full" else "more")
        command = [*BITPROOF, "check", suite, *device, "--level", level, "--results", folder]
        name = f"{folder.name}/{suite}"
        return Step(name, [*command, *options], folder / suite / "report.json", required)

    # Naming a backend that has no layer here, such as Transformer Engine on an A100, is an error.
    trainers = [
        name
        for name, recipes in doctor["backends"].items()
        if recipes["current"]["status"] != "unavailable"
        and " only: " not in recipes["current"]["reason"]
    ]
    others = [name for name in trainers if name != "bitproof"]
    simulated = "--simulate" in device
    gathers = ["all-gather"] if simulated or doctor["gpus"] >= 2 else []
    steps = [
        Step(name, [sys.executable, "-P", Path(__file__).with_name(script), out / name, *device])
        for name, script in (("gemms", "record.py"), ("audits", "audits.py"))
    ]
    steps += [check(suite) for suite in ("numerics", "e2e-fp8", *gathers, "grad-norm")]
    if others:
        steps.append(check("e2e-fp8", "--backend", ",".join(others), required=False))
    steps += [check(suite, level="full", required=False) for suite in (*gathers, "grad-norm")]
    if not simulated:
        steps.append(check("bench", required=False))
    steps.append(check("e2e-fp8", "--backend", ",".join(trainers), level="full", required=False))
    steps.append(check("numerics", level="full", required=False))
    return steps


def run(step, out, seconds):
    began = time.monotonic()
    with (out / f"{step.name.replace('/', '-')}.log").open("wb") as log:
        process = subprocess.Popen(step.command, stdout=log, stderr=log)
    try:
        step.outcome = OUTCOMES.get(process.wait(seconds), "FAILED")
    except subprocess.TimeoutExpired:
        stop(process)
        step.outcome = "FAILED" if has_failures(step.report) else "stopped: out of time"
    finally:
        stop(process)
    step.seconds = time.monotonic() - began


def stop(process):
    process.terminate()
    try:
        process.wait(STOPPING)
    except subprocess.TimeoutExpired:
        process.kill()


def has_failures(path):
    """Whether a case failed before its suite was stopped. The one in progress is not counted."""
    if not (path and path.is_file()):
        return False
    report = json.loads(path.read_text())
    finished = (case for case in report["cases"] if case["id"] != report["running"])
    return any(case["verdict"] in ("failed", "error") for case in finished)


def pack(out, archive, lines):
    (out / "steps.txt").write_text("\n".join(lines) + "\n")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(out, "gpu")
    say(f"the reports are in {archive}")


def exit_code(steps):
    if any(step.outcome == "FAILED" for step in steps):
        return 1
    unable = any(step.outcome == "could not run" for step in steps)
    return 3 if unable or any(s.required and s.outcome != "passed" for s in steps) else 0


def say(text):
    print(f"test-gpu: {text}", file=sys.stderr, flush=True)


def refuse(code, text):
    say(text)
    sys.exit(code)


def main():
    args = parse()
    deadline = time.monotonic() + 60 * args.minutes - STOPPING - PACKING
    device = (
        ["--device", "cpu", "--simulate", args.simulate] if args.simulate else ["--device=cuda"]
    )
    args.archive.unlink(missing_ok=True)  # an older one must not pass for this run's
    with tempfile.TemporaryDirectory(prefix="bitproof-gpu-") as scratch:
        out = Path(scratch, "out")
        out.mkdir()
        if args.wheels:
            unpack_wheels(args.wheels, Path(scratch, "site"))
        doctor = survey(device, out, deadline - time.monotonic())
        lines = [f"device: {doctor['stack']['device']}"]
        if not args.simulate and doctor["gpus"] < 2:
            lines.append("all-gather is left out, since it needs 2 GPUs")
        say("\ntest-gpu: ".join(lines))
        steps = plan(device, out, doctor)
        try:
            for step in steps:
                if (left := deadline - time.monotonic()) > 0:
                    run(step, out, left)
                lines.append(f"{step.name:16} {step.seconds:4.0f} s  {step.outcome}")
                say(lines[-1])
            for folder in {step.report.parents[1] for step in steps if step.report}:
                if folder.is_dir():
                    subprocess.run([*BITPROOF, "report", folder], capture_output=True)
        finally:
            pack(out, args.archive, lines)
    return exit_code(steps)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
