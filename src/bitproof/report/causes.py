"""Groups a run's failures by their cause, worst first."""

from collections import defaultdict
from dataclasses import dataclass

from bitproof.judge.results import HARMS, Case, Harm
from bitproof.printable import gist

HARM_WORDS: dict[Harm | None, str] = {
    None: "no result",
    "not-finite": "not finite",
    "wrong-value": "a wrong value",
    "more-error": "more error than the recipe makes",
    "other-bits": "harmless: other bits, the same error",
}


@dataclass
class Cause:
    cases: list[Case]  # the first shows it best

    @property
    def case(self) -> Case:
        return self.cases[0]

    @property
    def harm(self) -> str:
        return HARM_WORDS[self.case.harm] if self.case.harm or self.case.verdict == "error" else ""

    @property
    def text(self) -> str:
        return self.case.cause or self.case.message.partition("\n")[0]


def causes(cases: list[Case]) -> list[Cause]:
    """Those that `--fail-on` let pass are among them. An audit's stay in the order of time."""
    groups: dict[tuple[object, ...], list[Case]] = defaultdict(list)
    for case in cases:
        if (case.failed or case.harm) and not case.follows:
            groups[key_of(case)].append(case)
    found = [
        Cause(sorted(some, key=lambda c: (_rank(c), not c.vector))) for some in groups.values()
    ]
    return sorted(found, key=lambda cause: _rank(cause.case) if cause.case.backend else 0)


def key_of(case: Case) -> tuple[object, ...]:
    """Another definition is one cause, whatever it does to each input."""
    if case.cause:
        return case.backend, case.cause, None if case.define else case.harm
    return case.backend, case.check, case.harm, gist(case.message) if case.backend else case.id


def _rank(case: Case) -> int:
    """A crash, or a failure in a report from before grading, counts as a wrong value."""
    return HARMS.index(case.harm or "wrong-value")
