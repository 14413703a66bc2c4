"""Known findings: real faults of a backend, which are reported and do not fail a run."""

import importlib.metadata
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Self

from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from bitproof.backends import BUILT_IN
from bitproof.errors import BadInput, unknown
from bitproof.judge.masks import MASKS


class Finding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(min_length=1, max_length=100)
    backend: str  # as `--backend` takes it
    versions: str = ""  # the versions of `package` that have the fault; empty means all
    package: str | None = None  # by default, the package with the backend's name
    devices: list[str] | None = None
    summary: str = Field(min_length=1, max_length=500)
    reproducer: str = ""  # needs no bitproof, and fails on its last line while the fault is there
    ranks: int = 1  # above 1, the reproducer runs under torchrun
    cases: list[str] = Field(min_length=1)  # globs of the cases that must show the fault
    # A finding has one of the next two, which says what it excuses.
    trigger: str | None = None  # in any case: the elements that this function of `masks` marks
    message: str | None = None  # in its own `cases`: a failure whose text matches this pattern
    fatal: bool = False  # it kills a rank, or leaves one waiting

    @field_validator("id", "backend", "summary")
    @classmethod
    def _on_one_line(cls, text: str) -> str:
        return " ".join(text.split())

    @field_validator("cases", "devices", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if bool(self.trigger) == bool(self.message):
            raise ValueError("it needs either a message or a trigger, to say what it excuses")
        if self.trigger and self.trigger not in MASKS:
            raise unknown("trigger", self.trigger, MASKS)
        if self.backend not in BUILT_IN and ":" not in self.backend:
            raise unknown("backend", self.backend, [*BUILT_IN, "pkg.module:Class"])
        if self.versions and ":" in self.backend and not self.package:
            raise ValueError("versions needs a package, to say whose versions they are")
        SpecifierSet(self.versions)
        try:
            re.compile(self.message or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"message is not a regular expression: {error}") from None
        return self

    def expects(self, case: str) -> bool:
        return any(case == pattern or fnmatchcase(case, pattern) for pattern in self.cases)

    def holds(self, version: str, device: str) -> bool:
        listed = not self.versions or SpecifierSet(self.versions).contains(
            version, prereleases=True
        )
        return listed and device in (self.devices or [device])

    def holds_here(self, device: str) -> bool:
        package = self.package or self.backend
        try:
            return self.holds(importlib.metadata.version(package) if self.versions else "", device)
        except importlib.metadata.PackageNotFoundError:
            raise BadInput(f"finding {self.id}: package {package!r} is not installed") from None


def findings_for(
    findings: Sequence[Finding], backend: str, version: str, device: str
) -> list[Finding]:
    return [f for f in findings if f.backend == backend and f.holds(version, device)]


def with_own(stock: list[Finding], own: list[Finding], backend: str, device: str) -> list[Finding]:
    """Add the user's findings to a backend's. One with the id of a stock finding replaces it."""
    applying = [f for f in own if f.backend == backend and f.holds_here(device)]
    return list({finding.id: finding for finding in (*stock, *applying)}.values())
