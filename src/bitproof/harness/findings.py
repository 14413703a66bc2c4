"""Known findings: real faults of third-party backends, listed in findings.toml."""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict


class Finding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str
    backend: str
    versions: str
    devices: list[str] | None = None
    summary: str
    reproducer: str  # needs no bitproof, and fails on its last line while the fault is there
    ranks: int = 1  # above 1, the reproducer runs under torchrun
    cases: list[str]  # globs of the cases that must show the fault
    # What the finding excuses, and nothing else; it has one of the two.
    trigger: str | None = None  # in any case, the elements that this function of `triggers` marks
    message: str | None = None  # in its `cases`, a failure whose text matches this pattern
    fatal: bool = False  # it kills or strands a rank

    def expects(self, case: str) -> bool:
        return any(fnmatchcase(case, pattern) for pattern in self.cases)


@cache
def all_findings() -> list[Finding]:
    data = tomllib.loads(Path(__file__).with_name("findings.toml").read_text())
    return [Finding(**entry) for entry in data["finding"]]


def findings_for(backend: str, version: str, device: str) -> list[Finding]:
    return [
        finding
        for finding in all_findings()
        if finding.backend == backend
        and SpecifierSet(finding.versions).contains(version, prereleases=True)
        and device in (finding.devices or [device])
    ]
