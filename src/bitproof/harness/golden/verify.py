"""`bitproof verify`: the oracle and every backend against a folder of golden files."""

from collections import Counter
from pathlib import Path

from bitproof.devices import open_device
from bitproof.harness.check import Check
from bitproof.harness.golden.folder import Golden, read_golden
from bitproof.harness.golden.manifest import Damage
from bitproof.harness.golden.reference import ORACLE
from bitproof.harness.golden.vectors import Candidate
from bitproof.harness.report import terminal
from bitproof.harness.report.model import Case, clean
from bitproof.harness.subject import Subject, open_subjects
from bitproof.harness.verdicts import conclude


def verify(folder: Path, backends: list[str], device: str) -> int:
    goldens = read_golden(folder)
    subjects, absent = open_subjects(backends, open_device(device))
    candidates: list[Candidate] = [ORACLE, *subjects]
    cases = [
        _judge(golden, candidate)
        for candidate in candidates
        for golden in goldens
        if candidate is ORACLE or not isinstance(golden, Damage)
    ]
    console = terminal.console()
    table = terminal.table("", "match", "differ", "known findings", "not offered")
    for candidate in candidates:
        n = Counter(case.verdict for case in cases if case.backend == candidate.name)
        counts = n["passed"], n["failed"] + n["error"], n["known"], n["skipped"]
        table.add_row(candidate.name, *map(str, counts))
    console.print(table)
    for reason in absent.values():
        console.print(reason)
    terminal.print_details(console, cases, failures=20)

    total = sum(not isinstance(golden, Damage) for golden in goldens)
    if failed := sum(case.verdict in ("failed", "error") for case in cases):
        console.print(f"FAILED: {failed} mismatches in {folder}", style="bold red")
        return 1
    for name in backends:
        if all(case.verdict == "skipped" for case in cases if case.backend == name):
            console.print(f"NOT RUN: {name} offers none of these {total} cases", style="bold red")
            return 3
    console.print(f"PASSED: {total} of {total} cases match in {folder}", style="bold green")
    return 0


def _judge(golden: Golden, candidate: Candidate) -> Case:
    check, error = Check(), None
    try:
        golden.judge(check, candidate)
    except Exception as raised:
        error = raised
    case = Case(id=clean(f"{candidate.name}: {golden.name}"), backend=candidate.name)
    findings = candidate.findings if isinstance(candidate, Subject) else []
    return conclude(case, check, error, findings)
