"""Rewrites the manual's generated tables from their sources: python scripts/tables.py

Each table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from bitproof.audit.notices import WARNINGS
from bitproof.faults import all_faults
from bitproof.judge.findings import Finding
from bitproof.stored.findings import stock_findings

ROOT = Path(__file__).parents[1]
STACKS = ROOT / "tests/stacks"
SEEN_ON_A_GPU = {"torch-output-scale-ignored"}
Rows = Iterable[Sequence[object]]


def warnings() -> Rows:
    yield "id", "message", "what to do"
    for name, notice in WARNINGS.items():
        yield f"`{name}`", re.sub(r"\b(by|to)$", r"\1 …", notice.text), notice.advice


def stacks() -> Rows:
    # axolotl's file comes first, so that its older pins of shared packages are replaced.
    files = *sorted(STACKS.glob("requirements*.txt")), ROOT / "images/cpu/requirements.txt"
    pins = dict(re.findall(r"(?m)^([\w-]+)==([\d.]+)", "".join(f.read_text() for f in files)))
    yield "stack", "tested version", "what is judged", "what stood in for the GPU"
    for name, stack in tomllib.loads((STACKS / "stacks.toml").read_text()).items():
        versions = ", ".join(pins[package] for package in stack["packages"])
        yield name, versions, stack["judged"], stack["stand_in"]


def findings() -> Rows:
    yield "id", "seen in", "fault"
    for finding in sorted(stock_findings(), key=lambda finding: finding.id):
        is_unrun = finding.devices == ["cuda"] and finding.id not in SEEN_ON_A_GPU
        unrun = " **From its source; not run.**" if is_unrun else ""
        yield f"`{finding.id}`", _releases(finding), finding.summary + unrun


def _releases(finding: Finding) -> str:
    releases = (f"{major}.{minor}" for major in range(6) for minor in range(60))
    listed = [release for release in releases if finding.lists(release)]
    return " to ".join(dict.fromkeys((listed[0], listed[-1])))


def fault_counts() -> Rows:
    counts = Counter(fault.suite for fault in all_faults())
    yield "suite", *(f"`{suite}`" for suite in counts)
    yield "planted faults", *counts.values()


def faults() -> Rows:
    yield "id", "suite", "fault", "modelled on"
    for fault in all_faults():
        if fault.id and fault.source:
            link = f"[{fault.source}](https://github.com/{fault.source.replace('#', '/issues/')})"
            yield fault.id, f"`{fault.suite}`", fault.summary, link


TABLES: dict[str, Callable[[], Rows]] = {
    rows.__name__: rows for rows in (warnings, stacks, findings, fault_counts, faults)
}


def refreshed(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        head, *body = TABLES[found[1]]()
        rows = (map(str, row) for row in (head, ["---"] * len(head), *body))
        lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        return f"<!-- table: {found[1]} -->\n{lines}<!-- end -->"

    return re.sub(r"(?s)<!-- table: (\w+) -->.*?<!-- end -->", table, page)


if __name__ == "__main__":
    for file in (ROOT / "docs").glob("*.md"):
        file.write_text(refreshed(file.read_text()))
