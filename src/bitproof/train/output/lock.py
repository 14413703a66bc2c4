"""Lets one training at a time write to an output folder."""

import errno
import sys
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from bitproof.errors import BadInput

LOCK = ".bitproof.lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # from some network file systems


def lock(folder: Path, patience: float = 1) -> BaseFileLock:
    """Holds the folder until `release`, or until the process ends in any way.

    It waits `patience` seconds, since the ranks of a killed run take a moment to end.
    """
    held = FileLock(folder / LOCK)
    try:
        held.acquire(timeout=patience)
    except Timeout:
        raise BadInput(
            f"output_dir: another training is running in {folder}, and holds its {LOCK}. "
            "Wait for it to end, or choose another folder"
        ) from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise BadInput(f"output_dir: cannot write to {folder}: {error.strerror}") from None
        print(
            f"bitproof: warning: {folder} cannot be locked: start no other training in it",
            file=sys.stderr,
        )
    return held
