"""The one door through which the run enters the audit's code. No error of ours gets back out."""

import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from bitproof.audit.capture import internals

P = ParamSpec("P")
T = TypeVar("T")


class Guard:
    """The first error ends the audit: from then on, no hook does anything."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.open = True
        self._on_error = on_error
        self._lock = threading.RLock()  # autograd and scripts have threads of their own

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """None if the audit has ended, or if tensors cannot be read now."""
        if not self.open:
            return None
        try:
            if internals.is_traced():
                return None
            with self._lock, internals.unobserved():
                return function(*args, **kwargs)
        except Exception as error:
            self.fail(error)
            if _is_from_signal_handler(error):
                raise
            return None

    def hook(self, function: Callable[..., object]) -> Callable[..., None]:
        """A hook for autograd. It returns None, so it cannot change a gradient."""

        def guarded(*args: Any) -> None:
            self.call(function, *args)

        return internals.eager(guarded)

    def outside(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """As `call`, for code whose operators are to be seen as the run's own are."""
        return self.always(lambda: None if internals.is_traced() else function(*args, **kwargs))

    def always(self, function: Callable[[], T]) -> T | None:
        """For code that reads no tensor, and must run even while dynamo compiles."""
        try:
            return function() if self.open else None
        except Exception as error:
            self.fail(error)
            if _is_from_signal_handler(error):
                raise
            return None

    def fail(self, error: BaseException) -> None:
        if self.open:
            self.open = False
            with suppress(Exception):
                self._on_error(error)

    def forked(self) -> None:
        """The thread that held the lock does not exist in the child."""
        self._lock = threading.RLock()


def _is_from_signal_handler(error: Exception) -> bool:
    """A handler of the run's may raise in the middle of our code. That error belongs to the run."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(own, "func", own), "__code__", None) for own in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
