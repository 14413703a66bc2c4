"""Gives one run the use of a session's folder, and clears away what earlier runs left there.

Only bitproof's own reports are removed. Anything else in a results folder is the user's.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bitproof.errors import BadInput
from bitproof.files import real_path
from bitproof.report import files

PAGES = ("report.html", "summary.md")  # what `bitproof report` makes of the reports
ISSUE = "issue.md"  # the bug report beside a failing input
_VECTOR_FILES = ("manifest.json", "inputs.safetensors", "outputs.safetensors")


class InUse(BadInput):
    """Another run holds the folder."""


@contextmanager
def claim(folder: Path, inputs: Sequence[Path]) -> Iterator[None]:
    """Lock the folder and clear it. `inputs` are what the run will read, and they stay."""
    with lock(folder):
        try:
            clear(folder, inputs)
        except OSError as error:
            raise files.cannot_write(folder, error) from error
        files.replace(folder, {"pytest.log": b""})
        yield
        with suppress(OSError):  # a page that was made during the run already says "incomplete"
            _remove_pages(folder)


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file that another user could not open."""
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise files.cannot_write(folder, error) from error
        held.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUse(
                f"another run is writing to {folder}. Wait for it, or choose another --results DIR"
            ) from None
        except OSError:  # some cluster file systems are mounted without locks
            pass
        yield


def clear(folder: Path, inputs: Sequence[Path] = ()) -> None:
    """Remove a session's reports, the pages that were made of them, and its failing inputs."""
    for name in ("report.json", "junit.xml"):
        (folder / name).unlink(missing_ok=True)
    _remove_pages(folder)
    needed = [real_path(path) for path in inputs]
    for vector in folder.glob("failures/[0-9][0-9]*-*/"):
        real = real_path(vector)
        in_use = any(real.is_relative_to(path) or path.is_relative_to(real) for path in needed)
        if not (in_use or vector.is_symlink()) and _is_saved_vector(vector):
            for name in (*_VECTOR_FILES, ISSUE):
                (vector / name).unlink(missing_ok=True)
            vector.rmdir()
    with suppress(OSError):  # it is absent, or holds something that stays
        (folder / "failures").rmdir()


def _is_saved_vector(vector: Path) -> bool:
    """A saved vector's manifest names its folder, so a copy under another name is not one."""
    if {file.name for file in vector.iterdir()} - {ISSUE} != set(_VECTOR_FILES):
        return False
    return f'"name": "{vector.name}"'.encode() in (vector / "manifest.json").read_bytes()


def _remove_pages(folder: Path) -> None:
    for page in (parent / name for parent in (folder, folder.parent) for name in PAGES):
        if files.is_ours(page):
            page.unlink(missing_ok=True)
