"""A report as JUnit XML."""

import io
import shlex

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from bitproof.judge.results import Case
from bitproof.printable import MAX_MESSAGE, clean
from bitproof.report.model import Report

# Together these keep junit.xml under 30 MB, even if escaping makes each character six bytes.
MAX_JUNIT_CASES = 20_000
_MESSAGE_BUDGET = 1_000_000  # characters, for all cases together
_NOTES_BUDGET = 200_000
_SEVERITY = ("error", "failed", "not_run", "known", "skipped", "passed")


def junit(report: Report) -> bytes:
    cases = report.cases
    if len(cases) > MAX_JUNIT_CASES:
        cases = sorted(cases, key=lambda case: _SEVERITY.index(case.verdict))[:MAX_JUNIT_CASES]
    suite = TestSuite(report.session)
    suite.timestamp = report.started[:19]  # the JUnit schema has no time zone
    properties = {
        **report.stack,
        "arguments": shlex.join(report.arguments),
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
        graded = case.harm and f"Harm: {case.harm}. {case.cause}".strip()
        repeat = case.repeat and f"Repeat: {case.repeat}"
        lines = message, case.symptom, graded, case.define, repeat
        result.text = clean("\n".join(filter(None, lines)), limit)
        entry.result = [result]
    said = f"arithmetic: {case.arithmetic}" if case.arithmetic else ""
    if said := (said + (_notes(case) if with_notes else "")).strip():
        entry.system_out = said
    return entry
