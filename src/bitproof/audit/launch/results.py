"""Writes an audit's reports. The nodes of a run may share one results folder."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from bitproof.audit.conclude import Policy, conclude
from bitproof.audit.record import Record, read_records
from bitproof.errors import BadInput, BitproofError
from bitproof.printable import clean
from bitproof.report import files, folder, terminal
from bitproof.report.model import Report
from bitproof.report.page import html
from bitproof.report.stack import describe_stack

SESSION = "audit"
_TRIES = 50  # to lock a folder that other ranks lock for a moment too


class Results:
    def __init__(self, results: Path, arguments: Sequence[str], level: str) -> None:
        """Until `finish`, the folder holds a report that says that the run is incomplete."""
        self.folder = results / SESSION
        self.report = Report(
            session=SESSION,
            started=datetime.now(UTC).isoformat(timespec="microseconds"),
            arguments=[clean(argument) for argument in arguments],
            level=level,
            stack=describe_stack(),
            cause="the run did not finish",
        )
        self._began = time.monotonic()
        self._stamps: list[int] = []  # of the records in the last interim report
        self._announced: set[str] = set()
        with _claimed(self.folder):
            files.write(self.report, self.folder)

    def update(self, scratch: Path, policy: Policy) -> None:
        """While the run goes on: print new failures, and write reports that are not yet green."""
        stamps = [file.stat().st_mtime_ns for file in sorted(scratch.glob("*.record"))]
        has_all = all(file.with_suffix(".record").exists() for file in scratch.glob("*.open"))
        if stamps == self._stamps or not has_all:
            return
        self._stamps = stamps
        records = read_records(scratch, running=True)
        report = conclude(self.report, records, "", policy)
        for case in report.cases:
            if case.failed and not (case.follows or case.id in self._announced):
                self._announced.add(case.id)
                print(f"bitproof: FAILED {case.id}: {case.message}", file=sys.stderr, flush=True)
        if report.exit_code != 1:
            running = "the run has not finished. So far, nothing is wrong"
            report = report.model_copy(
                update={"status": self.report.status, "exit_code": self.report.exit_code}
                | {"cause": running}
            )
        self._publish(report, records)

    def finish(self, records: Sequence[Record], command_error: str, policy: Policy) -> Report:
        report = conclude(self.report, records, command_error, policy)
        terminal.summarize(report, self._publish(report, records))
        return report

    def _publish(self, report: Report, records: Sequence[Record]) -> Path:
        report.seconds = round(time.monotonic() - self._began, 2)
        target = self.folder
        if first := min((record.rank or 0 for record in records), default=0):
            target = self.folder.with_name(f"{SESSION}-rank{first}")
            self._withdraw()
        self._write(report, target)
        return target

    def refuse(self, error: BitproofError) -> None:
        update = {"status": "bad_input", "exit_code": error.exit_code, "cause": clean(str(error))}
        self._write(self.report.model_copy(update=update), self.folder)

    def _write(self, report: Report, target: Path) -> None:
        with _claimed(target):
            files.write(report, target)
        page = target / folder.PAGES[0]
        if not page.exists():  # one that is still there is not ours
            files.replace(target, {page.name: html({target.name: report}).encode()})

    def _withdraw(self) -> None:
        """Take this node's own unfinished report away, unless another node's has replaced it."""
        with _locked(self.folder), suppress(BadInput, OSError):
            if files.read(self.folder / "report.json")[SESSION] == self.report:
                folder.clear(self.folder)
                self.folder.rmdir()


@contextmanager
def _claimed(target: Path) -> Iterator[None]:
    with _locked(target):
        try:
            folder.clear(target)
        except OSError as error:
            raise files.cannot_write(target, error) from error
        yield


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    with ExitStack() as held:
        for tries_left in reversed(range(_TRIES)):
            try:
                held.enter_context(folder.lock(target))
                break
            except folder.InUse:
                if not tries_left:
                    raise
                time.sleep(0.1)
        yield
