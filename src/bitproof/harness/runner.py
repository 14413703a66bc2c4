"""One pytest process, as the supervisor sees it: it tells what happens, one JSON event a line."""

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
from bitproof.harness.options import NO_LOGGING, Options, pytest_arguments

_START_UP = 300.0  # seconds for imports, collection and exit, however short --timeout is
_MOST = 4  # runners of one suite. Each holds its own torch


def runner_count(options: Options, extra: list[str]) -> int:
    """The many small cases of numerics go faster on a process for each core than on threads."""
    on_cpu = options.device == "cpu" or (options.device == "xla" and xla_platform() == "CPU")
    # pytest's options assume one process, and a few quick cases do not repay a second.
    chosen = extra or options.tensors or (options.case and not options.full)
    return min(_cores(), _MOST) if options.suite == "numerics" and on_cpu and not chosen else 1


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
        """One of `count`, which share the parent of `folder`."""
        self.timeout, self.stacks = options.timeout, folder / "stacks"
        self.running: str | None = None
        self.collected = self.finished = False
        self.heard, self._pending = time.monotonic(), b""
        folder.mkdir()
        self.stacks.touch()
        self._events, child_end = os.pipe()
        link = {"options": options.model_dump(mode="json"), "events": child_end, "runners": count}
        link |= {"listener": listener, "stacks": str(self.stacks)}
        command = [sys.executable, "-P", "-m", "bitproof.harness", f"--basetemp={folder / 'tmp'}"]
        # The idle threads of NumPy's BLAS would spin on the cores that torch's need.
        defaults = {"OPENBLAS_NUM_THREADS": "1", "BITPROOF_KERNELS": str(folder.parent)}
        if count > 1:
            defaults["OMP_NUM_THREADS"] = str(_cores() // count)
        handed = [fd for fd in (child_end, listener) if fd is not None]
        self.process = subprocess.Popen(
            [*command, *pytest_arguments(options.suite, dict(link)), *(extra or NO_LOGGING)],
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
        *lines, self._pending = (self._pending + chunk).split(b"\n")
        self.heard, events = time.monotonic(), [json.loads(line) for line in lines]
        for event in events:
            self.running = None if "case" in event else event.get("started", self.running)
            self.collected |= bool(event.get("collected"))
            self.finished |= "finished" in event
        return events

    def trouble(self, *, ended: bool) -> str | None:
        """How it has hung or crashed. `ended` is as of before a read that brought nothing."""
        if not ended:
            limit = self.timeout if self.running else max(self.timeout, _START_UP)
            if time.monotonic() - self.heard <= limit:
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
