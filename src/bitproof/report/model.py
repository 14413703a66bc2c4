"""The contents of report.json. results/report.schema.json is generated from these classes."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel

from bitproof.judge.results import Case, Verdict


class Report(BaseModel):
    """One run of one suite."""

    schema_version: Literal[1] = 1
    session: str
    # A report says "incomplete" while the run is in progress, and so also after a SIGKILL.
    status: Literal["passed", "failed", "bad_input", "cannot_run", "incomplete"] = "incomplete"
    exit_code: int = 1
    cause: str = ""  # why the run as a whole failed, where no case says so
    warnings: list[str] = []  # what the user should know, though it changed no verdict
    running: str | None = None  # the case in progress when the run was cut short
    started: str
    seconds: float = 0.0
    arguments: list[str] = []
    seed: int = 0
    level: str = "quick"
    stack: dict[str, str] = {}
    cases: list[Case] = []

    def counts(self) -> Counter[Verdict]:
        return Counter(case.verdict for case in self.cases)
