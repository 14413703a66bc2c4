"""The Markdown summary, for a CI job's page. Text from a report is always formatted as code."""

import re
import shlex
from collections.abc import Iterator, Sequence

from bitproof.judge.results import Case
from bitproof.printable import clean
from bitproof.report import answers, overview, survey
from bitproof.report.causes import causes
from bitproof.report.model import Report

MAX_BYTES = 60_000  # a GitHub comment takes 65,536 characters, and a job summary 1 MiB
_FAILURES = 10
_ROWS, _COLUMNS = 20, 8  # the most that a table shows


def markdown(reports: dict[str, Report]) -> str:
    rows = [
        [_cell(name), overview.status(report), overview.tally(report.cases), answers.judged(report)]
        for name, report in reports.items()
    ]
    text = f"# bitproof: {overview.verdict(reports)}\n\n"
    text += _table(["session", "verdict", "cases", "judged"], rows[:_ROWS])
    for name, report in reports.items():
        for block in _blocks(name, report):
            if len(text.encode()) + len(block.encode()) > MAX_BYTES - 100:
                return f"{text}\n\nThe rest is in report.html.\n"
            text += f"\n\n{block}"
    return f"{text}\n"


def _blocks(name: str, report: Report) -> Iterator[str]:
    yield f"## {_code(name)}: {overview.status(report)}"
    yield answers.next_step(report)
    settings = list(overview.settings(report).items())[:_ROWS]
    yield ", ".join(_code(f"{key} {value}") for key, value in settings)
    if report.arguments:
        yield f"Options: {_code(shlex.join(report.arguments))}"
    if report.cause:
        yield _fenced(clean(report.cause, 1500))
    if report.warnings:
        yield "Warnings:\n\n" + _fenced(clean("\n".join(report.warnings)))
    if report.cases:
        yield _grid(report.cases)
    if report.survey:
        facts = [f"{name}: {text}" for name, text in survey.facts(report.survey).items()]
        unseen = [f"not judged: {text}" for text in report.survey.unseen]
        yield _fenced(clean("\n".join([*facts, *unseen]), 4000))
    found = causes(report.cases)
    for cause in found[:_FAILURES]:
        case = cause.case
        repeat = f"\nRepeat: {clean(case.repeat, 600)}" if case.repeat else ""
        define = case.define and f"If that is meant, add this to the backend:\n{case.define}"
        parts = (clean(text, 1000) for text in (case.cause, case.message, define) if text)
        alike = f" and {len(cause.cases) - 1} like it" if cause.cases[1:] else ""
        harm = f" ({cause.harm})" if cause.harm else ""
        message = _fenced("\n".join(parts) + repeat)
        yield f"**{case.verdict}** {_code(case.id)}{alike}{harm}\n\n{message}"
    if more := sum(len(cause.cases) for cause in found[_FAILURES:]):
        yield f"{more} more failures are in report.html."
    lists = {
        "tensor cores": overview.tensor_cores,
        "known finding": overview.known,
        "skipped": overview.skips,
    }
    for title, counted in lists.items():
        if rows := [[str(count), _cell(text)] for text, count in counted(report.cases)[:_ROWS]]:
            yield _table(["cases", title], rows)


def _grid(cases: list[Case]) -> str:
    grid = overview.grid(cases)
    rows = [
        [_cell(name), *map(_parts, cells[:_COLUMNS])]
        for name, cells in list(grid.rows.items())[:_ROWS]
    ]
    cut = len(grid.rows) > _ROWS or len(grid.columns) > _COLUMNS
    table = _table([grid.corner, *map(_cell, grid.columns[:_COLUMNS])], rows)
    return table + cut * "\n\nThe whole grid is in report.html."


def _parts(cell: overview.Cell) -> str:
    return ", ".join(f"**{text}**" if tone == "bad" else text for text, tone in cell)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _ticks(text: str, least: int) -> str:
    """More backticks than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(clean(text, 200).split()) or "-"
    ticks = _ticks(text, 1)
    space = " " if "`" in text or text.endswith("\\") else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def _cell(text: str) -> str:
    # Renderers disagree on what a backslash does to an escaped pipe, so none may come before it.
    return re.sub(r"(\\?)\|", lambda found: found[1] + " " * len(found[1]) + r"\|", _code(text))


def _fenced(text: str) -> str:
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"
