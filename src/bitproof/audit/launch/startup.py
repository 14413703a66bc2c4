"""Runs at the start of each Python process under `bitproof audit`, and waits for torch's import."""

import os

from bitproof.audit.imports import after_import
from bitproof.audit.launch.files import leave_error, process_name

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

        Session(Settings.read(_folder), until_exit=True).attach()
    except Exception as error:
        leave_error(_folder, process_name(), error)
