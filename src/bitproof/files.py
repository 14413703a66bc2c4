"""Paths as users type them, and the small files that they hand in, such as reports."""

import json
import os
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput


def expand_user(text: str | Path) -> Path:
    """A path as a shell would take it: `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises there)


def real_path(path: str | Path) -> Path:
    """The absolute path with no links in it. Unlike `Path.resolve`, it never raises on a loop."""
    return Path(os.path.realpath(expand_user(path)))


def read_bytes(path: Path, limit: int) -> bytes:
    """The whole file, unless it has more than `limit` bytes. It may be a pipe."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise BadInput(f"{path} is over the limit of {limit >> 20} MB")
    return data


def read_json(path: Path, limit: int) -> Any:
    """Given bytes, `json` itself reads UTF-8, UTF-16 and UTF-32, and skips a byte order mark."""
    data = read_bytes(path, limit)
    try:
        return json.loads(data)
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply") from error
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from error


def read_text(path: Path, limit: int) -> str:
    """UTF-8, or the UTF-16 that Windows tools write."""
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise BadInput(f"{path} is not UTF-8 text") from error


def wrong_version(found: object, readable: int) -> str | None:
    """Why a file with this `schema_version` cannot be read, or None if it can."""
    if found == readable:
        return None
    if found == str(readable):
        return f"its schema_version is in quotes. Write it as the number {readable}"
    return f"its schema_version is {found!r:.40}, and this bitproof reads {readable}"
