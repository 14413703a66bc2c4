"""Runs a suite in pytest processes, and owns the reports.

This process loads neither torch nor a backend, so it outlives their crashes and hangs.
"""

import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput, BitproofError, CannotRun
from bitproof.harness import options as suite_options
from bitproof.harness.coverage import Scope
from bitproof.harness.options import Options
from bitproof.harness.runner import Runner, runner_count
from bitproof.harness.suites import SUITES
from bitproof.judge.results import Case
from bitproof.printable import clean
from bitproof.report import files, terminal
from bitproof.report.folder import claim
from bitproof.report.model import Report
from bitproof.report.stack import describe_stack

_STATUS = {0: "passed", 1: "failed", 2: "bad_input", 3: "cannot_run"}
# With these, the user wants to see pytest's own output.
_VERBOSE = ("-v", "-s", "--verbose", "--co", "--pdb", "--trace", "--durations", "--capture")
_POLL = 0.2  # seconds
# A shell or a CI job may have set these for other tests, and they would change a run unseen.
_PYTEST_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS")
_PYTEST_CRASHED = 3  # its exit code for an internal error, which its log then describes
_GAPS_SHOWN = 6


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after its reports were written. nox then starts no other session."""


def run_suite(suite: str, arguments: list[str]) -> int:
    folder = suite_options.results_folder(arguments) / suite
    run = _Run(suite, arguments, folder)
    listener = None
    inputs = []
    try:
        options, rest = suite_options.parse(suite, arguments)
        inputs = options.files
        run.warn(suite_options.drop_unused(options))
        if SUITES[suite].ranks and (listener := options.cluster.claim()):
            options.cluster.port = listener.getsockname()[1]
    except BitproofError as error:
        run.end(error.exit_code, str(error))
    valid = run.report.status == "incomplete"
    if valid and SUITES[suite].ranks and not listener:
        with _without_pytest_variables():
            return _follow(options)
    with _noting_signals(run.signals), claim(folder, inputs), _without_pytest_variables() as unset:
        run.warn(f"{name} is ignored. Give pytest's options on the command line" for name in unset)
        try:
            if valid:
                run.execute(options, rest, listener)
        except BitproofError as error:
            run.end(error.exit_code, str(error))
        run.save()
    terminal.summarize(run.report, folder)
    if run.signals:
        raise Stopped
    return run.report.exit_code


def _follow(options: Options) -> int:
    from bitproof.harness.ranks.node import follow

    return follow(options)


@contextmanager
def _without_pytest_variables() -> Iterator[list[str]]:
    taken = {name: os.environ.pop(name) for name in _PYTEST_VARIABLES if os.environ.get(name)}
    try:
        yield [f"{name}={value!r}" for name, value in taken.items()]
    finally:
        os.environ.update(taken)


@contextmanager
def _noting_signals(received: list[int]) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    before = [signal.signal(number, lambda n, _: received.append(n)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


class _Run:
    def __init__(self, suite: str, arguments: list[str], folder: Path) -> None:
        self.folder = folder
        self.report = Report(
            session=suite,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            arguments=[clean(argument) for argument in arguments],
            stack=describe_stack(),
        )
        self.signals: list[int] = []
        self.index: dict[str, int] = {}  # where each case id is in the report
        self.scope = Scope()
        self.done = 0
        self.refusal: tuple[int, str] | None = None  # the exit code and message of a runner
        self.runners: list[Runner] = []
        self.began = time.monotonic()
        self.next_save = 0.0

    def execute(self, options: Options, extra: list[str], listener: socket.socket | None) -> None:
        self.report.seed, self.report.level = options.seed, options.level
        verbose = any(argument.startswith(_VERBOSE) for argument in extra)
        try:
            scratch = tempfile.TemporaryDirectory(prefix="bitproof-", dir=os.environ.get("TMPDIR"))
        except OSError as error:
            raise CannotRun("no writable temporary folder: mount one (--tmpfs /tmp)") from error
        with scratch, (self.folder / "pytest.log").open("wb") as log, ExitStack() as started:
            count = runner_count(options, extra)
            store = listener.detach() if listener else None
            output = None if verbose else log
            for i in range(count):
                folder = Path(scratch.name, str(i))
                self.runners.append(Runner(options, extra, count, folder, store, output))
                started.callback(self.runners[-1].close)
            with terminal.Progress(options.suite, shown=not verbose) as progress:
                culprit, cut_short = self._listen(progress)
            started.close()
            self._conclude(culprit, cut_short)

    def _listen(self, progress: terminal.Progress) -> tuple[Runner, str | None]:
        """Take events until all runners have ended, or one has crashed, hung or been stopped.

        Returns the runner that did worst, and how it was cut short if it was.
        """
        while not self.signals:
            ended = {runner for runner in self.runners if runner.process.poll() is not None}
            ready = select.select(self.runners, [], [], _POLL)[0]
            heard = {runner: events for runner in ready if (events := runner.read()) is not None}
            for event in chain(*heard.values()):
                self._take(event)
            self.report.running = next(filter(None, (r.running for r in self.runners)), None)
            for runner in self.runners:
                if runner not in heard and (cause := runner.crash_or_hang(ended=runner in ended)):
                    return runner, cause
            if not heard and len(ended) == len(self.runners):
                return max(self.runners, key=lambda runner: runner.process.returncode), None
            if ready and not heard:
                time.sleep(0.02)  # a pipe has closed, and its runner is on its way out
            progress.update(self.done, len(self.report.cases), self.report.running)
            if time.monotonic() > self.next_save:
                self.save()
        busy = max(self.runners, key=lambda runner: bool(runner.running))
        return busy, f"was stopped by {signal.Signals(self.signals[0]).name}"

    def _take(self, event: dict[str, Any]) -> None:
        match event:
            case {"stack": stack}:
                self.report.stack |= stack
            case {"warnings": warnings}:
                self.warn(warnings)
            case {"collected": cases, "scope": scope} if not self.index:
                self.scope = Scope(**scope)
                self.report.cases = [Case(**case) for case in cases]
                self.index = {case.id: i for i, case in enumerate(self.report.cases)}
            case {"case": case}:
                self.report.cases[self.index[case["id"]]] = Case(**case)
                self.done += 1
            case {"refused": message, "exit_code": code}:
                self.refusal = code, message

    def _conclude(self, runner: Runner, cut_short: str | None) -> None:
        n = self.report.counts()
        returncode = runner.process.returncode
        self.warn(_gone_findings(self.report.cases))
        if mild := sum(bool(case.harm) and not case.failed for case in self.report.cases):
            self.warn([f"--fail-on lets {mild} cases pass that differ from the oracle"])
        loading = f"at start-up, while it loaded {', '.join(runner.loading)}"
        if cut_short:
            running = self.report.running = runner.running
            tracebacks = runner.tracebacks.read_text(errors="replace")
            where = f"in {running}" if running else "between cases" if self.index else "at start-up"
            cause = f"the run {cut_short} {loading if runner.loading else where}"
            if running:
                case = self.report.cases[self.index[running]]
                case.verdict = "error"
                case.message = clean(f"{cause}\n{tracebacks}".strip())
            self.end(1, cause if running else f"{cause}\n{tracebacks}".strip())
        elif n["failed"] or n["error"]:
            self.end(1, self.refusal[1] if self.refusal else "")
        elif self.refusal:
            self.end(*self.refusal)
        elif runner.loading and returncode != _PYTEST_CRASHED:
            raise CannotRun(f"the run exited with code {returncode} {loading}. See pytest.log")
        elif returncode not in (0, 5) or not runner.finished:
            log = (self.folder / "pytest.log").read_text(errors="replace").strip()
            said = [line for line in log.splitlines() if ": error: " in line or "ERROR" in line]
            kind = BadInput if returncode == 4 else CannotRun
            raise kind(
                f"pytest stopped: {said[-1].split(': error: ')[-1] if said else log[-2000:]}"
            )
        elif n["not_run"] == len(self.report.cases):
            raise CannotRun("nothing was checked: no case was selected, or none ran")
        elif n["not_run"]:
            raise CannotRun(f"{n['not_run']} of the selected cases did not run")
        elif gaps := self.scope.gaps(self.report.cases):
            more = f"\nand {len(gaps) - _GAPS_SHOWN} more" if gaps[_GAPS_SHOWN:] else ""
            heading = "" if n["passed"] or n["known"] else "nothing was checked\n"
            raise CannotRun(heading + "\n".join(gaps[:_GAPS_SHOWN]) + more)
        else:
            self.warn(self.scope.warnings(self.report.cases))
            self.end(0, "")

    def warn(self, warnings: Iterable[str]) -> None:
        """Every runner sends the same warnings, and each is kept once."""
        self.report.warnings = list(dict.fromkeys((*self.report.warnings, *map(clean, warnings))))

    def end(self, exit_code: int, cause: str) -> None:
        update = {"exit_code": exit_code, "status": _STATUS[exit_code], "cause": clean(cause)}
        self.report = self.report.model_copy(update=update)

    def save(self) -> None:
        """This is also called during the run, so a SIGKILL leaves a report that is not green."""
        start = time.monotonic()
        self.report.seconds = round(start - self.began, 2)
        if self.report.status == "incomplete":
            self.report.cause = f"the run did not finish; it was last in {self.report.running}"
            if self.report.running is None:
                self.report.cause = "the run did not finish"
        files.write(self.report, self.folder)
        now = time.monotonic()
        # Writing a large report takes a twentieth of the time at most.
        self.next_save = now + max(1.0, 20 * (now - start))


def _gone_findings(cases: list[Case]) -> list[str]:
    """A finding is gone if it was expected in some case, and showed in none."""
    gone = {name for case in cases for name in case.gone}
    gone -= {name for case in cases for name in case.findings}
    return [
        f"known finding {name} did not show, so this stack may not have it" for name in sorted(gone)
    ]
