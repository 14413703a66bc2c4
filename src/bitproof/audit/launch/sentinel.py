"""A small process beside the audited job. It is run as a file, and imports nothing of bitproof.

It shares the job's process group and has every signal blocked. So if a signal is pending here, that
signal went to the whole group or to every process, and the job has got it already. If the audit
itself is killed, this process ends the job, as that signal would have done without the audit.

Each line of its input is `job PID`, `folder PATH`, `ask SIGNAL` or `done`.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

_SPREAD = 0.2  # seconds that a sender may take to get from one process to the next
_GRACE = 5.0  # seconds between SIGTERM and SIGKILL. A launcher needs them to end its ranks


def _end(job: int) -> None:
    """A negative `job` is a process group."""
    with suppress(ProcessLookupError):
        os.kill(job, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while time.monotonic() < deadline:
            time.sleep(0.05)
            os.kill(job, 0)
        os.kill(job, signal.SIGKILL)


def _was_sent(number: int) -> bool:
    deadline = time.monotonic() + _SPREAD
    while number not in signal.sigpending():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    signal.sigwait([number])
    return True


def main() -> None:
    known = {}
    for line in sys.stdin.buffer:
        word, _, value = os.fsdecode(line).rstrip("\n").partition(" ")
        if word == "done":
            return
        if word == "ask":
            with suppress(BrokenPipeError):
                os.write(1, b"y" if _was_sent(int(value)) else b"n")
        known[word] = value
    if "job" in known:
        _end(int(known["job"]))
    shutil.rmtree(known.get("folder", ""), ignore_errors=True)


if __name__ == "__main__":
    main()
