"""Names the files that a process leaves, and leaves its error. It imports next to nothing."""

import os
import time
from contextlib import suppress

from bitproof.errors import BitproofError


def process_name() -> str:
    """For the files that this process leaves. Such names sort by time."""
    return f"{time.time_ns()}-{os.getpid()}"


def leave_error(folder: str, name: str, error: BaseException) -> None:
    import traceback

    text = str(error) if isinstance(error, BitproofError) else traceback.format_exception(error)
    with suppress(OSError), open(f"{folder}/{name}.error", "w", errors="replace") as file:
        file.writelines(text)
