"""Takes the events of one process that trains, has them judged, and keeps its record."""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from bitproof.audit.capture import host, internals
from bitproof.audit.checks.blocks import Block
from bitproof.audit.checks.reader import Reader
from bitproof.audit.events import Event, Joined, Resumed, StepBegan, StepEnded
from bitproof.audit.exchange import Exchange
from bitproof.audit.launch.settings import Settings
from bitproof.audit.launch.worker import Worker
from bitproof.report.stack import describe_device, describe_stack
from bitproof.stored.findings import stock_findings

PATIENCE = 120.0  # seconds for which a rank waits for its children, once the run has ended
_HURRIED = 5.0  # the same, after an exception
_POLL = 0.02
_BEHIND = 64  # steps by which another rank may lag
_MISSED = "another rank never ended this step. Does every rank step its optimizer?"


class Judging:
    """The recorder's sink. Methods without an underscore run on the training thread."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        fail: Callable[[Exception], None],
        saved: Callable[[], None],
    ) -> None:
        """`name` is that of this process's files in the settings' folder.

        `saved` is called whenever its record has been written anew.
        """
        self._saved = saved
        self.exchange = Exchange()
        self.is_full = settings.level == "full"
        self.broken = False  # the audit has met an error, so nothing more is judged
        self._settings = settings
        self._name = name
        self._open = Path(settings.folder, f"{name}.open")
        self._stack = describe_stack() | {"torch": torch.__version__}
        self._reader = Reader(stock_findings(), self._send)
        self._waiting: deque[tuple[int, Block]] = deque()  # for the other ranks' shares
        self._paused = False
        self._worker = Worker(self._idle, fail)

    def judges(self, step: int) -> bool:
        return self._settings.judges(step)

    def has_steps_after(self, step: int) -> bool:
        return bool(self._settings.every) or step <= self._settings.last

    def emit(self, event: Event) -> None:
        if isinstance(event, Joined):
            self.exchange.connect(internals.default_store(), event.rank, event.world)
        elif isinstance(event, Resumed) or (isinstance(event, StepBegan) and event.watched):
            self._open.touch()
        self._worker.put(partial(self._read, event, host.fence()))

    def paused(self, step: int) -> None:
        """Catch up, so that later steps run as if there were no audit. It waits for no rank."""
        if self._settings.stop and step >= self._settings.last:
            self._wait_for_ranks(PATIENCE)
            self._wait_to_be_stopped()
        self._worker.run(self._pause)

    def drain(self) -> None:
        self._worker.run(lambda: None)

    def finish(self, *, patient: bool) -> None:
        self._wait_for_ranks(PATIENCE if patient else _HURRIED)

    def stop(self) -> None:
        self._worker.stop()

    def _wait_for_ranks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._worker.run(self._collect)
        while self._waiting and not self.broken and time.monotonic() < deadline:
            if not self.exchange.may_come(f"step{self._waiting[0][0]}"):
                self._worker.run(partial(self._give_up, 1))
            time.sleep(_POLL)
            self._worker.run(self._collect)
        self._worker.run(self._end)

    def _read(self, event: Event, arrived: Callable[[], None]) -> None:
        if self.broken:
            return
        arrived()
        self._reader.read(event)
        if isinstance(event, Joined):
            self.exchange.send("began")
        elif isinstance(event, StepBegan):
            self._paused = not event.watched
        elif isinstance(event, StepEnded):
            self._collect()
            self._save()

    def _send(self, step: int, share: Block) -> None:
        self._waiting.append((step, share))
        if len(self._waiting) > _BEHIND:
            self._give_up(1)

    def _collect(self) -> None:
        while self._waiting and not self.broken and self.exchange.has(f"step{self._waiting[0][0]}"):
            step, own = self._waiting[0]
            if block := self._reader.gather(step, own, self.exchange.receive(f"step{step}")):
                self.exchange.send(f"step{step}", block)
            self._waiting.popleft()

    def _idle(self) -> bool:
        """A late rank's steps are judged when they come."""
        if self._waiting and self._paused:
            self._pause()
        return bool(self._waiting) and not self.broken

    def _give_up(self, count: int) -> None:
        before = len(self._waiting)
        self._collect()
        for _ in range(min(count, before) if len(self._waiting) == before else 0):
            own = self._waiting.popleft()[1]
            if not self.exchange.rank:
                self._reader.miss_step(own, _MISSED)

    def _pause(self) -> None:
        self._paused = True
        self._collect()
        if not (self._waiting or self.broken):
            self._reader.conclude()
            self._save()
            self._open.unlink(missing_ok=True)

    def _end(self) -> None:
        while self._waiting and not self.broken:
            self._give_up(1)
        self.exchange.send("ended")
        self._pause()

    def _save(self) -> None:
        record, device = self._reader.record(), self._reader.device
        record.stack = self._stack | ({"device": describe_device(device)} if device else {})
        with suppress(FileNotFoundError):  # the command has ended, and this process outlives it
            record.write(Path(self._settings.folder), self._name)
            self._saved()

    def _wait_to_be_stopped(self) -> None:
        """The command ends the run once all of its processes have got here."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        folder = Path(self._settings.folder)
        (folder / f"{self._name}.waiting").touch()
        while folder.exists():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
