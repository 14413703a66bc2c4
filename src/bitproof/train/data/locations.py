"""Finds the local files of a data set. This needs no network, so `--check` uses it too."""

import re
from glob import glob
from pathlib import Path

from bitproof.errors import BadInput
from bitproof.files import expand_user
from bitproof.train.config.schema import Dataset

KINDS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
SAVED = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these
# The words by which `datasets` tells a file's split. They must stand alone: `latest` is no `test`.
_SPLIT_WORD = re.compile(
    r"(^|[-._ 0-9])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)[-._ 0-9]"
)
_SPLIT_IN_A_WORD = re.compile("train|test|valid|dev|eval", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """Each URL in it loses its user, its password and its query, where a signature would be."""
    return re.sub(r"(\b[a-z][a-z0-9+]*://)(?:[^/\s]*@)?([^?#\s]*)\S*", r"\1\2", text)


def is_url(data: Dataset) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]*://", data.path))


def local_files(data: Dataset, *, infer: bool = False) -> list[Path] | None:
    """The files of a data set that has no splits, or None if `datasets` has to find them."""
    if is_url(data):
        return None
    try:
        return _local_files(data, _SPLIT_IN_A_WORD if infer else _SPLIT_WORD)
    except OSError as error:
        raise BadInput(f"cannot use {data.path:.300}: {error.strerror}") from None


def _local_files(data: Dataset, split_word: re.Pattern[str]) -> list[Path] | None:
    path = expand_user(data.path)
    if path.is_file():
        return [path]
    if data.data_files and (path.is_dir() or data.path in KINDS.values()):
        if any("://" in pattern for pattern in data.data_files):
            return None
        root = path if path.is_dir() else Path()
        files = []
        for pattern in data.data_files:
            if not (found := sorted(glob(pattern, root_dir=root, recursive=True))):  # noqa: PTH207
                raise BadInput(f"{pattern} matches no file in {root}")
            files += [root / name for name in found]
        return files
    if path.is_dir():
        files = sorted(f for f in path.glob("[!.]*") if f.suffix.lower() in KINDS)
        has_splits = any(split_word.search(f.name) or f.name in SAVED for f in files)
        return None if has_splits or not files else files
    if path.suffix.lower() in KINDS or data.path.startswith((".", "/", "~")):
        raise BadInput(f"{path} does not exist. A relative path starts at {Path.cwd()}")
    return None


def is_one_table(data: Dataset) -> bool:
    """Whether the data set is known to have no splits: a file, `data_files`, or a plain folder."""
    try:
        return bool(data.data_files) or is_remote_file(data) or local_files(data) is not None
    except BadInput:
        return False


def is_remote_file(data: Dataset) -> bool:
    """A URL with no file type is a folder that `save_to_disk` wrote, unless it is on the web."""
    return is_url(data) and bool(data.ds_type or kind_of(data.path) or data.path.startswith("http"))


def kind_of(name: str) -> str | None:
    """The kind of a file or URL by its name, which may end in that of a compression."""
    suffixes = Path(name.partition("?")[0].lower()).suffixes[-2:]
    return next((KINDS[suffix] for suffix in reversed(suffixes) if suffix in KINDS), None)


def split_names(split: str) -> set[str]:
    """The splits that `split` names, as `train` and `test` in `train[:10%]+test`."""
    return {part.partition("[")[0].strip() for part in split.split("+")}
