"""Text files, however they were saved."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from bitproof.errors import BadInput

MAX_LINE = 2**28  # characters. A JSON file may be one line
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path) -> Iterator[str]:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every kind of line end becomes LF."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        encoding = next((e for mark, e in _MARKS.items() if head.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise BadInput(f"{path}, line {number}: over {MAX_LINE} characters long")
                if "\0" in line or not is_unicode(line):
                    raise BadInput(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8")
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def is_unicode(text: str) -> bool:
    """False if it holds half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
