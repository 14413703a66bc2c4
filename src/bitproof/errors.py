"""Errors that reach the user as one message and an exit code, with no traceback."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class BitproofError(Exception):
    exit_code: int


class Failed(BitproofError):
    """It ran, and went wrong."""

    exit_code = 1


class BadInput(BitproofError, ValueError):
    """Wrong use, or a file that cannot be read."""

    exit_code = 2


class CannotRun(BitproofError):
    """Something that the run requires is missing on this machine."""

    exit_code = 3


def unknown(kind: str, name: object, known: Iterable[str]) -> BadInput:
    choices = {choice.lower(): choice for choice in known}
    close = get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {choices[close[0]]!r}?" if close else ""
    return BadInput(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices.values())}")


def from_os(error: OSError) -> BitproofError:
    """An error of the operating system, as a message. One about a path is the user's to mend."""
    if error.filename and error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return BadInput(f"{error.filename}: {error.strerror}")
    return CannotRun(brief(error))


def brief(error: BaseException) -> str:
    """The type and first line of someone else's exception."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
