"""Writing to a disk that may fill up or lose power, and recognizing what was written."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitproof.errors import CannotRun
from bitproof.train.output.state import Stamp

_PIECE = 2**16  # bytes
_PIECES = 16  # so a stamp covers all of a file of up to 1 MiB, and a sample of a larger one


def os_error(error: BaseException | None) -> OSError | None:
    """The system's error behind `error`, if there is one.

    torch raises "unexpected pos" while it handles one. safetensors and tokenizers are written in
    Rust, and give only its number, in their message.
    """
    while error is not None:
        if isinstance(error, OSError):
            return error
        if found := re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error)):
            number = int(found[1] or found[2])
            return OSError(number, os.strerror(number))
        error = error.__context__
    return None


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turns a failed write into one message with the system's reason."""
    try:
        yield
    except CannotRun:
        raise
    except Exception as error:
        if (cause := os_error(error)) is None:
            raise
        raise CannotRun(f"cannot write to {place}: {cause.strerror or cause}") from None


def flush(*paths: Path) -> None:
    """Waits until these files, and the entries of these folders, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    """The relative names of everything under `folder` but its real subfolders."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in files)


def stamp(file: Path) -> Stamp | None:
    """None for anything but a plain file, since a run writes nothing else."""
    if file.is_symlink() or not file.is_file():
        return None
    size = file.stat().st_size
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        for start in spread(size, _PIECE, _PIECES):
            stream.seek(start)
            digest.update(stream.read(_PIECE))
    return Stamp(size=size, digest=digest.hexdigest()[:16])


def stamps(folder: Path) -> dict[str, Stamp]:
    return {name: found for name in files_in(folder) if (found := stamp(folder / name))}


def spread(length: int, piece: int, count: int) -> list[int]:
    """The starts of up to `count` pieces that cover `length`, or else reach from end to end."""
    if length <= piece * count:
        return list(range(0, length, piece))
    return [i * (length - piece) // max(count - 1, 1) for i in range(count)]
