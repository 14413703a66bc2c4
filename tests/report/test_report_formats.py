import json

import jsonschema
import pytest
from helpers import ROOT, SCHEMA
from junitparser import JUnitXml

from bitproof.judge.results import Case
from bitproof.report.files import junit
from bitproof.report.model import Report


def test_the_committed_schema_is_current():
    assert Report.model_json_schema() == SCHEMA


def test_version_1_still_opens():
    stored = json.loads((ROOT / "tests/data/report-v1.json").read_text())
    jsonschema.validate(stored, SCHEMA)
    assert Report(**stored).model_dump(exclude_unset=True) == stored


@pytest.mark.parametrize("count", [100, 3000, 60_000])
def test_junit_stays_under_30_mb_and_keeps_the_failures(count):
    cases = [
        Case(
            id=f"tensor/{i}" + "&" * 140,
            arithmetic="emulated",
            verdict="failed" if i % 4 == 0 else "passed",
            message='"' * 8000,
        )
        for i in range(count)
    ]
    data = junit(Report(session="numerics", started="2026-01-01T00:00:00", cases=cases))
    assert len(data) < 30e6
    assert JUnitXml.fromstring(data).failures == count // 4
