"""Runs a suite in a pytest process, and owns the reports.

This process loads neither torch nor a backend, so it outlives their crashes and hangs. The pytest
process tells it what happens, one JSON event per line on a pipe.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput, BitproofError, CannotRun, unknown
from bitproof.harness import options as suite_options
from bitproof.harness.options import SUITES, Options
from bitproof.harness.report import files, terminal
from bitproof.harness.report.model import Case, Report, clean
from bitproof.harness.stack import describe_stack

_STATUS = {0: "passed", 1: "failed", 2: "bad_input", 3: "cannot_run"}
# With these, the user wants to see pytest's own output.
_VERBOSE = ("-v", "-s", "--verbose", "--co", "--pdb", "--trace", "--durations", "--capture")
_POLL = 0.2
_START_UP = 300.0  # seconds for imports, collection and exit, however short --timeout is


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after its reports were written. nox then starts no other session."""


def run_suite(suite: str, arguments: list[str]) -> int:
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    if {"-h", "--help"} & set(arguments):
        suite_options.parser().print_help()
        return 0
    folder = suite_options.results_folder(arguments) / suite
    run, listener = _Run(suite, arguments, folder), None
    try:
        options, rest = suite_options.parse(suite, arguments)
        if SUITES[suite].ranks and (listener := options.cluster.claim()):
            options.cluster.port = listener.getsockname()[1]
    except BitproofError as error:
        run.end(error.exit_code, str(error))
    valid = run.report.status == "incomplete"
    if valid and SUITES[suite].ranks and not listener:
        return _follow(options)
    files.prepare(folder)
    with _noting_signals(run.signals):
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
        self.index: dict[str, int] = {}
        self.done = 0
        self.refusal: tuple[int, str] | None = None
        self.finished = False
        self.began = self.heard = time.monotonic()
        self.next_save = 0.0

    def execute(self, options: Options, extra: list[str], listener: socket.socket | None) -> None:
        self.report.seed, self.report.level = options.seed, options.level
        verbose = any(argument.startswith(_VERBOSE) for argument in extra)
        try:
            scratch = tempfile.TemporaryDirectory(prefix="bitproof-", dir=os.environ.get("TMPDIR"))
        except OSError as error:
            raise CannotRun("no writable temporary folder: mount one (--tmpfs /tmp)") from error
        with scratch, (self.folder / "pytest.log").open("wb") as log:
            stacks = Path(scratch.name, "stacks")
            stacks.touch()
            events, child_end = os.pipe()
            store = listener.detach() if listener else None
            handed = [fd for fd in (child_end, store) if fd is not None]
            worker = subprocess.Popen(
                [*_pytest_command(options, child_end, store, stacks), *extra],
                stdout=None if verbose else log,
                stderr=None if verbose else log,
                # The idle threads of NumPy's BLAS would spin on the cores that torch's need.
                env={"OPENBLAS_NUM_THREADS": "1"} | dict(os.environ),
                pass_fds=handed,
                start_new_session=True,
            )
            for fd in handed:
                os.close(fd)
            try:
                with terminal.Progress(options.suite, shown=not verbose) as progress:
                    cut_short = self._listen(worker, events, options.timeout, progress)
            finally:
                os.close(events)
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()
            self._conclude(worker.returncode, cut_short, stacks.read_text(errors="replace"))

    def _listen(
        self,
        worker: subprocess.Popen[bytes],
        events: int,
        timeout: float,
        progress: terminal.Progress,
    ) -> str | None:
        """Take events until the worker ends. Returns the reason if it has to be ended instead."""
        pending = b""
        while not self.signals:
            alive = worker.poll() is None
            limit = timeout if self.report.running else max(timeout, _START_UP)
            chunk = os.read(events, 2**16) if select.select([events], [], [], _POLL)[0] else None
            if chunk:
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    self._take(json.loads(line))
            elif not alive:
                return None
            elif time.monotonic() - self.heard > limit:
                worker.send_signal(signal.SIGUSR1)  # it answers with the stack of each thread
                time.sleep(1)
                return f"hung for over {limit:g} s (--timeout)"
            elif chunk is not None:
                time.sleep(0.02)  # the pipe has closed, and the worker is on its way out
            progress.update(self.done, len(self.report.cases), self.report.running)
            if time.monotonic() > self.next_save:
                self.save()
        return f"was stopped by {signal.Signals(self.signals[0]).name}"

    def _take(self, event: dict[str, Any]) -> None:
        self.heard = time.monotonic()
        match event:
            case {"stack": stack}:
                self.report.stack |= stack
            case {"collected": cases}:
                self.report.cases = [Case(**case) for case in cases]
                self.index = {case.id: i for i, case in enumerate(self.report.cases)}
            case {"started": case_id}:
                self.report.running = case_id
            case {"case": case}:
                self.report.cases[self.index[case["id"]]] = Case(**case)
                self.report.running = None
                self.done += 1
            case {"refused": message, "exit_code": code}:
                self.refusal = code, message
            case {"finished": _}:
                self.finished = True

    def _conclude(self, returncode: int, cut_short: str | None, stacks: str) -> None:
        n = self.report.counts()
        if cut_short is None and returncode < 0:
            cut_short = f"crashed with {signal.Signals(-returncode).name}"
        elif cut_short is None and (self.report.running or (self.index and not self.finished)):
            cut_short = f"exited early with code {returncode}"
        if cut_short:
            running = self.report.running
            where = f"in {running}" if running else "between cases" if self.index else "at start-up"
            cause = f"the run {cut_short} {where}"
            if running:
                case = self.report.cases[self.index[running]]
                case.verdict, case.message = "error", clean(f"{cause}\n{stacks}".strip())
            self.end(1, cause if running else f"{cause}\n{stacks}".strip())
        elif n["failed"] or n["error"]:
            self.end(1, self.refusal[1] if self.refusal else "")
        elif self.refusal:
            self.end(*self.refusal)
        elif returncode not in (0, 5) or not self.finished:
            log = (self.folder / "pytest.log").read_text(errors="replace").strip()
            said = [line for line in log.splitlines() if ": error: " in line or "ERROR" in line]
            kind = BadInput if returncode == 4 else CannotRun
            raise kind(
                f"pytest stopped: {said[-1].split(': error: ')[-1] if said else log[-2000:]}"
            )
        elif not (n["passed"] or n["known"]):
            raise CannotRun("nothing was checked: no case was selected, or none ran")
        elif n["not_run"]:
            raise CannotRun(f"{n['not_run']} of the selected cases did not run")
        else:
            self.end(0, "")

    def end(self, exit_code: int, cause: str) -> None:
        update = {"exit_code": exit_code, "status": _STATUS[exit_code], "cause": clean(cause)}
        self.report = self.report.model_copy(update=update)

    def save(self) -> None:
        """Also while the run is on, so that even a SIGKILL leaves a report that is not green."""
        start = time.monotonic()
        self.report.seconds = round(start - self.began, 2)
        if self.report.status == "incomplete":
            self.report.cause = f"the run did not finish; it was last in {self.report.running}"
            if self.report.running is None:
                self.report.cause = "the run did not finish"
        files.write(self.report, self.folder)
        now = time.monotonic()
        self.next_save = now + max(1.0, 20 * (now - start))


def _pytest_command(options: Options, events: int, listener: int | None, stacks: Path) -> list[str]:
    link = {
        "options": options.model_dump(mode="json"),
        "events": events,
        "listener": listener,
        "stacks": str(stacks),
    }
    return [
        *(sys.executable, "-P", "-m", "pytest", f"--basetemp={stacks.parent / 'tmp'}"),
        *suite_options.pytest_arguments(options.suite, dict(link)),
    ]
