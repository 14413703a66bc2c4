"""The suites catch every planted fault, and each of their checks catches one."""

from collections import Counter

import numpy as np
from runs import SOUND

from bitproof.report.overview import CAUGHT_BY


def test_caught(check, fault, runs):
    check.notes |= {"fault": fault.label, "summary": fault.summary, "suite": fault.suite}
    if fault.source:
        check.notes["source"] = fault.source
    cases = runs.cases(fault)
    catches = Counter(case.check for case in runs.catches(fault))
    ran = Counter(case.check for case in cases if case.ran)
    check.notes |= {CAUGHT_BY + name: f"{n} of {ran[name]} cases" for name, n in catches.items()}
    # As an output, the names enter the case's digest, so `bitproof diff` sees them change.
    names = np.frombuffer(" ".join(sorted(catches)).encode(), np.uint8)
    check.output("checks that caught it", names, names)

    alarms = [case for case in runs.cases(fault, SOUND) if case.failed]
    check.at_most("failures with no fault planted", len(alarms), 0, first_of(alarms))
    others = first_of([case for case in cases if case.failed])
    why = f"No case failed with /{fault.says}/. {others or f'All {ran.total()} passed.'}"
    check.at_most("escaped", not catches, 0, why)


def test_every_check_catches(check, suite, runs):
    faults = [fault for fault in runs.faults if fault.suite == suite]
    ran = {case.check for fault in faults for case in runs.cases(fault, SOUND) if case.ran}
    idle = sorted(ran - {case.check for fault in faults for case in runs.catches(fault)})
    check.at_most("checks that caught nothing", len(idle), 0, ", ".join(idle))


def first_of(failures):
    return (
        f"{len(failures)} failed, first {failures[0].id}: {failures[0].message}" if failures else ""
    )
