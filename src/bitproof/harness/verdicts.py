"""From what happened in a case to its verdict."""

import re
import traceback
from pathlib import Path

from bitproof.backends import Unsupported
from bitproof.harness.check import Check, Mismatch
from bitproof.harness.findings import Finding
from bitproof.harness.report.model import Case, Measure, Verdict, clean


class RankError(Exception):
    """Exceptions on ranks, as text that already holds their tracebacks."""


def conclude(
    case: Case, check: Check, error: BaseException | None, findings: list[Finding]
) -> Case:
    seen = set(check.findings)
    expected = [finding for finding in findings if finding.expects(case.id)]
    for finding in [] if isinstance(error, Unsupported) else expected:
        if error and finding.message and re.search(finding.message, str(error)):
            seen, error = seen | {finding.id}, None
    verdict, message = _verdict(check, error, findings, seen, [f.id for f in expected])
    measures = list(check.measures.values())
    tightest = max(measures, key=Measure.closeness, default=None)
    return case.model_copy(
        update={
            "verdict": verdict,
            "message": clean(message),
            "error": tightest and tightest.error,
            "bound": tightest and tightest.bound,
            "measures": measures,
            "digest": check.digest,
            "notes": {clean(name, 200): clean(note) for name, note in check.notes.items()},
            "curves": check.curves,
            "findings": sorted(seen),
            "map": check.map if verdict == "failed" else None,
        }
    )


def _verdict(
    check: Check,
    error: BaseException | None,
    findings: list[Finding],
    seen: set[str],
    expected: list[str],
) -> tuple[Verdict, str]:
    if isinstance(error, Unsupported):
        return "skipped", str(error)
    if isinstance(error, Mismatch):
        return "failed", str(error)
    if error is not None:
        return "error", str(error) if isinstance(error, RankError) else with_traceback(error)
    if gone := [name for name in expected if name not in seen]:
        return (
            "failed",
            f"known finding {gone[0]} no longer shows. If it is fixed, remove its entry",
        )
    if seen:
        return "known", "\n".join(f"{f.id}: {f.summary}" for f in findings if f.id in seen)
    return ("passed", "") if check.measures else ("error", "the case compared nothing")


def with_traceback(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not {"_pytest", "pluggy"} & set(Path(frame.filename).parts)
    ]
    stack = "".join(traceback.format_list(frames[-8:]))
    return f"{type(error).__name__}: {error}\n{stack}".rstrip()
