"""What a person sees: progress while a suite runs, then a summary."""

import time
from collections import Counter, defaultdict
from pathlib import Path
from textwrap import indent
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitproof.harness.findings import all_findings
from bitproof.harness.report.model import Case, Report, clean

_LOG_INTERVAL = 15.0  # seconds between progress lines where there is no terminal


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is: no markup, and no wrapping of commands."""
    made = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
    if not made.is_terminal:
        made.width = 160
    return made


def table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


class Progress:
    """A bar on a terminal; a line now and then in a CI log."""

    def __init__(self, session: str, *, shown: bool) -> None:
        self.console, self.session, self.shown = console(), session, shown
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self.console,
            transient=True,
            disable=not (shown and self.console.is_terminal),
            refresh_per_second=4,
        )
        self.task = self.bar.add_task(session, total=None)
        self.logged = time.monotonic()

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def update(self, done: int, total: int, running: str | None) -> None:
        check = (running or "").partition("/")[0]
        label = f"{self.session} {check}"
        self.bar.update(self.task, completed=done, total=total or None, description=label)
        if self.shown and self.bar.disable and time.monotonic() - self.logged > _LOG_INTERVAL:
            self.logged = time.monotonic()
            self.console.print(f"{self.session}: {done}/{total} {running or ''}")


def summarize(report: Report, folder: Path) -> None:
    out = console()
    if any(case.verdict != "not_run" for case in report.cases):
        shown = ("device", "torch", *sorted({case.backend or "" for case in report.cases}))
        stack = [f"{name} {report.stack[name]}" for name in shown if name in report.stack]
        out.print(f"\n{report.session}, {report.level}, seed {report.seed}: {', '.join(stack)}")
        out.print(_grid(report.cases))
        print_details(out, report.cases, failures=5)
    if report.cause:
        console(stderr=True).print(f"bitproof: {report.cause}", style="red")
    n = report.counts()
    out.print(f"Reports: {folder}/junit.xml, {folder}/report.json")
    if report.cases:
        out.print(
            f"{report.status.upper()} in {report.seconds:.0f} s: {n['passed']} passed, "
            f"{n['failed'] + n['error']} failed, {n['known']} known findings, "
            f"{n['skipped']} skipped" + (f", {n['not_run']} not run" if n["not_run"] else ""),
            style="bold green" if report.status == "passed" else "bold red",
        )


def _grid(cases: list[Case]) -> Table:
    cells: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    by_recipe = any(case.recipe for case in cases)
    for case in cases:
        row = (case.recipe or "(any)") if by_recipe else case.id.partition("/")[0]
        cells[row][case.backend or "-"].append(case)
    backends = list(dict.fromkeys(case.backend or "-" for case in cases))
    grid = table("recipe" if by_recipe else "check", *backends)
    for row, by_backend in sorted(cells.items()):
        grid.add_row(row, *(_cell(by_backend[backend]) for backend in backends))
    return grid


def _cell(cases: list[Case]) -> Text:
    n = Counter(case.verdict for case in cases)
    failed = n["failed"] + n["error"]
    if not (failed or n["passed"] or n["known"]):
        return Text("not run" if n["not_run"] else "unavailable" if cases else "", "dim")
    parts = [Text(f"{failed} FAILED", "bold red")] if failed else []
    parts.append(Text(f"{n['passed']} ok", "green"))
    if n["known"]:
        parts.append(Text(f"{n['known']} known", "yellow"))
    facts = sorted({case.arithmetic for case in cases if case.arithmetic})
    bits = [case.notes["accumulator_bits"] for case in cases if "accumulator_bits" in case.notes]
    parts += [Text(fact, "dim") for fact in (*facts, *(f"{b}-bit sums" for b in bits))]
    return Text(", ").join(parts)


def print_details(out: Console, cases: list[Case], *, failures: int) -> None:
    """Why cases were skipped, which known findings showed, and the first failures."""
    skips = Counter(case.message for case in cases if case.verdict == "skipped")
    if skips:
        out.print("Skipped", style="bold")
    for reason, count in skips.most_common(12):
        out.print(f"{count:6}  {clean(reason, 200)}", style="dim")
    known = Counter(name for case in cases for name in case.findings)
    if known:
        out.print(
            "Known findings (real faults of a backend; they do not fail the run)", style="bold"
        )
    for finding in all_findings():
        if finding.id in known:
            out.print(f"{known[finding.id]:6}  {finding.id}: {finding.summary}", style="yellow")
    failed = [case for case in cases if case.verdict in ("failed", "error")]
    for case in failed[:failures]:
        out.print(f"\n{case.verdict.upper()} {case.id}", style="bold red")
        out.print(indent(clean(case.message, 2000), "  "))
        if case.repeat:
            out.print(f"  Repeat: {case.repeat}")
        if case.vector:
            out.print(f"  Smallest failing input, beside the report: {case.vector}")
    if failed[failures:]:
        out.print(f"\n... and {len(failed) - failures} more failures", style="red")
    out.print()
