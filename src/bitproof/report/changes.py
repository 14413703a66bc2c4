"""How each case changed between two runs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from bitproof.judge.results import Case, Measure
from bitproof.printable import gist
from bitproof.report import overview
from bitproof.report.model import Report

Kind = Literal[
    "worse", "grew", "stopped", "fallback", "bits", "persists", "failing", "better", "new"
]
REGRESSIONS: set[Kind] = {"worse", "grew", "stopped", "fallback", "bits"}
# How much the error of a known fault may grow. It is a choice, which allows for another order of
# summation. An exact comparison counts wrong elements, and may not grow at all.
GROWTH = 1.1
_BADNESS = {"passed": 0, "known": 1, "failed": 2, "error": 2}


def changes(old: Report, new: Report, *, bits: bool) -> dict[Kind, list[tuple[Case, str]]]:
    """The cases of each kind of change, each with a line that describes it."""
    before, after = ({case.id: case for case in report.cases} for report in (old, new))
    same_inputs = old.seed == new.seed
    found: dict[Kind, list[tuple[Case, str]]] = defaultdict(list)
    # An audit has some cases only while they fail, and passes only if it has judged enough.
    is_mended = new.session == "audit" and new.exit_code == 0
    for case_id, case in (before | after).items():
        if is_mended and case.failed and case_id not in after:
            found["better"].append((case, f"{case.verdict} -> absent"))
            continue
        for kind, detail in _compare(before.get(case_id), after.get(case_id), bits, same_inputs):
            found[kind].append((case, detail))
    return dict(found)


def _compare(
    old: Case | None, new: Case | None, bits: bool, same_inputs: bool
) -> Iterator[tuple[Kind, str]]:
    move = f"{old.verdict if old else 'absent'} -> {new.verdict if new else 'absent'}"
    if new and new.message:
        move += ": " + new.message.partition("\n")[0]
    if not (new and new.ran):
        if old and old.ran:
            yield "stopped", move
        return
    if not (old and old.ran):
        yield "worse" if new.failed else "new", move
        return
    if old.arithmetic == "native" != new.arithmetic:
        yield "fallback", f"native -> {new.arithmetic}"
    other_bits = bits and old.digest != new.digest
    if old.verdict == "known" and (new.verdict == "known" or _fails_alike(old, new)):
        if growth := _growth(old, new, same_inputs):
            yield "grew", growth
        elif other_bits or new.failed:
            yield "persists", f"{', '.join(old.findings)}: {old.verdict} -> {new.verdict}"
    elif step := _BADNESS[new.verdict] - _BADNESS[old.verdict]:
        gone = f": {', '.join(old.findings)} is gone" if step < 0 and old.findings else ""
        yield "worse" if step > 0 else "better", move + gone
    elif new.failed and (old.verdict != new.verdict or other_bits):
        yield "failing", move
    elif other_bits:
        errors = " -> ".join(overview.number(case.error) for case in (old, new))
        yield "bits", f"{old.digest} -> {new.digest}, error {errors}"


def _fails_alike(old: Case, new: Case) -> bool:
    """Whether a failure is the fault that was known, whose entry does not cover the new run."""
    if not new.failed:
        return False
    if old.symptom:
        return gist(old.symptom) == gist(new.message)
    # A finding with a trigger leaves no symptom, and neither do the first reports.
    broken = any(measure.broken() for measure in new.measures)
    return broken and (old.digest, old.measures) == (new.digest, new.measures)


def _growth(old: Case, new: Case, same_inputs: bool) -> str | None:
    """How a known fault got worse, or None if it did not."""
    same_outputs = old.digest and old.digest == new.digest
    if not same_outputs and (added := sorted(set(new.findings) - set(old.findings))):
        return f"{', '.join(added)} shows now, and did not before"
    if old.measures and not new.measures:
        return "it gave a result before, and now gives none"
    before = {measure.name: measure for measure in old.measures}
    for now in new.measures if same_inputs else ():
        was = before.get(now.name)
        if was and now.broken() and (not was.broken() or _size(now) > _allowed(was)):
            errors = " -> ".join(overview.number(measure.error) for measure in (was, now))
            return f"{', '.join(old.findings)}: {now.name} {errors}"
    return None


def _size(measure: Measure) -> float:
    return math.inf if measure.error is None else measure.error


def _allowed(was: Measure) -> float:
    return _size(was) * (1 if was.bound == 0 else GROWTH)
