"""A user's own tensors: a safetensors file or a model folder, read one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from bitproof.errors import BadInput
from bitproof.files import read_json
from bitproof.judge.arrays import to_numpy
from bitproof.oracle import Array

FLOAT_TYPES = ("F32", "BF16", "F16")
MAX_JSON_BYTES = 64 * 2**20


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise BadInput(f"{path} is missing")
    try:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise BadInput(f"{path} is a Git LFS pointer: run git lfs pull")
        with safe_open(path, framework="pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise BadInput(f"{path} is truncated, or is no safetensors file: {error}") from error
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from error


@dataclass(frozen=True)
class StoredTensor:
    label: str
    file: Path
    key: str
    dtype: str

    def load(self) -> Array:
        with open_safetensors(self.file) as tensors:
            return to_numpy(tensors.get_tensor(self.key))


def list_tensors(path: Path) -> list[StoredTensor]:
    """Every tensor under `path`. Reads headers only, and fails on a missing or damaged shard."""
    if not path.exists():
        raise BadInput(f"--tensors {path} does not exist")
    files = [path]
    if path.is_dir():
        # macOS leaves a "._" twin beside each file that it copies.
        found = {file for file in path.rglob("*.safetensors") if not file.name.startswith("._")}
        files = sorted(found | _indexed_shards(path))
    if not files:
        raise BadInput(f"--tensors {path} holds no .safetensors file")
    stored = []
    for file in files:
        prefix = f"{file.relative_to(path).with_suffix('')}:" if len(files) > 1 else ""
        with open_safetensors(file) as tensors:
            for key in sorted(tensors.keys()):
                dtype = tensors.get_slice(key).get_dtype()
                stored.append(StoredTensor(prefix + key, file, key, dtype))
    if not any(tensor.dtype in FLOAT_TYPES for tensor in stored):
        raise BadInput(f"--tensors {path} holds no float32, bfloat16 or float16 tensor")
    return stored


def _indexed_shards(folder: Path) -> set[Path]:
    shards: set[Path] = set()
    for index in folder.rglob("[!.]*.safetensors.index.json"):
        try:
            names = read_json(index, MAX_JSON_BYTES)["weight_map"].values()
            shards |= {index.parent / Path(name).name for name in names}
        except (KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"{index} has no usable weight_map") from error
    return shards
