"""Paths as users type them, and the small files that they hand in, such as reports."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from bitproof.errors import BadInput

MAX_JSON_BYTES = 2**26


def expand_user(text: str | Path) -> Path:
    """A path as a shell would take it: `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises there)


def real_path(path: str | Path) -> Path:
    """The absolute path with no links in it. Unlike `Path.resolve`, it never raises on a loop."""
    return Path(os.path.realpath(expand_user(path)))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or the UTF-16 or UTF-32 that a byte order mark announces. Line ends become LF."""
    try:
        with (
            path.open("rb") as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as file,
        ):
            yield file
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise BadInput(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8") from error


def read_text(path: Path, limit: int) -> str:
    """The whole file, unless it has more than `limit` characters. It may be an endless pipe."""
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise BadInput(f"{path} is over the limit of {limit >> 20} MB")
    return text


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> Any:
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply") from error
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from error


def read_weight_map(index: Path) -> dict[str, str]:
    """From the index of a sharded model: the name of the file that holds each tensor."""
    match read_json(index):
        case {"weight_map": dict(files)} if all(isinstance(name, str) for name in files.values()):
            return files
    raise BadInput(f"{index} has no usable weight_map")


def wrong_version(found: object, readable: int) -> str | None:
    """Why a file with this `schema_version` cannot be read, or None if it can."""
    if found == readable:
        return None
    if found == str(readable):
        return f"its schema_version is in quotes. Write it as the number {readable}"
    return f"its schema_version is {found!r:.40}, and this bitproof reads {readable}"
