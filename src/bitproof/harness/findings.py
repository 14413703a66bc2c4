"""Known findings: real faults of backends, listed in findings.toml or in a file of the user's."""

import codecs
import importlib.metadata
import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Self

from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from bitproof.backends import BUILT_IN
from bitproof.errors import BadInput, unknown
from bitproof.harness import triggers

MAX_BYTES = 2**20


class Finding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(min_length=1, max_length=100)
    backend: str  # as `--backend` takes it
    versions: str = ""  # of `package`; empty is any
    package: str | None = None  # by default, that of the backend's name
    devices: list[str] | None = None
    summary: str = Field(min_length=1, max_length=500)
    reproducer: str = ""  # needs no bitproof, and fails on its last line while the fault is there
    ranks: int = 1  # above 1, the reproducer runs under torchrun
    cases: list[str] = Field(min_length=1)  # globs of the cases that must show the fault
    # What the finding excuses, and nothing else; it has one of the two.
    trigger: str | None = None  # in any case, the elements that this function of `triggers` marks
    message: str | None = None  # in its `cases`, a failure whose text matches this pattern
    fatal: bool = False  # it kills or strands a rank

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
        if self.trigger and self.trigger not in triggers.TRIGGERS:
            raise unknown("trigger", self.trigger, triggers.TRIGGERS)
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


def read_findings(path: Path) -> list[Finding]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MB")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return _entries(tomllib.loads(raw.decode("utf-16" if wide else "utf-8-sig")))
    except OSError as error:
        why = str(error.strerror)
    except RecursionError:
        why = "it is nested too deeply"
    except UnicodeError:
        why = "it is not UTF-8 text"
    except ValueError as error:
        why = str(error)
    raise BadInput(f"cannot read the findings in {path}: {why}")


def _entries(data: dict[str, Any]) -> list[Finding]:
    for key in sorted(data.keys() - {"schema_version", "finding"}):
        raise unknown("key", key, ["schema_version", "finding"])
    if (version := data.get("schema_version", 1)) != 1:
        raise ValueError(f"its schema_version is {version!r}, and this bitproof reads 1")
    entries, found = data.get("finding", []), dict[str, Finding]()
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError("each entry must start with [[finding]]")
    for number, entry in enumerate(entries, 1):
        for key in sorted(entry.keys() - Finding.model_fields.keys()):
            raise ValueError(f"finding {number}: {unknown('key', key, Finding.model_fields)}")
        try:
            finding = Finding(**entry)
        except ValidationError as error:
            problem = error.errors()[0]
            words = [*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")]
            raise ValueError(": ".join([f"finding {number}", *words])) from None
        if found.setdefault(finding.id, finding) is not finding:
            raise ValueError(f"finding {number}: the id {finding.id!r} is used twice")
    return list(found.values())


@cache
def all_findings() -> list[Finding]:
    return read_findings(Path(__file__).with_name("findings.toml"))


def findings_for(backend: str, version: str, device: str) -> list[Finding]:
    return [f for f in all_findings() if f.backend == backend and f.holds(version, device)]


def with_own(stock: list[Finding], own: list[Finding], backend: str, device: str) -> list[Finding]:
    """A backend's findings, with the user's. Of two with one id, the user's stands."""
    applying = [f for f in own if f.backend == backend and f.holds_here(device)]
    return list({finding.id: finding for finding in (*stock, *applying)}.values())
