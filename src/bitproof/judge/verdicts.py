"""Turns what happened in a case into its verdict."""

import re
import traceback
from pathlib import Path

from bitproof.backends import Unsupported
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.findings import Finding
from bitproof.judge.results import Case, Measure, Verdict
from bitproof.printable import clean


class RankError(Exception):
    """Stands for exceptions that ranks raised. Its text already holds their tracebacks."""


def conclude(
    case: Case, check: Check, error: BaseException | None, findings: list[Finding]
) -> Case:
    """The case with its verdict. `error` is what the case raised, if anything."""
    seen = set(check.findings)
    expected = [finding for finding in findings if finding.expects(case.id)]
    unexcused = []
    for problem in filter(None, (*check.mismatches, error)):
        if excuse := _excuse(problem, expected):
            seen.add(excuse.id)
        else:
            unexcused.append(problem)
    error = _combined(unexcused)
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


def _excuse(problem: BaseException, expected: list[Finding]) -> Finding | None:
    if isinstance(problem, Unsupported):
        return None
    return next((f for f in expected if f.message and re.search(f.message, str(problem))), None)


def _combined(problems: list[BaseException]) -> BaseException | None:
    """Collected mismatches fail a case, even if it went on to be skipped. A crash outranks them."""
    if len(problems) <= 1:
        return problems[0] if problems else None
    if not isinstance(problems[-1], Mismatch | Unsupported):
        return problems[-1]
    return Mismatch("\n".join(str(p) for p in problems if isinstance(p, Mismatch)))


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
