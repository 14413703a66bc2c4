"""What changed between two runs, and whether any of it is for the worse."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rich.console import Console

from bitproof.errors import BadInput
from bitproof.judge.results import Case
from bitproof.printable import clean
from bitproof.report import files, overview, terminal
from bitproof.report.model import Report

Kind = Literal["worse", "stopped", "fallback", "bits", "failing", "better", "new"]
_TITLES: dict[Kind, str] = {
    "worse": "Worse verdict",
    "stopped": "Stopped running",
    "fallback": "No longer native",
    "bits": "Same verdict, other bits",
    "failing": "Still failing, in another way",
    "better": "Better verdict",
    "new": "Started running",
}
_REGRESSIONS: set[Kind] = {"worse", "stopped", "fallback", "bits"}
_BADNESS = {"passed": 0, "known": 1, "failed": 2, "error": 2}
_SHOWN = 10  # cases listed for each kind of change. As many lines again count the rest by check


def diff(old_path: Path, new_path: Path, ignore_bits: bool) -> int:
    old, new = files.read(old_path), files.read(new_path)
    if not old.keys() & new.keys():
        raise BadInput(
            f"the runs share no session: {old_path} has {', '.join(old)}, "
            f"and {new_path} has {', '.join(new)}"
        )
    one_named = files.single(old_path) or files.single(new_path)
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
        out.print(
            f"REGRESSED: {regressions} changes; {compared} cases ran in both", style="bold red"
        )
    elif not doubts:
        out.print(f"NO REGRESSION: {compared} cases ran in both", style="bold green")
    return 1 if regressions else 3 if doubts else 0


def _session(out: Console, old: Report, new: Report, *, bits: bool) -> int:
    """Prints the changes, and returns how many are regressions."""
    was, now = (_facts(report) for report in (old, new))
    facts = [key for key in was | now if was.get(key) != now.get(key)]
    for key in facts:
        out.print("  " + _line(f"{key}: {was.get(key, 'absent')} -> {now.get(key, 'absent')}"))
    # A run that fails as a whole, such as one that was killed, may have no case to show for it.
    broken = not overview.passed(new) and not any(case.failed for case in new.cases)
    if broken or new.status == "incomplete":
        out.print(f"  The new run is not whole: {_line(new.cause or new.status)}", style="red")
    found = changes(old, new, bits=bits)
    for kind in (kind for kind in _TITLES if kind in found):
        _print_kind(out, kind, found[kind])
    if not (facts or found or broken):
        out.print("  No difference" + ("" if bits else " in verdicts"))
    whole = not broken and new.status != "incomplete"
    return (not whole) + sum(len(found[kind]) for kind in _REGRESSIONS & found.keys())


def changes(old: Report, new: Report, *, bits: bool) -> dict[Kind, list[tuple[Case, str]]]:
    before, after = ({case.id: case for case in report.cases} for report in (old, new))
    found = defaultdict(list)
    for case_id, case in (before | after).items():
        for kind, detail in _compare(before.get(case_id), after.get(case_id), bits):
            found[kind].append((case, detail))
    return dict(found)


def _compare(old: Case | None, new: Case | None, bits: bool) -> Iterator[tuple[Kind, str]]:
    move = f"{old.verdict if old else 'absent'} -> {new.verdict if new else 'absent'}"
    if new and new.message:
        move += ": " + new.message.partition("\n")[0]
    if not (new and new.ran):
        if old and old.ran:
            yield "stopped", move
        return
    if not (old and old.ran):
        yield "worse" if new.failed else "new", move
        return
    if old.arithmetic == "native" != new.arithmetic:
        yield "fallback", f"native -> {new.arithmetic}"
    if step := _BADNESS[new.verdict] - _BADNESS[old.verdict]:
        yield "worse" if step > 0 else "better", move
    elif new.failed and (old.verdict != new.verdict or (bits and old.digest != new.digest)):
        yield "failing", move
    elif bits and old.digest != new.digest:
        errors = " -> ".join(overview.number(case.error) for case in (old, new))
        yield "bits", f"{old.digest} -> {new.digest}, error {errors}"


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
    out.print(f"  {_TITLES[kind]}: {len(cases)}", style="red" if kind in _REGRESSIONS else "")
    for case, detail in cases[:_SHOWN]:
        out.print(f"    {_line(case.id)}  {_line(detail)}")
    rest = Counter(f"{c.check} of {c.recipe or 'all'} on {c.backend}" for c, _ in cases[_SHOWN:])
    shown = rest.most_common(_SHOWN)
    for where, count in shown:
        out.print(f"    and {count} in {_line(where)}", style="dim")
    if others := rest.total() - sum(count for _, count in shown):
        out.print(f"    and {others} elsewhere", style="dim")


def _line(text: str) -> str:
    """Flatten the text, so that a report cannot fake a line of our output or a command to CI."""
    return " ".join(clean(text, 200).split())
