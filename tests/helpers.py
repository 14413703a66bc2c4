import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema
from junitparser import JUnitXml

from bitproof.report.model import Report

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
SCHEMA = json.loads((ROOT / "results/report.schema.json").read_text())
# The planted backends are found through the Python path.
ENV = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_ADDOPTS": ""}
# This selects every case. With any --case, numerics starts one process, which is cheaper.
ONE_RUNNER = "--case=*"


def command(*arguments):
    return [sys.executable, "-m", "bitproof", *map(str, arguments)]


def read_reports(folder):
    """Both reports, each held to its format, and to each other."""
    text = (folder / "report.json").read_text()
    jsonschema.validate(json.loads(text), SCHEMA)
    report = Report.model_validate_json(text)
    (suite,) = JUnitXml.fromfile(str(folder / "junit.xml"))
    assert (suite.failures + suite.errors == 0) == (report.exit_code == 0)
    assert (
        len({case.name for case in suite}) == suite.tests == len(report.cases) + bool(report.cause)
    )
    return report, suite


@dataclass
class Run:
    code: int
    output: str
    report: Report
    junit: object
    folder: Path

    def case(self, case_id):
        return next(case for case in self.report.cases if case.id == case_id)


def run_suite(results, *arguments, suite="numerics", env=ENV):
    done = subprocess.run(
        command("check", suite, "--results", results, *arguments),
        capture_output=True,
        text=True,
        env=env,
    )
    output = done.stdout + done.stderr
    assert (results / suite / "report.json").exists(), output
    return Run(done.returncode, output, *read_reports(results / suite), results / suite)
