"""Known findings: real faults of a backend, which are reported and do not fail a run."""

import glob
import importlib.metadata
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Self

from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from bitproof.backends.loading import BUILT_IN, DISTRIBUTIONS
from bitproof.backends.protocol import Arithmetic
from bitproof.devices import xla_platform
from bitproof.errors import BadInput, unknown
from bitproof.judge.masks import MASKS
from bitproof.judge.results import Measure


class Finding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(min_length=1, max_length=100)
    backend: str  # as `--backend` takes it
    # The versions of `package` that are known to have the fault. A user's own entry applies only
    # to these, or to all if it names none. A stock entry applies to any version that shows it.
    versions: str = ""
    package: str | None = None  # by default, the package with the backend's name
    devices: list[str] | None = None  # "cpu", "cuda" or "xla"; or only "xla:cpu" or "xla:tpu"
    arithmetic: list[Arithmetic] | None = None  # it is expected only in cases that ran so
    summary: str = Field(min_length=1, max_length=500)
    reproducer: str = ""  # needs no bitproof, and fails on its last line while the fault is there
    ranks: int = 1  # above 1, the reproducer runs under torchrun
    cases: list[str] = Field(min_length=1)  # globs of the cases that show the fault
    # A finding has one of the next two, which says what it excuses.
    trigger: str | None = None  # in any case: the elements that this function of `masks` marks
    message: str | None = None  # in its own `cases`: a failure whose text matches this pattern
    limits: dict[str, float] = {}  # for a measure's name, the largest error that `message` excuses
    function: str | None = None  # where the fault lies. A user's backend that calls it has it too
    shared: bool = False  # built-in backends call that function too, as all do FSDP2's
    fatal: bool = False  # it kills a rank, or leaves one waiting

    @field_validator("id", "backend", "summary")
    @classmethod
    def _on_one_line(cls, text: str) -> str:
        return " ".join(text.split())

    @field_validator("cases", "devices", "arithmetic", mode="before")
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

    def allows(self, measures: Iterable[Measure]) -> bool:
        """Whether no error is over its limit. One that is not finite is left to `message`."""
        return all((m.error or 0) <= self.limits[m.name] for m in measures if m.name in self.limits)

    def is_inherited_by(self, backend: str | None) -> bool:
        return self.function is not None and backend not in (None, self.backend)

    def headline(self, backend: str | None) -> str:
        origin = f" (inherited from {self.backend})" if self.is_inherited_by(backend) else ""
        return f"{self.id}{origin}: {self.summary}"

    def applies_on(self, device: str) -> bool:
        names = {device, f"xla:{xla_platform().lower()}"} if device == "xla" else {device}
        return not self.devices or not names.isdisjoint(self.devices)

    def lists(self, version: str) -> bool:
        return not self.versions or SpecifierSet(self.versions).contains(version, prereleases=True)

    def holds_here(self, device: str) -> bool:
        if (version := _version_of(self._package) if self.versions else "") is None:
            raise BadInput(f"finding {self.id}: package {self._package!r} is not installed")
        return self.lists(version) and self.applies_on(device)

    def is_of_other_versions(self) -> bool:
        """Then its absence is no news."""
        version = _version_of(self._package)
        return version is not None and not self.lists(version)

    @property
    def _package(self) -> str:
        return self.package or DISTRIBUTIONS.get(self.backend, self.backend)


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def findings_for(stock: Sequence[Finding], backend: str, device: str) -> list[Finding]:
    """A built-in backend's own findings, or those that a user's backend can inherit."""
    here = [finding for finding in stock if finding.applies_on(device)]
    if backend in BUILT_IN:
        shared = (_in_cases_of(backend, f) for f in here if f.shared and f.backend != backend)
        return [*(finding for finding in here if finding.backend == backend), *shared]
    return [_in_cases_of(backend, finding) for finding in here if finding.function]


def _in_cases_of(backend: str, finding: Finding) -> Finding:
    theirs, ours = (f"/{glob.escape(name)}-" for name in (finding.backend, backend))
    cases = [pattern.replace(theirs, ours, 1) for pattern in finding.cases]
    return finding.model_copy(update={"cases": cases})


def with_own(stock: list[Finding], own: list[Finding], backend: str, device: str) -> list[Finding]:
    """Add the user's findings to a backend's. One with the id of a stock finding replaces it."""
    applying = [f for f in own if f.backend == backend and f.holds_here(device)]
    replaced = {finding.id for finding in applying}
    return [*applying, *(finding for finding in stock if finding.id not in replaced)]
