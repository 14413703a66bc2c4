"""A thread that does the judging, so that the training thread only takes samples."""

import os
import queue
import signal
import threading
from collections.abc import Callable

import numpy as np

_BACKLOG = 512  # tasks. Beyond these the training thread waits, which bounds the memory
_POLL = 0.1  # seconds
# A fork in the middle of a task could leave a lock of BLAS taken for good in the child.
_working = threading.RLock()
os.register_at_fork(
    before=_working.acquire, after_in_parent=_working.release, after_in_child=_working.release
)


class Worker:
    def __init__(self, idle: Callable[[], bool], on_error: Callable[[Exception], None]) -> None:
        """`idle` is called when no task waits, and again soon for as long as it returns true."""
        self._idle = idle
        self._on_error = on_error
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._run, name="bitproof", daemon=True)
        # A signal that the kernel gave to this thread would not wake the run's main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def put(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def run(self, task: Callable[[], None]) -> None:
        """Return once this task, and so every earlier one, has ended."""
        done = threading.Event()
        self.put(task)
        self.put(done.set)
        done.wait()

    def stop(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _run(self) -> None:
        polls = False
        while True:
            try:
                task = self._tasks.get(timeout=_POLL if polls else None)
            except queue.Empty:
                task = _nothing
            if task is None:
                return
            try:
                with _working, np.errstate(all="ignore"):
                    task()
                    polls = self._tasks.empty() and self._idle()
            except Exception as error:
                polls = False
                self._on_error(error)


def _nothing() -> None:
    pass
