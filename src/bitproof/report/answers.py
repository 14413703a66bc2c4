"""What the top of a page says beside the verdict: how much was judged, and what to do next."""

from bitproof.report import overview, survey
from bitproof.report.model import Report


def judged(report: Report) -> str:
    if report.survey and report.survey.coverage:
        steps = len(report.survey.steps)
        return f"{survey.coverage(report.survey)}, in {steps} step{'s' * (steps != 1)}"
    return f"{sum(case.ran for case in report.cases)} of {len(report.cases)} cases"


def next_step(report: Report) -> str:
    if report.status == "incomplete":
        return "The run has not ended, or it was killed. Wait for it, or run it again."
    if any(case.failed for case in report.cases):
        return "Fix the first failure below, and run again. The others may follow from it."
    if report.status == "cannot_run" and report.cases:
        return "Nothing is known to be wrong, but too little was judged. The reason is below."
    if not overview.passed(report):
        return "Remove the cause that is given below, and run again."
    if report.warnings:
        return "Read the warnings below. They did not change the verdict."
    if any(case.verdict == "known" for case in report.cases):
        return "Check whether the known findings below affect you. They did not fail the run."
    return "Nothing to fix."
