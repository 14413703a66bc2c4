"""Reads the rows of a JSON, CSV or text file, each with its line for error messages.

The readers of `datasets` are not used, because they guess types (`007` becomes 7, and `NA` a
missing value) and cannot name a bad line.
"""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput
from bitproof.train.data.text import MAX_LINE, read_lines

Row = tuple[str, Any]  # where the row is, and its content
KINDS = ("json", "csv", "text")


class Number(str):
    """A number in a JSON file, kept as it was typed: `1.50` is not the text `1.5`."""

    __slots__ = ()


_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number)


def with_numbers(value: Any) -> Any:
    """`value` with its numbers as numbers, for the parts of a row that are not text."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


def text_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.rstrip("\n")}


def json_rows(path: Path) -> Iterator[Row]:
    """The file holds a list of objects, or one object on each line."""
    lines = ((n, line) for n, line in enumerate(read_lines(path), 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if first[1].lstrip().startswith("["):
        if path.stat().st_size > MAX_LINE:
            raise BadInput(f"{path} is a JSON list of over {MAX_LINE} bytes: use JSON Lines")
        rows = _decode("".join(read_lines(path)), path, 1)
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        return
    for number, line in chain([first], lines):
        yield f"{path}, line {number}", _decode(line.rstrip(), path, number)


def _decode(text: str, path: Path, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {line + error.lineno - 1}: not JSON: {error.msg}") from None
    except RecursionError:
        raise BadInput(f"{path}, line {line}: nested too deeply") from None


def csv_rows(path: Path, columns: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    """`csv.DictReader` is not used: it pads short rows, and hides the line where a row starts."""
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path)
    # Excel may write a `sep=;` line above the header.
    headers = ((n, s) for n, s in enumerate(lines, 1) if s.strip() and not s.startswith("sep="))
    header_line, header = next(headers, (0, ""))
    separator, names = _csv_header(path, header, columns, optional)
    spaced = f"{separator} " in header
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    place = f"{path}, line {header_line + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise BadInput(f"{place}: {len(cells)} cells under {len(names)} column names")
            if any(cell.strip() for cell in cells):
                row = zip(names, cells, strict=False)
                yield place, {name: cell for name, cell in row if cell or name not in optional}
            place = f"{path}, line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        raise BadInput(f"{place}: {error}") from None


def _csv_header(
    path: Path, header: str, columns: Sequence[str], optional: Sequence[str]
) -> tuple[str, list[str]]:
    """The separator under which the header names all of `columns`, and the column names."""
    wanted = {name.lower(): name for name in (*columns, *optional)}
    for separator in ",;\t|":
        cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
        names = [wanted.get(cell.strip().lower(), cell.strip()) for cell in cells]
        if set(columns) <= set(names):
            if twice := [name for name in wanted.values() if names.count(name) > 1]:
                raise BadInput(f"{path}: two columns are named {twice[0]}")
            return separator, names
    raise BadInput(f"{path}: its first line must name {', '.join(columns)}, not {header!r:.100}")
