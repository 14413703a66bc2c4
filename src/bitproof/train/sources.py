"""Reads the rows of a data set, each with its file and line for error messages.

The hub, Parquet and Arrow go through `datasets`. Text files do not, because its readers guess
types (`007` becomes 7, and `NA` a missing value) and cannot name a bad line.
"""

import csv
import json
from collections.abc import Iterator, Sequence
from glob import glob
from itertools import chain
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput, brief
from bitproof.train.config import Dataset
from bitproof.train.paths import expand_user
from bitproof.train.text import MAX_LINE, read_lines

Row = tuple[str, Any]  # where the row is, and its content
_KINDS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)  # keeps numbers as they were typed


def local_files(data: Dataset) -> list[Path] | None:
    """The data set's files, or None if `datasets` has to find them."""
    path = expand_user(data.path)
    if path.is_file():
        return [path]
    if data.data_files and (path.is_dir() or data.path in _KINDS.values()):
        root = path if path.is_dir() else Path()
        files = []
        for pattern in data.data_files:
            if not (found := sorted(glob(pattern, root_dir=root, recursive=True))):  # noqa: PTH207
                raise BadInput(f"{pattern} matches no file in {root}")
            files += [root / name for name in found]
        return files
    if path.is_dir():
        files = sorted(f for f in path.glob("[!.]*") if f.suffix.lower() in _KINDS)
        splits = ("train", "test", "valid", "dev", "eval", "state.json", "dataset_dict.json")
        has_splits = any(word in file.name.lower() for file in files for word in splits)
        return None if has_splits or not files else files
    if path.suffix.lower() in _KINDS or data.path.startswith((".", "/", "~")):
        raise BadInput(f"{path} does not exist. A relative path starts at {Path.cwd()}")
    return None


def read_rows(data: Dataset, columns: Sequence[str]) -> Iterator[Row]:
    """The rows of the data set's split. `columns` are those that a CSV header must name."""
    files = local_files(data)
    if files is None:
        return _load_with_datasets(data.path, data)
    rows = chain.from_iterable(_read_file(file, data, columns) for file in files)
    return rows if data.split == "train" else _sliced(list(rows), data)


def _read_file(path: Path, data: Dataset, columns: Sequence[str]) -> Iterator[Row]:
    match kind := data.ds_type or _KINDS.get(path.suffix.lower(), "json"):
        case "json":
            return _json(path)
        case "csv":
            return _csv(path, columns)
        case "text":
            lines = enumerate(read_lines(path), 1)
            return ((f"{path}, line {n}", {"text": s.rstrip("\n")}) for n, s in lines if s.strip())
    return _load_with_datasets(
        str(path), Dataset(path=kind, type=data.type, data_files=[str(path)])
    )


def _load_with_datasets(name: str, data: Dataset) -> Iterator[Row]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    folder = expand_user(data.path)
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(str(folder))
            table = saved[data.split] if isinstance(saved, dict) else saved
        else:
            where = {"revision": data.revision, "data_files": data.data_files or None}
            table = datasets.load_dataset(str(folder), data.name, split=data.split, **where)
    except Exception as error:
        raise BadInput(f"cannot load data set {name}: {brief(error.__cause__ or error)}") from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(table, 1))


def _sliced(rows: list[Row], data: Dataset) -> Iterator[Row]:
    from datasets import ReadInstruction

    try:
        instruction = ReadInstruction.from_spec(data.split)
        parts = instruction.to_absolute({data.split.partition("[")[0].strip(): len(rows)})
    except ValueError as error:
        raise BadInput(f"split {data.split!r} of {data.path}: {error}") from None
    return (row for part in parts for row in rows[part.from_ : part.to])


def _json(path: Path) -> Iterator[Row]:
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


def _csv(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """`csv.DictReader` is not used: it pads short rows, and hides the line where a row starts."""
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path)
    # Excel may write a `sep=;` line above the header.
    headers = ((n, s) for n, s in enumerate(lines, 1) if s.strip() and not s.startswith("sep="))
    header_line, header = next(headers, (0, ""))
    separator, names = _csv_header(path, header, columns)
    spaced = f"{separator} " in header
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    place = f"{path}, line {header_line + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise BadInput(f"{place}: {len(cells)} cells under {len(names)} column names")
            if any(cell.strip() for cell in cells):
                yield place, dict(zip(names, cells, strict=False))
            place = f"{path}, line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        raise BadInput(f"{place}: {error}") from None


def _csv_header(path: Path, header: str, columns: Sequence[str]) -> tuple[str, list[str]]:
    """The separator under which the header names all of `columns`, and the column names."""
    wanted = {name.lower(): name for name in (*columns, "input")}
    for separator in ",;\t|":
        cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
        names = [wanted.get(cell.strip().lower(), cell.strip()) for cell in cells]
        if set(columns) <= set(names):
            if twice := [name for name in wanted.values() if names.count(name) > 1]:
                raise BadInput(f"{path}: two columns are named {twice[0]}")
            return separator, names
    raise BadInput(f"{path}: its first line must name {', '.join(columns)}, not {header!r:.100}")
