"""Runs at the start of each Python process under `bitproof audit`, and waits for torch's import."""

import os
import time
from contextlib import suppress

from bitproof.audit.imports import after_import
from bitproof.errors import BitproofError

VARIABLE = "BITPROOF_AUDIT"  # the folder with the settings, in which processes leave their records
_folder = ""


def arm() -> None:
    global _folder
    if not _folder and os.path.isdir(os.environ.get(VARIABLE, "")):
        _folder = os.environ[VARIABLE]
        after_import("torch", _attach)


def is_armed() -> bool:
    return bool(_folder)


def _attach() -> None:
    """This runs inside the run's own `import torch`, which no error of ours may break."""
    try:
        from bitproof.audit.launch.session import Session
        from bitproof.audit.launch.settings import Settings

        Session(Settings.read(_folder)).attach()
    except Exception as error:
        leave_error(_folder, process_name(), error)


def process_name() -> str:
    """For the files that this process leaves. Such names sort by time."""
    return f"{time.time_ns()}-{os.getpid()}"


def leave_error(folder: str, name: str, error: BaseException) -> None:
    import traceback

    text = str(error) if isinstance(error, BitproofError) else traceback.format_exception(error)
    with suppress(OSError), open(f"{folder}/{name}.error", "w", errors="replace") as file:
        file.writelines(text)
