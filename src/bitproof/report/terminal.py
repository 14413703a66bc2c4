"""What a person sees: progress while a suite runs, then a summary."""

import time
from pathlib import Path
from textwrap import indent
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitproof.judge.results import Case
from bitproof.printable import clean
from bitproof.report import overview, survey
from bitproof.report.causes import Cause, causes
from bitproof.report.model import Report, Survey

_LOG_INTERVAL = 15.0  # seconds between progress lines where there is no terminal
_CAUSES, _TENSORS = 12, 5  # rows of their tables
_STRIP = 40  # characters in the picture of an audit's layers
_MARKS = {False: "▁▂▄▆█", True: ".:+*#"}  # its shades, by whether the terminal has only ASCII
_STYLES = {"bad": "bold red", "good": "green", "known": "yellow", "dim": "dim"}


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is, with no markup and no wrapping of commands."""
    made = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
    if not made.is_terminal:
        made.width = 160
    return made


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        console(stderr=True).print(f"bitproof: warning: {clean(warning, 2000)}", style="yellow")


def table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


class Progress:
    """A bar on a terminal; a line now and then in a CI log."""

    def __init__(self, session: str, *, shown: bool) -> None:
        self.console = console()
        self.session = session
        self.shown = shown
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
            state = f"{done}/{total} {running or ''}" if total else "starting"
            self.console.print(f"{self.session}: {state}")


def summarize(report: Report, folder: Path) -> None:
    out = console()
    if any(case.verdict != "not_run" for case in report.cases):
        backends = sorted({case.backend or "" for case in report.cases})
        shown = dict.fromkeys(("device", "torch", *backends))
        stack = [f"{name} {report.stack[name]}" for name in shown if name in report.stack]
        level = "" if report.survey else f", {report.level}, seed {report.seed}"
        out.print(f"\n{report.session}{level}: {', '.join(stack)}")
        out.print(_grid(report.cases))
        if len(found := causes(report.cases)) > 1 and not report.survey:
            _print_causes(out, found)
        columns, rows = overview.figures(report.cases)
        if rows:
            out.print(f"The largest errors, of {len(rows)}", style="bold")
            out.print(_filled(table(*columns), rows[:_TENSORS]))
        if report.survey:
            _print_survey(out, report.survey)
        if rows := overview.speeds(report.cases):
            out.print(_filled(table(*overview.SPEED_COLUMNS), rows))
        print_details(out, report.cases, failures=5, with_skips=not report.survey)
    warn(report.warnings)
    if report.cause:
        console(stderr=True).print(f"bitproof: {report.cause}", style="red")
    page = f", {folder}/report.html" if report.survey else ""  # an audit writes it unasked
    out.print(f"Reports: {folder}/junit.xml, {folder}/report.json{page}")
    if report.cases:
        status, counts = overview.status(report).upper(), overview.tally(report.cases)
        if report.survey:
            counts += f". Coverage: {survey.coverage(report.survey)}"
        out.print(
            f"{status} in {report.seconds:.0f} s: {counts}",
            style="bold green" if report.status == "passed" else "bold red",
        )


def _filled(empty: Table, rows: list[list[str]]) -> Table:
    for row in rows:
        empty.add_row(*(Text(clean(cell, 300)) for cell in row))
    return empty


def _print_causes(out: Console, found: list[Cause]) -> None:
    out.print("Failures by cause, worst first", style="bold")
    rows = [[c.harm, str(len(c.cases)), c.case.backend or "", c.text] for c in found[:_CAUSES]]
    out.print(_filled(table("harm", "cases", "backend", "cause"), rows))


def _print_survey(out: Console, found: Survey) -> None:
    for name, text in survey.facts(found).items():
        out.print(f"{name + ':':26}{text}")
    if rows := survey.strips(found, _STRIP):
        out.print("\nQuantization, from the first layer to the last", style="bold")
        marks = _MARKS[out.options.ascii_only]
        for name, shades, worst in rows:
            strip = "".join(" " if shade is None else marks[shade] for shade in shades)
            out.print(f"  {name:22}{strip}  at most {worst}")
    if found.unseen:
        out.print("\nNot judged", style="bold")
    for text in found.unseen:
        out.print(f"  {text}", style="dim")
    out.print()


def _grid(cases: list[Case]) -> Table:
    found = overview.grid(cases)
    grid = table(found.corner, *found.columns)
    for name, cells in found.rows.items():
        parts = ([Text(text, _STYLES[tone]) for text, tone in cell] for cell in cells)
        grid.add_row(name, *map(Text(", ").join, parts))
    return grid


def print_details(
    out: Console, cases: list[Case], *, failures: int, with_skips: bool = True
) -> None:
    """What the tensor cores do, why cases were skipped, known findings, and first failures."""
    facts = overview.tensor_cores(cases)
    if facts:
        out.print("Tensor cores", style="bold")
    for fact, count in facts:
        out.print(f"{count:6}  {clean(fact, 200)}")
    skips = overview.skips(cases) if with_skips else []
    if skips:
        out.print("Skipped", style="bold")
    for reason, count in skips[:12]:
        out.print(f"{count:6}  {clean(reason, 200)}", style="dim")
    known = overview.known(cases)
    if known:
        out.print("Known findings and allowed cases, which do not fail the run", style="bold")
    for finding, count in known:
        out.print(f"{count:6}  {finding}", style="yellow")
    found = causes(cases)
    for cause in found[:failures]:
        _print_cause(out, cause)
    if more := sum(len(cause.cases) for cause in found[failures:]):
        out.print(f"\n... and {more} more failures, of {len(found) - failures} causes", style="red")
    out.print()


def _print_cause(out: Console, cause: Cause) -> None:
    case = cause.case
    alike = f" and {len(cause.cases) - 1} like it" if cause.cases[1:] else ""
    verdict, style = (case.verdict.upper(), "bold red") if case.failed else ("ALLOWED", "yellow")
    out.print(f"\n{verdict} {case.id}{alike}", style=style)
    if case.cause:
        out.print(f"  {cause.harm.capitalize()}. Cause: {clean(case.cause, 500)}")
    out.print(indent(clean(case.message, 2000), "  "))
    if case.define:
        out.print("  If that is meant, add this to the backend, or its change to your `define`:\n")
        out.print(indent(clean(case.define), "    ") + "\n")
    if case.repeat:
        out.print(f"  Repeat: {case.repeat}")
    if case.vector:
        out.print(f"  Smallest failing input, beside the report: {case.vector}")
    if case.smallest:
        out.print(f"    {case.smallest}")
    if case.issue:
        out.print(f"  Text for a bug report: {case.issue}")
