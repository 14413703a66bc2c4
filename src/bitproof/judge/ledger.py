"""Collects what is judged in a run that goes on: the same cases come up in step after step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel

from bitproof.judge.check import Check, Mismatch
from bitproof.judge.findings import Finding
from bitproof.judge.results import Case
from bitproof.judge.verdicts import conclude
from bitproof.printable import clean

Kind = Literal["resume", "weights", "gemm", "layer", "gradient", "update", "parameters"]
# Where each kind of check stands within a step.
PHASES: dict[Kind, int] = {
    "resume": 0,
    "weights": 1,
    "gemm": 2,
    "layer": 2,
    "gradient": 3,
    "update": 4,
    "parameters": 5,
}


class Failure(BaseModel):
    """The first time that a case failed in one process."""

    case: str
    kind: Kind
    subject: str  # a module or a parameter
    step: int
    rank: int | None  # None if no single rank is at fault, or if there are no ranks
    problem: str

    def __str__(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"step {self.step}{rank}, {self.subject}: {self.problem}"


class Fault(Mismatch):
    """A mismatch that names its own step or rank, since it was found later or by another rank."""

    def __init__(self, problem: str, *, rank: int | None = None, steps_ago: int = 0) -> None:
        super().__init__(problem)
        self.rank = rank
        self.steps_ago = steps_ago


class Ledger:
    def __init__(self, findings: Sequence[Finding] = ()) -> None:
        self.step = 1
        self.rank: int | None = None
        self.failures: dict[str, Failure] = {}
        # Each text is kept with the modules or parameters that it applies to.
        self.warnings: dict[str, dict[str, None]] = defaultdict(dict)
        self.unseen: dict[str, dict[str, None]] = defaultdict(dict)
        self._checks: dict[str, Check] = defaultdict(Check)
        self._findings = list(findings)

    @contextmanager
    def case(self, kind: Kind, subject: str, variant: str = "") -> Iterator[Check]:
        """A mismatch in the enclosed code ends it, and fails the case."""
        case = clean(f"{kind}/{subject}" + (f"-{variant}" if variant else ""), 500)
        try:
            yield self._checks[case]
        except Mismatch as mismatch:
            fault = mismatch if isinstance(mismatch, Fault) else Fault("", rank=self.rank)
            failure = Failure(
                case=case,
                kind=kind,
                subject=clean(subject, 500),
                step=self.step - fault.steps_ago,
                rank=fault.rank,
                problem=clean(str(mismatch)),
            )
            self.failures.setdefault(case, failure)

    def warn(self, text: str, subject: str = "") -> None:
        """For what looks wrong, and may be meant."""
        self.warnings[text][subject] = None

    def withdraw(self, text: str, subject: str) -> None:
        """Take back a warning, now that it has become a failure."""
        self.warnings[text].pop(subject, None)

    def acquit(self, kind: Kind, subject: str) -> None:
        """Drop a case, now that later steps have shown that its failure was meant."""
        for kept in (self.failures, self._checks):
            kept.pop(clean(f"{kind}/{subject}", 500), None)

    def cannot_see(self, text: str, subject: str = "") -> None:
        self.unseen[text][subject] = None

    def cases(self) -> list[Case]:
        cases = []
        for name, check in self._checks.items():
            failure = self.failures.get(name)
            if failure or check.measures:
                error = Mismatch(str(failure)) if failure else None
                case = conclude(Case(id=name), check, error, self._findings)
                # Few runs repeat bit for bit, and a map of a sample shows nothing.
                cases.append(case.model_copy(update={"digest": None, "map": None}))
        return cases


def require(check: Check, claim: str, holds: bool, problem: str | Mismatch) -> None:
    """A comparison that has no size: it holds or it does not."""
    check.measure(claim, not holds, 0)
    if not holds:
        raise Mismatch(problem) if isinstance(problem, str) else problem
    check.covers.add("values")


def times(ratio: float) -> str:
    """Such as "4 times too small", for a result that is `ratio` times the right one."""
    if ratio <= 0:
        return "zero" if ratio == 0 else "of the wrong sign"
    factor = max(ratio, 1 / ratio)
    digits = ".0f" if 1e3 <= factor < 1e9 else ".4g"
    return f"{factor:{digits}} times too {'large' if ratio > 1 else 'small'}"
