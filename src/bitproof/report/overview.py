"""The tables that sum up a run, for the terminal, the page and the Markdown summary alike."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from bitproof.judge.results import Case, Measure
from bitproof.report.model import Report

Tone = Literal["bad", "good", "known", "dim"]
Cell = list[tuple[str, Tone]]
SPEED_COLUMNS = ["work", "by", "its time over ours (quartiles)", "median"]
CAUGHT_BY = "caught by "  # how the notes of a planted fault's case name a check
AGAINST = "against "  # how the notes of a benchmark name a peer
_FIGURES = {
    "error": ("error", ".2%"),
    "expected": ("the format's", ".2%"),
    "underflow": ("underflow", ".2%"),
    "outliers": ("beyond 6 RMS", ".3%"),
    "peak": ("amax / RMS", ".1f"),
}


@dataclass
class Grid:
    corner: str
    columns: list[str]
    rows: dict[str, list[Cell]]


def passed(report: Report) -> bool:
    unsound = any(case.failed or case.verdict == "not_run" for case in report.cases)
    return report.status == "passed" and not unsound


def status(report: Report) -> str:
    if report.status == "cannot_run" and (report.survey or any(c.ran for c in report.cases)):
        return "not judged"
    contradicted = report.status == "passed" and not passed(report)
    return "failed" if contradicted else report.status.replace("_", " ")


def verdict(reports: dict[str, Report]) -> str:
    """The status of the worst of several sessions."""
    found = {status(report) for report in reports.values()}
    return "failed" if "failed" in found else min(found - {"passed"}, default="passed")


def settings(report: Report) -> dict[str, str]:
    if report.survey:  # an audit has no level, and no seed of its own
        return report.stack
    return report.stack | {"level": report.level, "seed": str(report.seed)}


def started(report: Report) -> str:
    try:
        return f"{datetime.fromisoformat(report.started).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    except (ValueError, OverflowError):  # a session that left no report has no time
        return report.started


def from_other_stacks(reports: dict[str, Report]) -> dict[str, str]:
    """A warning for each session that ran on other versions than the newest session did."""
    newest, latest = max(reports.items(), key=lambda item: (bool(item[1].stack), item[1].started))
    warnings = {}
    for name, report in reports.items():
        shared = (report.stack.keys() & latest.stack.keys()) - {"device"}
        if differing := sorted(key for key in shared if report.stack[key] != latest.stack[key]):
            facts = ", ".join(f"{k} {report.stack[k]} and not {latest.stack[k]}" for k in differing)
            warnings[name] = f"{name} is from an earlier run than {newest}, with {facts}"
    return warnings


def tally(cases: list[Case]) -> str:
    n = Counter(case.verdict for case in cases)
    return (
        f"{n['passed']} passed, {n['failed'] + n['error']} failed, {n['known']} known findings, "
        f"{n['skipped']} skipped" + (f", {n['not_run']} not run" if n["not_run"] else "")
    )


def grid(cases: list[Case]) -> Grid:
    """Backend against recipe, or against check in a suite that has no recipes."""
    cells: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    by_recipe = any(case.recipe for case in cases)
    for case in cases:
        row = (case.recipe or "(no recipe)") if by_recipe else case.check
        cells[row][case.backend or "cases"].append(case)
    backends = list(dict.fromkeys(case.backend or "cases" for case in cases))
    rows = {row: [_cell(cells[row][backend]) for backend in backends] for row in sorted(cells)}
    return Grid("recipe" if by_recipe else "check", backends, rows)


def _cell(cases: list[Case]) -> Cell:
    n = Counter(case.verdict for case in cases)
    if not any(case.ran for case in cases):
        return [("not run" if n["not_run"] else "unavailable", "dim")] if cases else []
    failed = n["failed"] + n["error"]
    parts: Cell = [(f"{failed} FAILED", "bad")] if failed else []
    parts.append((f"{n['passed']} ok", "good" if n["passed"] else "dim"))
    if n["known"]:
        parts.append((f"{n['known']} known", "known"))
    if n["not_run"]:
        parts.append((f"{n['not_run']} not run", "dim"))
    facts = sorted({case.arithmetic for case in cases if case.arithmetic})
    widths = {case.notes.get("accumulator_bits", "") for case in cases}
    sums = [f"{bits:.3}-bit sums" for bits in sorted(widths) if bits.isdecimal()]
    return parts + [(fact, "dim") for fact in (*facts, *sums)]


def skips(cases: list[Case]) -> list[tuple[str, int]]:
    return Counter(case.message for case in cases if case.verdict == "skipped").most_common()


def tensor_cores(cases: list[Case]) -> list[tuple[str, int]]:
    """The schedules that match a backend's GEMMs and what they lose, with counts of cases."""
    found: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        for note in ("schedule", "hardware"):
            if note in case.notes:
                found[f"{case.backend}: {case.notes[note]}"].append(case.recipe or "any recipe")
    return sorted(
        (f"{fact} ({', '.join(dict.fromkeys(of))})", len(of)) for fact, of in found.items()
    )


def known(cases: list[Case]) -> list[tuple[str, int]]:
    """Each finding that showed, as `id: summary`, and in how many cases."""
    lines = (
        case.message.splitlines() for case in cases if case.verdict == "known" and not case.harm
    )
    return sorted(Counter(line for some in lines for line in some).items())


def figures(cases: list[Case]) -> tuple[list[str], list[list[str]]]:
    """A table of the stored tensors that have figures, from the largest error down."""
    some = sorted((c for c in cases if "error" in c.figures), key=lambda c: -c.figures["error"])
    names = [name for name in _FIGURES if any(name in case.figures for case in some)]
    rows = [
        [c.id, *(format(c.figures[n], _FIGURES[n][1]) if n in c.figures else "" for n in names)]
        for c in some
    ]
    return ["tensor", *(_FIGURES[name][0] for name in names)], rows


def tightest(cases: list[Case]) -> list[tuple[Case, Measure, int]]:
    """For each check and backend: the measure nearest its bound, its case, and how many ran.

    Known findings are left out, as they are over their bounds by definition.
    """
    kinds: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases:
        if case.measures and case.verdict in ("passed", "failed"):
            kinds[case.check, case.backend or ""].append(case)
    rows = []
    for _, some in sorted(kinds.items()):
        pairs = ((case, measure) for case in some for measure in case.measures)
        case, measure = max(pairs, key=lambda pair: pair[1].nearness())
        rows.append((case, measure, len(some)))
    return rows


def worst_measures(case: Case) -> list[Measure]:
    return sorted(case.measures, key=Measure.nearness, reverse=True)


def planted(cases: list[Case]) -> dict[str, list[Case]]:
    """The cases of planted faults, by the suite that had to catch them."""
    suites = defaultdict(list)
    for case in cases:
        if {"fault", "suite"} <= case.notes.keys():
            suites[case.notes["suite"]].append(case)
    return suites


def catchers(cases: list[Case]) -> list[str]:
    return sorted({check for case in cases for check in catches(case)})


def catches(case: Case) -> dict[str, str]:
    """For a planted fault's case: each check that caught it, and in how many of its cases."""
    notes = case.notes.items()
    return {name.removeprefix(CAUGHT_BY): n for name, n in notes if name.startswith(CAUGHT_BY)}


def speeds(cases: list[Case]) -> list[list[str]]:
    """For each benchmark: the work, who did it, their time over ours, and their own figures."""
    rows = []
    for case in cases:
        peers = {k.removeprefix(AGAINST): v for k, v in case.notes.items() if k.startswith(AGAINST)}
        if peers:
            rows.append([case.id, "bitproof", "", case.notes.get("bitproof", "")])
        rows += [["", name, *note.partition("; ")[::2]] for name, note in peers.items()]
    return rows


def number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e9 else f"{value:.3g}"
