"""Collects what is judged in a run that goes on: the same cases come up in step after step.

A case is right once a comparison on telling values has held, which `Check.covers` shows. It is
wrong from its first mismatch on. Any other case is skipped, with a reason.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from bitproof.audit.layout import Weight
from bitproof.audit.notices import WARNINGS
from bitproof.audit.record import Aspect, Failure, Kind, Tally
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.findings import Finding
from bitproof.judge.results import Case
from bitproof.judge.verdicts import conclude
from bitproof.printable import clean

_SHOWS_NOTHING = "its values were all zero or not finite, and so show nothing"


class Fault(Mismatch):
    """A mismatch that names its own step or rank, since it was found later or by another rank."""

    def __init__(self, problem: str, *, rank: int | None = None, step: int | None = None) -> None:
        super().__init__(problem)
        self.rank = rank
        self.step = step


def case_id(kind: Kind, subject: str, variant: str = "") -> str:
    return clean(f"{kind}/{subject}" + (f"-{variant}" if variant else ""), 500)


class Ledger:
    def __init__(self, findings: Sequence[Finding] = ()) -> None:
        self.step = 1
        self.rank: int | None = None
        self.tally = Tally()
        self.failures: dict[str, Failure] = {}
        self.doubts: dict[str, str] = {}  # by case
        # Each id is kept with the modules or parameters that it applies to.
        self.warnings: dict[str, dict[str, None]] = defaultdict(dict)
        self.findings = {finding.id: finding for finding in findings}
        self._checks: dict[str, Check] = defaultdict(Check)
        self._reasons: dict[str, str] = {}
        self._sizes: dict[str, float] = {}
        self._handed_over: set[str] = set()

    @contextmanager
    def case(self, kind: Kind, subject: str, variant: str = "") -> Iterator[Check]:
        """A mismatch in the enclosed code ends it, and fails the case."""
        case = case_id(kind, subject, variant)
        try:
            yield self._checks[case]
        except Mismatch as mismatch:
            fault = mismatch if isinstance(mismatch, Fault) else Fault("", rank=self.rank)
            failure = Failure(
                case=case,
                kind=kind,
                subject=clean(subject, 500),
                step=fault.step or self.step,
                rank=fault.rank,
                problem=clean(str(mismatch)),
            )
            self.failures.setdefault(case, failure)

    def fail(self, kind: Kind, subject: str, problem: str | Mismatch) -> None:
        with self.case(kind, subject):
            raise Mismatch(problem) if isinstance(problem, str) else problem

    def skip(self, kind: Kind, subject: str, reason: str, variant: str = "") -> None:
        """This call or step cannot be judged. The case is right if another one is."""
        self._checks[case := case_id(kind, subject, variant)]
        self._reasons[case] = reason

    def hand_over(self, kind: Kind, subject: str) -> None:
        """Another rank judges this. Here it is a case only if something else is compared."""
        self._handed_over.add(case_id(kind, subject))

    def drop(self, kind: Kind, subject: str, variant: str) -> None:
        """For a skipped part of a case, now that the case itself has covered that part."""
        self._checks.pop(case_id(kind, subject, variant), None)

    def doubt(self, kind: Kind, subject: str, reason: str) -> None:
        """It shows a difference that may be meant. The case is not judged, whatever else holds."""
        self._checks[case := case_id(kind, subject)]
        self.doubts.setdefault(case, reason)

    def warn(self, warning: str, subject: str = "") -> None:
        """For what has been judged, or needs no verdict, and is seldom meant."""
        assert warning in WARNINGS
        self.warnings[warning][subject] = None

    def warn_of_most(self, warning: str, size: float, text: str) -> None:
        """For a warning that has a size. The largest so far is kept, and `text` formats it."""
        if size > self._sizes.get(warning, 0):
            self._sizes[warning] = size
            self.warnings[warning].clear()
            self.warn(warning, text.format(size))

    def detects(self, kind: Kind, limit: float) -> None:
        """A case of this kind has passed. A smaller relative error would have passed too."""
        self.tally.detects[kind] = max(limit, self.tally.detects.get(kind, 0))

    def withdraw(self, warning: str, subject: str) -> None:
        """For a warning that something never happens, now that it has."""
        self.warnings[warning].pop(subject, None)

    def concerns(self, aspect: Aspect, weights: Iterable[Weight], case: str) -> None:
        """These weights count towards the coverage if this case is judged."""
        for weight in weights:
            self.tally.cases_of[aspect].setdefault(weight.name, set()).add(case)

    def cases(self) -> list[Case]:
        cases = []
        for name, check in self._checks.items():
            failure = self.failures.get(name)
            if failure or ((check.covers or check.findings) and name not in self.doubts):
                error = Mismatch(str(failure)) if failure else None
                # A finding counts only where a check has found its very cause.
                shown = [self.findings[own] for own in check.findings & self.findings.keys()]
                case = conclude(Case(id=name), check, error, shown)
                # Few runs repeat bit for bit, and a map of a sample shows nothing.
                cases.append(case.model_copy(update={"digest": None, "map": None}))
            elif name not in self._handed_over:
                reason = self.doubts.get(name) or self._reasons.get(name, _SHOWS_NOTHING)
                cases.append(Case(id=name, verdict="skipped", message=clean(reason)))
        return cases
