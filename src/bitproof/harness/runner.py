"""One pytest process, as the supervisor sees it. It reports through a pipe, in JSON lines."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from bitproof.devices import xla_platform
from bitproof.harness.options import Options
from bitproof.harness.settings import NO_LOGGING, RunnerSettings, pytest_arguments

_START_UP = 300.0  # seconds for imports, collection and exit, however short --timeout is
_MAX_RUNNERS = 4  # each one costs the memory of its own copy of torch
# By default glibc gives the memory of each temporary array back, and faults it in again.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def runner_count(options: Options, extra: list[str]) -> int:
    """Many small cases go faster with a process on each core than with torch's threads."""
    on_cpu = options.device == "cpu" or (options.device == "xla" and xla_platform() == "CPU")
    # pytest's own options assume one process, and a few quick cases do not repay starting two.
    stay_single = extra or options.tensors or (options.case and not options.full)
    if options.definition.spreads_over_cores and on_cpu and not stay_single:
        return min(_cores(), _MAX_RUNNERS)
    return 1


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Runner:
    def __init__(
        self,
        options: Options,
        extra: list[str],
        count: int,
        folder: Path,
        listener: int | None,
        log: IO[bytes] | None,
    ) -> None:
        """Start one of `count` runners. `extra` are the user's arguments for pytest."""
        self.timeout = options.timeout
        self.running: str | None = None  # the id of the case in progress
        self.loading: list[str] = []  # the backends that it is loading, at start-up
        self.collected = False
        self.finished = False
        self.last_heard = time.monotonic()
        self._partial_line = b""
        self._events, child_end = os.pipe()
        settings = RunnerSettings(
            options=options, runners=count, events=child_end, listener=listener, folder=folder
        )
        self.tracebacks = settings.tracebacks
        folder.mkdir()
        self.tracebacks.touch()
        command = [sys.executable, "-P", "-m", "bitproof.harness", f"--basetemp={folder / 'tmp'}"]
        # The idle threads of NumPy's BLAS would spin on the cores that torch's need.
        defaults = {"OPENBLAS_NUM_THREADS": "1", "BITPROOF_KERNELS": str(folder.parent)}
        if options.definition.judges_backends:  # the others measure memory, or must save it
            defaults |= _KEEP_FREED_MEMORY
        if count > 1:
            defaults |= {"OMP_NUM_THREADS": str(_cores() // count)}
        handed = [fd for fd in (child_end, listener) if fd is not None]
        self.process = subprocess.Popen(
            [*command, *pytest_arguments(settings), *(extra or NO_LOGGING)],
            stdout=log,
            stderr=log,
            env=defaults | dict(os.environ),
            pass_fds=handed,
            start_new_session=True,
        )
        for fd in handed:
            os.close(fd)

    def fileno(self) -> int:
        return self._events

    def read(self) -> list[dict[str, Any]] | None:
        """The events that have come, or None if the pipe has closed."""
        if not (chunk := os.read(self._events, 2**16)):
            return None
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        self.last_heard = time.monotonic()
        events = [json.loads(line) for line in lines]
        for event in events:
            self.running = None if "case" in event else event.get("started", self.running)
            self.loading = event.get("loading", self.loading)
            self.collected |= bool(event.get("collected"))
            self.finished |= "finished" in event
        return events

    def crash_or_hang(self, *, ended: bool) -> str | None:
        """Say how the process has hung or crashed, or return None if it has not.

        `ended` must say whether the process had exited before the last read, which found no event.
        Otherwise its final events could still be in the pipe, and a clean exit would look early.
        """
        if not ended:
            limit = self.timeout if self.running else max(self.timeout, _START_UP)
            if time.monotonic() - self.last_heard <= limit:
                return None
            self.process.send_signal(signal.SIGUSR1)  # it answers with the stack of each thread
            time.sleep(1)
            return f"hung for over {limit:g} s (--timeout)"
        if (code := self.process.returncode) < 0:
            return f"crashed with {signal.Signals(-code).name}"
        undone = self.running or (self.collected and not self.finished)
        return f"exited early with code {code}" if undone else None

    def close(self) -> None:
        os.close(self._events)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
