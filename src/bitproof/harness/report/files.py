"""Writes report.json and junit.xml. A reader sees the old file or the new, never a part."""

import io
import os
import shutil
from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from bitproof.errors import BadInput
from bitproof.harness.report.model import MAX_MESSAGE, Case, Report, clean

# Together these keep junit.xml under 30 MB, where escaping makes one character six bytes.
MAX_JUNIT_CASES = 20_000
_MESSAGE_BUDGET = 1_000_000
_SEVERITY = ("error", "failed", "not_run", "known", "skipped", "passed")


def prepare(folder: Path) -> None:
    """Make the session's folder, prove that it is writable, and drop an earlier run's vectors."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace(folder / "pytest.log", b"")
        if (folder / "failures").exists():
            shutil.rmtree(folder / "failures")
    except OSError as error:
        raise BadInput(
            f"cannot write to the results folder {folder}: {error.strerror}. Make it writable "
            f"for uid {os.getuid()} (with Docker: create it first, and add --user $(id -u)), "
            "or choose another with --results DIR"
        ) from error


def write(report: Report, folder: Path) -> None:
    _replace(folder / "report.json", report.model_dump_json(indent=1).encode() + b"\n")
    _replace(folder / "junit.xml", junit(report))


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    partial.write_bytes(data)
    partial.replace(path)


def junit(report: Report) -> bytes:
    cases = report.cases
    if len(cases) > MAX_JUNIT_CASES:
        cases = sorted(cases, key=lambda case: _SEVERITY.index(case.verdict))[:MAX_JUNIT_CASES]
    suite = TestSuite(report.session)
    suite.timestamp = report.started[:19]  # the JUnit schema has no time zone
    properties = {
        **report.stack,
        "seed": report.seed,
        "level": report.level,
        "status": report.status,
        "cases_only_in_json": len(report.cases) - len(cases),
    }
    for case in cases:
        if "accumulator_bits" in case.notes:
            properties[f"accumulator_bits.{case.backend}.{case.recipe}"] = case.notes[
                "accumulator_bits"
            ]
    for name, value in properties.items():
        suite.add_property(clean(name, 200), clean(str(value), 500))
    if report.cause:
        cases = [Case(id="session/run", verdict="error", message=report.cause), *cases]
    with_text = sum(case.verdict != "passed" for case in cases)
    limit = min(MAX_MESSAGE, _MESSAGE_BUDGET // max(with_text, 1))
    suite.add_testcases([_test_case(report.session, case, limit) for case in cases])
    document = JUnitXml("bitproof")
    document.add_testsuite(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue()


def _test_case(session: str, case: Case, limit: int) -> TestCase:
    entry = TestCase(case.id, f"{session}.{case.id.partition('/')[0]}", round(case.seconds, 3))
    if case.verdict != "passed":
        kind = {"failed": Failure, "error": Error}.get(case.verdict, Skipped)
        message = case.message or "not run"
        result = kind(clean(message.partition("\n")[0], min(limit, 300)), case.verdict)
        result.text = clean(message + (f"\nRepeat: {case.repeat}" if case.repeat else ""), limit)
        entry.result = [result]
    if case.arithmetic:
        entry.system_out = f"arithmetic: {case.arithmetic}"
    return entry
