"""The audit of one process: it attaches to torch, and starts judging once the process trains."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING

from bitproof.audit.capture.attachment import Attachment
from bitproof.audit.capture.guard import Guard
from bitproof.audit.launch.files import leave_error, process_name
from bitproof.audit.launch.settings import Settings

if TYPE_CHECKING:
    from bitproof.audit.launch.judging import Judging

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(
        self,
        settings: Settings,
        *,
        until_exit: bool = False,
        saved: Callable[[], None] = lambda: None,
    ) -> None:
        """`saved` is called on the judging thread, after this process has written its record."""
        self._saved = saved
        self.guard = Guard(self._failed)
        self.attachment = Attachment(self.guard, self._start_judging)
        self.judging: Judging | None = None
        self._settings = settings
        self._until_exit = until_exit
        self._name: str | None = None
        _sessions.add(self)

    def attach(self) -> None:
        try:
            self.attachment.attach()
        except Exception as error:
            self.guard.fail(error)

    def finish(self, *, patient: bool = True) -> None:
        """The run has ended. This returns once all that it did has been judged.

        After an exception the other ranks may never send their steps, so it waits less for them.
        """
        if recorder := self.attachment.recorder:
            self.guard.call(recorder.finish)
        if judging := self.judging:
            try:
                judging.finish(patient=patient and not hasattr(sys, "last_value"))
            except Exception as error:
                self.guard.fail(error)
            self.guard.open = False  # whatever runs after this has nobody to read its events
            self.judging = None
            judging.stop()
        self.guard.open = False

    def _start_judging(self) -> "Judging":
        # Every process that imports torch gets this far, and most never train.
        from bitproof.audit.launch.judging import Judging

        self._name = process_name()
        self.judging = Judging(self._settings, self._name, self.guard.fail, self._saved)
        if self._until_exit:
            Finalize(None, self.finish, exitpriority=0)  # unlike atexit, this runs in a fork too
        return self.judging

    def _failed(self, error: BaseException) -> None:
        if self.judging:
            self.judging.broken = True
        if recorder := self.attachment.recorder:
            recorder.abandon()
        leave_error(self._settings.folder, self._name or process_name(), error)

    def _forked(self) -> None:
        self.guard.forked()
        self.attachment.forked()
        self.judging = self._name = None


def _forked() -> None:
    for session in _sessions:
        with suppress(Exception):
            session._forked()


os.register_at_fork(after_in_child=_forked)
