"""Notices which library functions a backend calls, so that a fault of theirs is named as such."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType

from bitproof.judge.check import Check


@contextmanager
def noting_calls(check: Check, functions: Collection[str]) -> Iterator[None]:
    """Add to `check.calls` each of these functions, named `module.function`, that this thread runs.

    A patch would miss a backend that bound the function at import, so this uses a profile hook.
    """
    if not functions:
        yield
        return
    awaited = set(functions)
    before = sys.getprofile()

    def notice(frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        if (name := f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}") in awaited:
            check.calls.add(name)
            awaited.remove(name)
            if not awaited:
                sys.setprofile(before)

    sys.setprofile(notice)
    try:
        yield
    finally:
        sys.setprofile(before)
