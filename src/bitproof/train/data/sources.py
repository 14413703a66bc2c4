"""Reads the rows of a data set's split, each with its file and line for error messages.

`datasets` finds the splits of a folder, and reads the hub, Parquet and Arrow.
Text files are read by `tables`, wherever they were found.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput, CannotRun, brief
from bitproof.files import expand_user
from bitproof.train.config.schema import Dataset, HeldOutDataset, PretrainingDataset
from bitproof.train.data import locations, tables
from bitproof.train.data.download import downloaded
from bitproof.train.data.tables import Row

Splits = dict[str, Callable[[], Iterable[Row]]]  # for each split, a function that reads it


def read_rows(
    data: Dataset, columns: Sequence[str], notes: Counter[str] | None = None, infer: bool = False
) -> Iterator[Row]:
    """`columns` are those that every row needs. Unless `infer`, their names match in any case."""
    if isinstance(data.name, list):
        parts = (data.model_copy(update={"name": name}) for name in data.name)
        return chain.from_iterable(read_rows(part, columns, notes, infer) for part in parts)
    rows = _Source(data, columns, Counter() if notes is None else notes, infer).rows()
    return islice(rows, data.skip, None) if isinstance(data, PretrainingDataset) else rows


class _Source:
    def __init__(
        self, data: Dataset, columns: Sequence[str], notes: Counter[str], infer: bool
    ) -> None:
        self.data = data
        self.columns = columns
        self.optional = ["system", data.field_tools] if data.type == "chat_template" else ["input"]
        self.notes = notes
        self.infer = infer
        self.streamed = isinstance(data, PretrainingDataset) and data.split.isidentifier()
        self.split = data.split
        self.by_default = isinstance(data, HeldOutDataset) and "split" not in data.model_fields_set

    def rows(self) -> Iterator[Row]:
        names = {name.lower(): name for name in (*self.columns, *self.optional)}
        for place, row in self._choose(self._splits()):
            if isinstance(row, dict) and not self.infer:
                spelt = {names.get(key.strip().lower()): value for key, value in row.items()}
                row = {name: value for name, value in spelt.items() if name} | row
            yield place, row

    def _splits(self) -> Splits:
        data = self.data
        folder = expand_user(data.path)
        if (files := locations.local_files(data, infer=self.infer)) is not None:
            return self._one_table(partial(self._read_files, files))
        if locations.is_remote_file(data):
            return self._one_table(partial(self._download, [data.path]))
        if data.path in locations.KINDS.values() and data.data_files:
            return self._one_table(partial(self._download, data.data_files))
        if locations.is_url(data) or any((folder / name).is_file() for name in locations.SAVED):
            return self._saved(data.path if locations.is_url(data) else str(folder))
        if folder.is_dir() and not self.infer and (splits := self._text_folder(folder)):
            return splits
        where = {"revision": data.revision, "data_files": data.data_files or None}
        with _datasets(data.path) as datasets:
            whole = datasets.load_dataset(str(folder), data.name, streaming=self.streamed, **where)
        return {name: partial(_Numbered, data.path, table) for name, table in whole.items()}

    def _one_table(self, read: Callable[[], Iterable[Row]]) -> Splits:
        """Every name means all rows. The config's check notes a name other than `train`."""
        return dict.fromkeys(locations.split_names(self.split), read)

    def _saved(self, path: str) -> Splits:
        with _datasets(path) as datasets:
            saved = datasets.load_from_disk(path)
        if isinstance(saved, dict):
            return {name: partial(_Numbered, path, table) for name, table in saved.items()}
        if self.split != "train" and not self.by_default:
            self.notes[f"saved data set has no splits, so {self.split!r} is all of {path}"] += 1
        self.split = "train"  # as in axolotl, even a slice of it is the whole
        return {"train": partial(_Numbered, path, saved)}

    def _text_folder(self, folder: Path) -> Splits | None:
        """The splits that `datasets` finds in a folder, if all of their files are plain text."""
        with _datasets(self.data.path) as datasets:
            found = datasets.load_dataset_builder(str(folder), self.data.name).config.data_files
        if not found:
            return None
        splits = {str(name): [Path(file) for file in files] for name, files in found.items()}
        used = {file.resolve() for files in splits.values() for file in files}
        if any(locations.KINDS.get(f.suffix.lower()) not in tables.KINDS for f in used):
            return None
        for file in sorted(folder.glob("[!.]*")):
            if file.suffix.lower() in locations.KINDS and file.resolve() not in used:
                self.notes[f"files of {folder} belong to no split, and are not read"] += 1
        return {name: partial(self._read_files, files) for name, files in splits.items()}

    def _choose(self, splits: Splits) -> Iterable[Row]:
        """The rows that `split` selects. It may slice and join splits, as in `datasets`."""
        path = self.data.path
        if self.by_default and self.split not in splits and "train" in splits:
            self.notes[f"test data set has no test split, so its train split is used: {path}"] += 1
            return splits["train"]()
        if self.split in splits:
            return splits[self.split]()
        if self.split == "all":
            return chain.from_iterable(read() for read in splits.values())
        names = locations.split_names(self.split)
        if absent := names - splits.keys():
            raise BadInput(f"{path} has no split {min(absent)!r}, only {', '.join(splits)}")
        read = {name: splits[name]() for name in names}
        rows = {name: r if isinstance(r, _Numbered) else list(r) for name, r in read.items()}
        _require_datasets(f"split {self.split!r} of {path}")
        from datasets import ReadInstruction

        try:
            sizes = {name: len(table) for name, table in rows.items()}
            parts = ReadInstruction.from_spec(self.split).to_absolute(sizes)
        except ValueError as error:
            raise BadInput(f"split {self.split!r} of {path}: {error}") from None
        return (rows[part.splitname][i] for part in parts for i in range(part.from_, part.to))

    def _read_files(self, files: list[Path]) -> Iterator[Row]:
        for file in files:
            yield from self._read(file, locations.KINDS.get(file.suffix.lower()))

    def _download(self, urls: list[str]) -> Iterator[Row]:
        for url in urls:
            shown = locations.without_secrets(url)
            with downloaded(url) as file:
                try:
                    for place, row in self._read(file, locations.kind_of(url)):
                        yield place.replace(str(file), shown), row
                except BadInput as error:
                    raise BadInput(str(error).replace(str(file), shown)) from None

    def _read(self, path: Path, kind: str | None) -> Iterable[Row]:
        match kind := self.data.ds_type or kind or "json":
            case "json":
                return tables.json_rows(path)
            case "csv":
                return tables.csv_rows(path, self.columns, self.optional)
            case "text":
                return tables.text_rows(path)
        with _datasets(str(path)) as datasets:
            options = {"split": "train", "streaming": self.streamed}
            return _Numbered(
                str(path), datasets.load_dataset(kind, data_files=str(path), **options)
            )


class _Numbered:
    """The rows of a table of `datasets`, each with its number. The table stays on disk."""

    def __init__(self, name: str, table: Any) -> None:
        self.name = name
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Row:
        return f"{self.name}, row {index + 1}", self.table[index]

    def __iter__(self) -> Iterator[Row]:
        with _datasets(self.name):  # a stream can fail at any row
            for number, row in enumerate(self.table, 1):
                yield f"{self.name}, row {number}", row


def _require_datasets(what: str) -> None:
    if not find_spec("datasets"):
        raise CannotRun(f"{what} needs the package datasets: install bitproof's extra [train]")


@contextmanager
def _datasets(name: str) -> Iterator[Any]:
    """Gives the `datasets` module, and turns its many exceptions into one message."""
    _require_datasets(f"data set {name}")
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    except Exception as error:
        raise BadInput(f"cannot load data set {name}: {brief(error.__cause__ or error)}") from None
