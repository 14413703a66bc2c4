"""What changed between two runs, and whether any of it is for the worse."""

from collections import Counter
from pathlib import Path

from rich.console import Console

from bitproof.errors import BadInput
from bitproof.judge.results import Case
from bitproof.printable import clean
from bitproof.report import files, overview, terminal
from bitproof.report.changes import REGRESSIONS, Kind, changes
from bitproof.report.model import Report

_TITLES: dict[Kind, str] = {
    "worse": "Worse verdict",
    "grew": "A known fault got worse",
    "stopped": "Stopped running",
    "fallback": "No longer native",
    "bits": "Same verdict, other bits",
    "persists": "The same known fault, and no worse",
    "failing": "Still failing, in another way",
    "better": "Better verdict",
    "new": "Started running",
}
_SHOWN = 10  # cases listed for each kind of change. As many lines again count the rest by check


def diff(old_path: Path, new_path: Path, ignore_bits: bool) -> int:
    old, new = files.read(old_path), files.read(new_path)
    if not old.keys() & new.keys():
        raise BadInput(
            f"the runs share no session: {old_path} has {', '.join(old)}, "
            f"and {new_path} has {', '.join(new)}"
        )
    one_named = files.is_single(old_path) or files.is_single(new_path)
    out = terminal.console()
    regressions = 0
    compared = 0  # cases that ran in both
    doubts = []  # reasons why the runs could not be compared
    for name in sorted(old.keys() & new.keys() if one_named else old.keys() | new.keys()):
        out.print(_line(name), style="bold")
        if name not in new:
            out.print("  The session stopped running", style="red")
            regressions += 1
            continue
        before, after = old.get(name), new[name]
        if before is None:
            out.print(f"  A new session: {overview.status(after)}")
            regressions += not overview.passed(after)
            continue
        if why := _why_partial(before):
            doubts.append(f"the old run of {_line(name)} is not whole: {_line(why)}")
        same_inputs = before.seed == after.seed
        if not (same_inputs or ignore_bits):
            doubts.append(f"{_line(name)} ran on other seeds, so its bits cannot be compared")
        regressions += _session(out, before, after, bits=same_inputs and not ignore_bits)
        compared += len(_ran(before) & _ran(after))
    if not compared:
        doubts.append("no case ran in both")
    for doubt in doubts:
        out.print(f"NOT COMPARED: {doubt}", style="bold red")
    if regressions:
        count = f"{regressions} change" + "s" * (regressions > 1)
        out.print(f"REGRESSED: {count}; {compared} cases ran in both", style="bold red")
    elif not doubts:
        out.print(f"NO REGRESSION: {compared} cases ran in both", style="bold green")
    return 1 if regressions else 3 if doubts else 0


def _session(out: Console, old: Report, new: Report, *, bits: bool) -> int:
    """Prints the changes, and returns how many are regressions."""
    was, now = (_facts(report) for report in (old, new))
    facts = [key for key in was | now if was.get(key) != now.get(key)]
    for key in facts:
        out.print("  " + _line(f"{key}: {was.get(key, 'absent')} -> {now.get(key, 'absent')}"))
    for warning in [text for text in new.warnings if text not in old.warnings][:_SHOWN]:
        out.print(f"  New warning: {_line(warning)}", style="yellow")
    if partial := _why_partial(new):
        out.print(f"  The new run is not whole: {_line(partial)}", style="red")
    found = changes(old, new, bits=bits)
    for kind in (kind for kind in _TITLES if kind in found):
        _print_kind(out, kind, found[kind])
    if not (facts or found or partial):
        out.print("  No difference" + ("" if bits else " in verdicts"))
    return bool(partial) + sum(len(found[kind]) for kind in REGRESSIONS & found.keys())


def _why_partial(report: Report) -> str | None:
    """Why a run did not judge all that it set out to, or None if it did."""
    if report.cause:
        return report.cause
    if not_run := report.counts()["not_run"]:
        return f"{not_run} of its cases did not run"
    judged = overview.passed(report) or any(case.failed for case in report.cases)
    return None if judged and report.status != "incomplete" else overview.status(report)


def _facts(report: Report) -> dict[str, str]:
    widths = {
        f"accumulator bits of {case.recipe} on {case.backend}": case.notes["accumulator_bits"]
        for case in report.cases
        if "accumulator_bits" in case.notes
    }
    return overview.settings(report) | widths | {"verdict": overview.status(report)}


def _ran(report: Report) -> set[str]:
    return {case.id for case in report.cases if case.ran}


def _print_kind(out: Console, kind: Kind, cases: list[tuple[Case, str]]) -> None:
    out.print(f"  {_TITLES[kind]}: {len(cases)}", style="red" if kind in REGRESSIONS else "")
    for case, detail in cases[:_SHOWN]:
        out.print(f"    {_line(case.id)}  {_line(detail)}")
    rest = Counter(_place(case) for case, _ in cases[_SHOWN:])
    shown = rest.most_common(_SHOWN)
    for where, count in shown:
        out.print(f"    and {count} more in {_line(where)}", style="dim")
    if others := rest.total() - sum(count for _, count in shown):
        out.print(f"    and {others} elsewhere", style="dim")


def _place(case: Case) -> str:
    return f"{case.check} ({', '.join(filter(None, (case.backend, case.recipe)))})"


def _line(text: str) -> str:
    """Flatten the text, so that a report cannot fake a line of our output or a command to CI."""
    return " ".join(clean(text, 200).split())
