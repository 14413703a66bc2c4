"""Reads a text file line by line, since a data set may be too large to read at once."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from bitproof.errors import BadInput

MAX_LINE = 2**28  # characters; this large because a whole JSON file may be one line
_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")  # NUL, or a byte that `surrogateescape` let through


class TooLarge(BadInput):
    """A line is over its limit."""


def read_lines(path: Path, max_line: int = MAX_LINE) -> Iterator[str]:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every line end becomes LF."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4))
            if encoding.endswith(("-le", "-be")):  # a guess from NUL bytes, safe only for JSON
                encoding = "utf-8"
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
                for number, line in enumerate(iter(lambda: file.readline(max_line), ""), 1):
                    if len(line) == max_line:
                        raise TooLarge(f"{path}, line {number}: over {max_line} characters long")
                    if _NOT_TEXT.search(line):
                        raise BadInput(f"{path}, line {number}: {_why_not_text(line)}")
                    yield line.lstrip("\ufeff")  # concatenated files have a byte order mark each
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def _why_not_text(line: str) -> str:
    if "\0" in line:
        return "a NUL character: the file is damaged, or is not UTF-8 text. Save it as UTF-8"
    return "not UTF-8 text. Save the file as UTF-8"
