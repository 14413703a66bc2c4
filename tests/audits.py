"""Audits the scripts of tests/audited in this process, or as a command."""

import subprocess
import sys
from contextlib import suppress

from helpers import ENV, ROOT, Run, command, read_reports

import bitproof
from bitproof.errors import CannotRun, Failed

SCRIPTS = ROOT / "tests/audited"


def audit(results, script, *arguments, **options):
    with suppress(Failed, CannotRun), bitproof.audited(results, **options):
        script(*arguments)


def report_of(results, script, *arguments, **options):
    audit(results, script, *arguments, **options)
    return read_reports(results / "audit")[0]


def first_failure(report):
    assert report.exit_code == 1, report.cause or report.warnings
    return report.cases[0].message


def assert_passed(report):
    """It is green because every weight was judged."""
    assert report.exit_code == 0, report.cause or report.cases[0].message
    trained, linear = report.survey.coverage.trained, report.survey.coverage.linear
    assert 0 < trained.judged == trained.total, report.survey.unseen
    assert linear.judged == linear.total, report.survey.unseen


def judged(report, kind):
    """The subjects of this kind's cases that passed."""
    found = (case.id.partition("/") for case in report.cases if case.verdict == "passed")
    return {subject for own, _, subject in found if own == kind}


def warning_ids(report):
    return {warning[1:].partition("]")[0] for warning in report.warnings}


def run_audit(results, *arguments, env=ENV):
    words = command("audit", "--results", results, *arguments)
    done = subprocess.run(words, capture_output=True, text=True, env=env, timeout=600)
    return Run(
        done.returncode, done.stdout + done.stderr, *read_reports(results / "audit"), results
    )


def torchrun(ranks=2):
    launcher = sys.executable, "-m", "torch.distributed.run"
    return *launcher, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
