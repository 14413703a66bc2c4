"""`bitproof verify`: compares the oracle and every backend with a folder of golden files."""

from argparse import Namespace
from collections import Counter

from bitproof.cli.stack import open_stack
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.check import Check
from bitproof.judge.results import Case
from bitproof.judge.verdicts import conclude
from bitproof.printable import clean
from bitproof.report import terminal
from bitproof.stored.golden.folder import Golden, read_golden
from bitproof.stored.golden.manifest import WrongChecksum
from bitproof.stored.golden.reference import ORACLE
from bitproof.stored.golden.vectors import Implementation


def run(args: Namespace) -> int:
    folder = args.folder
    goldens = read_golden(folder)
    backends, absent = open_stack(args)
    implementations: list[Implementation] = [ORACLE, *backends]
    cases = [
        _judge(golden, implementation)
        for implementation in implementations
        for golden in goldens
        if implementation is ORACLE or not isinstance(golden, WrongChecksum)
    ]
    console = terminal.console()
    table = terminal.table("", "match", "differ", "known findings", "not offered")
    for implementation in implementations:
        n = Counter(case.verdict for case in cases if case.backend == implementation.name)
        counts = n["passed"], n["failed"] + n["error"], n["known"], n["skipped"]
        table.add_row(implementation.name, *map(str, counts))
    console.print(table)
    for reason in absent.values():
        console.print(reason)
    terminal.print_details(console, cases, failures=20)

    total = sum(not isinstance(golden, WrongChecksum) for golden in goldens)
    if failed := sum(case.verdict in ("failed", "error") for case in cases):
        console.print(f"FAILED: {failed} mismatches in {folder}", style="bold red")
        return 1
    for name in args.backend:
        if all(case.verdict == "skipped" for case in cases if case.backend == name):
            console.print(f"NOT RUN: {name} offers none of these {total} cases", style="bold red")
            return 3
    console.print(f"PASSED: {total} of {total} cases match in {folder}", style="bold green")
    return 0


def _judge(golden: Golden, implementation: Implementation) -> Case:
    check = Check()
    error = None
    try:
        golden.judge(check, implementation)
    except Exception as raised:
        error = raised
    case = Case(id=clean(f"{implementation.name}: {golden.name}"), backend=implementation.name)
    findings = implementation.findings if isinstance(implementation, BackendUnderTest) else []
    return conclude(case, check, error, findings)
