"""What running the blocks has shown of each stored tensor, for that tensor's own case to report."""

from collections import defaultdict
from dataclasses import dataclass, field

from bitproof.judge.check import Check, Mismatch
from bitproof.judge.weights.causes import Blame
from bitproof.judge.weights.verdict import failure


@dataclass
class Verdict:
    check: Check = field(default_factory=Check)
    problem: Mismatch | None = None
    # A weight's input is the original's. So a comparison with the original may name the cause.
    has_plain_input: bool = False

    def report(self, check: Check) -> None:
        check.absorb(self.check.export())
        if self.check.figures.get("error", 0) >= check.figures.get("error", 0):
            check.figures = self.check.figures or check.figures
        if self.problem:
            raise self.problem


class Verdicts(defaultdict[str, Verdict]):
    """By mark: a tensor's key, followed by its expert if it holds several."""

    def __init__(self) -> None:
        super().__init__(Verdict)

    def fail(self, mark: str, cause: str, detail: str = "") -> None:
        self[mark].problem = self[mark].problem or failure(Blame(mark, cause, detail))
