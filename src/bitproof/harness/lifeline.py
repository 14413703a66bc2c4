"""Ends a process group when the process that started it is gone, however that one ended."""

import os
import select
import signal
import threading


def die_with(pipe: int) -> None:
    """Kill this process's group once the other end of `pipe` closes."""

    def watch() -> None:
        poller = select.poll()
        poller.register(pipe, 0)  # errors and hang-ups are always reported
        poller.poll()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
