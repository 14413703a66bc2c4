"""Passes signals on to the audited job, so that each reaches it once."""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

ENDING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
# All that another process may send, and that would otherwise kill the audit.
_NAMES = "SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU SIGIO SIGPWR SIGURG"
_REAL_TIME = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
_PASSED_ON = [*ENDING, *filter(None, (getattr(signal, n, 0) for n in _NAMES.split())), *_REAL_TIME]


class Relay:
    """Signals are caught from before the job starts, and passed on by `pass_on`."""

    def __init__(self, command: Sequence[str], folder: str) -> None:
        self.received: list[int] = []
        self._command = command
        self._folder = folder
        self._pending: deque[int] = deque()
        self._early = 0  # how many of those came before the job existed
        self._job = 0

    def __enter__(self) -> Self:
        # One that is ignored, as under nohup, stays ignored here and in the job.
        numbers = [n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._caught) for number in numbers}
        # With the job's words among its own, `pkill -f` finds it whenever that finds the job.
        words = sys.executable, "-IS", str(Path(__file__).with_name("sentinel.py")), *self._command
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pipe = subprocess.PIPE
            self._sentinel = subprocess.Popen(words, bufsize=0, stdin=pipe, stdout=pipe)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._tell(f"folder {self._folder}")
        return self

    def __exit__(self, *error: object) -> None:
        self._tell("done")
        self._sentinel.communicate()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def started(self, job: int) -> None:
        """A negative `job` is a process group of its own."""
        self._job, self._early = job, len(self._pending)
        self._tell(f"job {job}")

    def pass_on(self) -> None:
        while self._pending:
            number, self._early = self._pending.popleft(), self._early - 1
            with suppress(ProcessLookupError):
                reached_all = self._reached_the_sentinel(number) and self._early < 0
                if not (reached_all and self._job > 0 and os.getpgid(self._job) == os.getpgrp()):
                    os.kill(self._job, number)

    def _caught(self, number: int, _: object) -> None:
        self.received.append(number)
        self._pending.append(number)

    def _reached_the_sentinel(self, number: int) -> bool:
        assert self._sentinel.stdout
        self._tell(f"ask {number}")
        return self._sentinel.stdout.read(1) == b"y"

    def _tell(self, line: str) -> None:
        assert self._sentinel.stdin
        with suppress(BrokenPipeError):
            self._sentinel.stdin.write(os.fsencode(f"{line}\n"))
