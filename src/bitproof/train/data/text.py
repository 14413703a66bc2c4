"""Reads a text file line by line, since a data set may be too large to read at once."""

from collections.abc import Iterator
from pathlib import Path

from bitproof.errors import BadInput
from bitproof.files import open_text

MAX_LINE = 2**28  # characters; this large because a whole JSON file may be one line


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise BadInput(f"{path}, line {number}: over {MAX_LINE} characters long")
            if "\0" in line:
                raise BadInput(f"{path}, line {number}: a NUL character, so the file is damaged")
            yield line.lstrip("\ufeff")  # concatenated files have a byte order mark each
