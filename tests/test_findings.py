"""Known findings are real, and excuse no more than themselves."""

import traceback

import numpy as np
import pytest
import torch
from planted import SkipsNaN
from ranks import on_ranks

from bitproof.harness.check import Check, Mismatch
from bitproof.harness.findings import all_findings, findings_for
from bitproof.harness.quantizer import check_quantizer
from bitproof.harness.report.model import Case
from bitproof.harness.subject import Subject
from bitproof.harness.verdicts import conclude
from bitproof.recipes import MXScaling

TORCHAO = findings_for("torchao", "0.18.0", "cpu")


def failing_line(reproducer):
    try:
        exec(compile(reproducer, "reproducer", "exec"), {})
    except (AssertionError, RuntimeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        return next(frame.lineno for frame in frames if frame.filename == "reproducer")
    return None


@pytest.mark.parametrize("finding", all_findings(), ids=lambda finding: finding.id)
def test_the_reproducer_fails_on_its_last_line(finding):
    assert "bitproof" not in finding.reproducer
    assert bool(finding.trigger) != bool(finding.message)
    lines = on_ranks(finding.ranks, failing_line, finding.reproducer)
    assert set(lines) - {None} == {len(finding.reproducer.splitlines())}


def test_findings_hold_for_their_versions_only():
    assert TORCHAO
    assert not findings_for("torchao", "0.19.0", "cpu")


def test_a_fix_upstream_shows():
    check = Check()
    check.at_most("codes", 0, 0)
    case = conclude(Case(id="quantize/torchao-mxfp8.e4m3.rceil-tiny-fp32"), check, None, TORCHAO)
    assert case.verdict == "failed"
    assert "torchao-mx-smallest-scale no longer shows" in case.message


def test_another_error_in_an_expected_case_is_not_excused():
    case = conclude(Case(id="autocast/torchao-mxfp8"), Check(), Mismatch("y is wrong"), TORCHAO)
    assert (case.verdict, case.message) == ("failed", "y is wrong")


def test_a_fault_outside_the_trigger_is_not_excused():
    subject = Subject("other", SkipsNaN(), torch.device("cpu"))
    subject.findings = TORCHAO
    x = np.full((2, 32), 2.0**-120, np.float32)
    x[1, 0] = np.nan
    with pytest.raises(Mismatch, match=r"First at \[1, 0\]"):
        check_quantizer(Check(), subject, x, MXScaling())


def test_a_case_that_compares_nothing_is_an_error():
    assert conclude(Case(id="empty/case"), Check(), None, []).verdict == "error"
