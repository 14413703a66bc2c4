"""Turns what happened in a case into its verdict."""

import re
import traceback
from pathlib import Path

from bitproof.backends import Unsupported
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.findings import Finding
from bitproof.judge.results import HARMS, Case, Harm, Measure, Verdict
from bitproof.printable import clean

_MAX_SYMPTOM = 1000  # characters


class RankError(Exception):
    """Stands for exceptions that ranks raised. Its text already holds their tracebacks."""


def conclude(
    case: Case,
    check: Check,
    error: BaseException | None,
    findings: list[Finding],
    fail_on: Harm = HARMS[-1],
) -> Case:
    """The case with its verdict. `error` is what the case raised, if anything.

    A mismatch that does less harm than `fail_on` counts as known.
    """
    expected = [f for f in findings if f.expects(case.id) and _is_present(f, case, check)]
    seen = set(check.findings)
    excused = []
    unexcused = []
    for problem in _problems(check, error):
        if excuse := _excuse(problem, expected, check):
            seen.add(excuse.id)
            excused.append(str(problem))
        else:
            unexcused.append(problem)
    shown = [finding for finding in findings if finding.id in seen]
    outcome = _combined(unexcused)
    verdict, message = _verdict(case, check, outcome, shown)
    graded = {}
    if isinstance(outcome, Mismatch):
        graded = {"harm": outcome.harm, "cause": outcome.cause, "define": outcome.define}
        if outcome.mildness > HARMS.index(fail_on):
            verdict = "known"
    sound = verdict in ("passed", "known")
    absent = (f for f in expected if f.id not in seen and not f.is_inherited_by(case.backend))
    gone = [finding.id for finding in absent if not finding.is_of_other_versions()]
    measures = list(check.measures.values())
    tightest = max(measures, key=Measure.nearness, default=None)
    return case.model_copy(
        update=graded
        | {
            "verdict": verdict,
            "message": clean(message),
            "error": tightest and tightest.error,
            "bound": tightest and tightest.bound,
            "measures": measures,
            "digest": check.digest,
            "notes": {clean(name, 200): clean(note) for name, note in check.notes.items()},
            "curves": check.curves,
            "figures": check.figures,
            "findings": sorted(seen),
            "symptom": clean("\n".join(excused), _MAX_SYMPTOM),
            "gone": gone if sound else [],
            "covers": sorted(check.covers) if sound and not excused else [],
            "map": (getattr(outcome, "map", None) or check.map) if verdict == "failed" else None,
        }
    )


def _is_present(finding: Finding, case: Case, check: Check) -> bool:
    """Another backend's finding applies only if this case ran the function that has the fault."""
    if finding.arithmetic and case.arithmetic not in finding.arithmetic:
        return False
    return not finding.is_inherited_by(case.backend) or finding.function in check.calls


def _problems(check: Check, error: BaseException | None) -> list[BaseException]:
    """What went wrong, in order. A measure past its limit counts even if nothing was raised."""
    problems: list[BaseException] = list(check.mismatches)
    explained = problems or check.findings or not isinstance(error, Unsupported | None)
    if not explained:
        problems += [Mismatch(m.complaint()) for m in check.measures.values() if m.broken()]
    return problems if error is None else [*problems, error]


def _excuse(problem: BaseException, expected: list[Finding], check: Check) -> Finding | None:
    if isinstance(problem, Unsupported):
        return None
    matching = (f for f in expected if f.message and re.search(f.message, str(problem)))
    return next((f for f in matching if f.allows(check.measures.values())), None)


def _combined(problems: list[BaseException]) -> BaseException | None:
    """Collected mismatches fail a case, even if it went on to be skipped. A crash outranks them."""
    if len(problems) <= 1:
        return problems[0] if problems else None
    if not isinstance(problems[-1], Mismatch | Unsupported):
        return problems[-1]
    mismatches = [p for p in problems if isinstance(p, Mismatch)]
    worst = min(mismatches, key=lambda mismatch: mismatch.mildness)
    joined = Mismatch("\n".join(str(m) for m in mismatches if m.harm == worst.harm))
    vars(joined).update(vars(worst))
    return joined


def worst_mismatch(check: Check, error: BaseException | None) -> Mismatch | None:
    found = [p for p in (*check.mismatches, error) if isinstance(p, Mismatch)]
    return min(found, key=lambda mismatch: mismatch.mildness, default=None)


def _verdict(
    case: Case, check: Check, error: BaseException | None, shown: list[Finding]
) -> tuple[Verdict, str]:
    if isinstance(error, Unsupported):
        return "skipped", str(error)
    if isinstance(error, Mismatch):
        return "failed", str(error)
    if error is not None:
        return "error", str(error) if isinstance(error, RankError) else with_traceback(error)
    if shown:
        return "known", "\n".join(finding.headline(case.backend) for finding in shown)
    return ("passed", "") if check.measures else ("error", "the case compared nothing")


def with_traceback(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not {"_pytest", "pluggy"} & set(Path(frame.filename).parts)
    ]
    stack = "".join(traceback.format_list(frames[-8:]))
    return f"{type(error).__name__}: {error}\n{stack}".rstrip()
