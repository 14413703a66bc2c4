"""The rows of a data set, each with the place where it stands.

The hub, Parquet and Arrow go through `datasets`. Text files do not: its readers guess types, so
that `007` becomes 7 and `NA` nothing, and they cannot name a bad line.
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
from bitproof.train.text import MAX_LINE, read_lines

Row = tuple[str, Any]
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
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)  # a number is text, as it was typed


def local_files(data: Dataset) -> list[Path] | None:
    """None for a data set that `datasets` has to find."""
    path = Path(data.path).expanduser()
    if path.is_file():
        return [path]
    if data.data_files and (path.is_dir() or data.path in _KINDS.values()):
        root, files = path if path.is_dir() else Path(), []
        for pattern in data.data_files:
            if not (found := sorted(glob(pattern, root_dir=root, recursive=True))):  # noqa: PTH207
                raise BadInput(f"{pattern} matches no file in {root}")
            files += [root / name for name in found]
        return files
    if path.is_dir():
        files = sorted(f for f in path.glob("[!.]*") if f.suffix.lower() in _KINDS)
        splits = ("train", "test", "valid", "dev", "eval", "state.json", "dataset_dict.json")
        laid_out = any(word in file.name.lower() for file in files for word in splits)
        return None if laid_out or not files else files
    if path.suffix.lower() in _KINDS or data.path.startswith((".", "/", "~")):
        raise BadInput(f"{path} does not exist. A relative path starts at {Path.cwd()}")
    return None


def read_rows(data: Dataset, columns: Sequence[str]) -> Iterator[Row]:
    """`columns` are those that the rows must have."""
    files = local_files(data)
    if files is None:
        return _numbered(data.path, data)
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
    return _numbered(str(path), Dataset(path=kind, type=data.type, data_files=[str(path)]))


def _numbered(name: str, data: Dataset) -> Iterator[Row]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    folder = Path(data.path).expanduser()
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
    """A list of objects, or one object on each line."""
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
    csv.field_size_limit(MAX_LINE)
    lines = enumerate(read_lines(path), 1)
    # Excel may name its separator on a line of its own.
    above, head = next(((n, s) for n, s in lines if s.strip() and s[:4] != "sep="), (0, ""))
    wanted = {name.lower(): name for name in (*columns, "input")}
    for separator in ",;\t|":
        cells = next(csv.reader([head], delimiter=separator, skipinitialspace=True), [])
        header = [wanted.get(cell.strip().lower(), cell.strip()) for cell in cells]
        if set(columns) <= set(header):
            break
    else:
        raise BadInput(f"{path}: its first line must name {', '.join(columns)}, not {head!r:.100}")
    if twice := [name for name in wanted.values() if header.count(name) > 1]:
        raise BadInput(f"{path}: two columns are named {twice[0]}")
    spaced = f"{separator} " in head
    reader = csv.reader(
        (line for _, line in lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInput(f"{place}: {error}") from None
        if any(cell.strip() for cell in cells[len(header) :]):
            raise BadInput(f"{place}: {len(cells)} cells under {len(header)} column names")
        if any(cell.strip() for cell in cells):
            yield place, dict(zip(header, cells, strict=False))
