"""Installed outside the checkout, the package carries its suites and runs them."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ONE_RUNNER, ROOT, read_reports

PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_runs_the_suite_and_an_audit(tmp_path, source):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for name in ("src", "suites"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, checkout], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+{checkout.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    shutil.rmtree(checkout)

    command = [site / "bin/bitproof", "check", "numerics", "--recipe", "rowwise", ONE_RUNNER]
    env = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    folder = tmp_path / "results/numerics"
    assert read_reports(folder)[0].counts()["passed"] > 100
    assert f"rootdir: {site}/bitproof/suites" in (folder / "pytest.log").read_text()

    script = sys.executable, ROOT / "tests/audited/faulty.py", "wrong_scale_in_wgrad"
    subprocess.run([command[0], "audit", "--", *script], cwd=tmp_path, env=env, check=True)
    assert read_reports(tmp_path / "results/audit")[0].survey.coverage.trained.judged
