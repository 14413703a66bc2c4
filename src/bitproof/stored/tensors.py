"""A user's own tensors: a safetensors file or a model folder, read one tensor at a time."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.files import read_weight_map
from bitproof.judge.arrays import to_numpy
from bitproof.oracle import Array

FLOAT_TYPES = ("F32", "BF16", "F16")
# Opening a file parses its whole header, and keeping it open keeps what was read in memory. So it
# is opened once for each run of tensors with about this many elements.
_ELEMENTS_PER_OPENING = 2**25
_SCALE_NAME = re.compile("scale|amax|zero_point")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".ckpt", ".distcp")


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
    opening: int  # tensors of one file with the same number are read through one handle
    # "values" can be quantized. "codes" and "scales" are what a quantizer has already made.
    role: Literal["values", "codes", "scales", "other"]

    def read(self) -> Tensor:
        return _handle(self.file, self.opening).get_tensor(self.key)

    def load(self) -> Array:
        return to_numpy(self.read())


@lru_cache(maxsize=1)
def _handle(file: Path, opening: int) -> Any:
    return safe_open(file, framework="pt")


def list_tensors(path: Path) -> list[StoredTensor]:
    """Every tensor under `path`. Reads headers only, and fails on a missing or damaged shard."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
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
        elements = 0
        with open_safetensors(file) as tensors:
            for key in sorted(tensors.keys()):
                header = tensors.get_slice(key)
                dtype = header.get_dtype()
                elements += math.prod(header.get_shape())
                opening = elements // _ELEMENTS_PER_OPENING
                stored.append(StoredTensor(prefix + key, file, key, dtype, opening, _role(dtype)))
    if not any(tensor.role in ("values", "codes") for tensor in stored):
        raise BadInput(f"--tensors {path} holds no float32, bfloat16 or float16 tensor")
    return _with_scales_marked(stored)


def _role(dtype: str) -> Literal["values", "codes", "other"]:
    return "values" if dtype in FLOAT_TYPES else "codes" if dtype.startswith("F8_") else "other"


def _with_scales_marked(stored: list[StoredTensor]) -> list[StoredTensor]:
    """A tensor is a scale if its name says so, and its module holds codes or packed integers."""
    quantized = {t.key.rpartition(".")[0] for t in stored if t.role != "values"}

    def is_scale(tensor: StoredTensor) -> bool:
        module, _, name = tensor.key.rpartition(".")
        return tensor.role != "other" and module in quantized and bool(_SCALE_NAME.search(name))

    return [replace(t, role="scales") if is_scale(t) else t for t in stored]


def not_judged(path: Path, stored: list[StoredTensor]) -> list[str]:
    """Warnings about what lies under `path` and is not quantized by any backend."""
    whys = {
        "codes": "they are quantized already, and are checked only for NaN and infinity",
        "scales": "they are scales, and are checked only for NaN and infinity",
        "other": "they are not float32, bfloat16 or float16",
    }
    labels: dict[str, list[str]] = defaultdict(list)
    for tensor in stored:
        labels[tensor.role].append(tensor.label)
    warnings = [
        f"{len(labels[role])} of the {len(stored)} tensors in {path} are not judged, since {why}: "
        + _some(labels[role])
        for role, why in whys.items()
        if labels[role]
    ]
    if unread := sorted(f.name for f in path.rglob("*") if f.suffix in _OTHER_WEIGHTS):
        warnings.append(f"--tensors reads only safetensors, and not {_some(unread)}")
    return warnings


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _indexed_shards(folder: Path) -> set[Path]:
    return {
        index.parent / Path(name).name
        for index in folder.rglob("[!.]*.safetensors.index.json")
        for name in read_weight_map(index).values()
    }
