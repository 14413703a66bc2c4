"""Ends a process group when the process that started it is gone, however that process ended."""

import os
import select
import signal
import threading


def exit_with_parent(pipe: int) -> None:
    """Kill the group that this process leads, once the other end of `pipe` closes."""

    def watch() -> None:
        poller = select.poll()
        poller.register(pipe, 0)  # errors and hang-ups are always reported
        poller.poll()
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
