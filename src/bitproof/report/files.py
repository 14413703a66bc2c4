"""Writes and reads reports. A reader sees the old file or the new one, and never half of one."""

import io
import os
import shutil
from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite
from pydantic import ValidationError

from bitproof.errors import BadInput
from bitproof.files import read_json
from bitproof.judge.results import Case
from bitproof.printable import MAX_MESSAGE, clean
from bitproof.report.model import Report

# Together these keep junit.xml under 30 MB, even if escaping makes each character six bytes.
MAX_JUNIT_CASES = 20_000
_MESSAGE_BUDGET = 1_000_000  # characters, for all cases together
_NOTES_BUDGET = 200_000
MAX_REPORT_BYTES = 2**28
_SEVERITY = ("error", "failed", "not_run", "known", "skipped", "passed")


def prepare(folder: Path) -> None:
    """Make the session's folder, prove that it is writable, and drop an earlier run's vectors."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace(folder / "pytest.log", b"")
        if (folder / "failures").exists():
            shutil.rmtree(folder / "failures")
    except OSError as error:
        raise BadInput(
            f"cannot write to the results folder {folder}: {error.strerror}. Make it writable "
            f"for uid {os.getuid()} (with Docker: create it first, and add --user $(id -u)), "
            "or choose another with --results DIR"
        ) from error


def write(report: Report, folder: Path) -> None:
    replace(folder / "report.json", report.model_dump_json(indent=1).encode() + b"\n")
    replace(folder / "junit.xml", junit(report))


def read(path: Path) -> dict[str, Report]:
    """The reports by session. `path` is a results folder, one session's folder, or one file."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise BadInput(f"{path} does not exist")
    if (file := single(path)) is not None:
        report = _read(file)
        return {report.session: report}
    if not (found := sorted(path.glob("*/report.json"))):
        raise BadInput(f"no report.json in {path}, or in a folder directly under it")
    return {file.parent.name: _read(file) for file in found}


def single(path: Path) -> Path | None:
    """The report's file if the path names a single session, and otherwise None."""
    file = path / "report.json" if path.is_dir() else path
    return file if os.path.lexists(file) else None


def _read(file: Path) -> Report:
    data = read_json(file, MAX_REPORT_BYTES)
    if isinstance(data, dict) and (version := data.get("schema_version", 1)) != 1:
        why = f"its schema_version is {version!r:.40}, and this bitproof reads 1"
        raise BadInput(f"cannot read {file} as a report: {why}")
    try:
        return Report.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the top level"
        raise BadInput(f"cannot read {file} as a report: {where}: {problem['msg']}") from None


def replace(path: Path, data: bytes) -> None:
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
    properties |= {f"warning.{i}": text for i, text in enumerate(report.warnings, 1)}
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
    with_notes = sum(len(_notes(case)) for case in cases) <= _NOTES_BUDGET
    suite.add_testcases([_test_case(report.session, case, limit, with_notes) for case in cases])
    document = JUnitXml("bitproof")
    document.add_testsuite(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue()


def _notes(case: Case) -> str:
    return clean("".join(f"\n{name}: {value}" for name, value in case.notes.items()))


def _test_case(session: str, case: Case, limit: int, with_notes: bool) -> TestCase:
    entry = TestCase(case.id, f"{session}.{case.check}", round(case.seconds, 3))
    if case.verdict != "passed":
        kind = {"failed": Failure, "error": Error}.get(case.verdict, Skipped)
        message = case.message or "not run"
        result = kind(clean(message.partition("\n")[0], min(limit, 300)), case.verdict)
        result.text = clean(message + (f"\nRepeat: {case.repeat}" if case.repeat else ""), limit)
        entry.result = [result]
    said = f"arithmetic: {case.arithmetic}" if case.arithmetic else ""
    if said := (said + (_notes(case) if with_notes else "")).strip():
        entry.system_out = said
    return entry
