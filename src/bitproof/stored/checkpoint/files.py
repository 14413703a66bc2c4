"""The tensors of a model's folder, across its shards."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.files import read_json, read_weight_map
from bitproof.oracle import BF16, Array
from bitproof.stored.tensors import open_safetensors

_INDEX = "model.safetensors.index.json"
# An open file keeps all that was read from it in memory, so it is opened anew after this much.
_ELEMENTS_PER_OPENING = 2**25
_TORCH_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class Stored:
    key: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    tensor: Callable[[], Tensor]

    def read(self) -> Array:
        """A view of the file. One-byte elements come as their codes."""
        x = self.tensor().detach().cpu()
        if x.dtype == torch.bfloat16:
            return x.view(torch.int16).numpy().view(BF16)
        return (x.view(torch.uint8) if x.element_size() == 1 else x).numpy()


def in_memory(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    return {
        key: Stored(key, _TORCH_TYPES.get(x.dtype, str(x.dtype)), tuple(x.shape), x.detach)
        for key, x in tensors.items()
    }


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if there is no such file."""
    content = read_json(path) if os.path.lexists(path) else {}
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds no JSON object")
    return content


def read_tensors(folder: Path) -> tuple[dict[str, Stored], list[str]]:
    """The tensors, of which only the headers are read, and what the index gets wrong about them."""
    index = read_weight_map(folder / _INDEX) if os.path.lexists(folder / _INDEX) else {}
    files = [folder / Path(name).name for name in sorted(set(index.values()))]
    files = files or sorted(folder.glob("model*.safetensors"))
    files = files or sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise BadInput(f"{folder} holds no .safetensors file, and no other kind is read")
    tensors: dict[str, Stored] = {}
    places: dict[str, str] = {}
    reader = _Reader()
    for file in files:
        with open_safetensors(file) as opened:
            for key in opened.keys():  # noqa: SIM118 (it is no dict)
                if key in places:
                    raise BadInput(f"{key} is in both {places[key]} and {file.name} of {folder}")
                places[key] = file.name
                header = opened.get_slice(key)
                shape = tuple(header.get_shape())
                read = partial(reader.read, file, key, math.prod(shape))
                tensors[key] = Stored(key, header.get_dtype(), shape, read)
    problems = [
        f"{_INDEX} has {key} in {index.get(key, 'no file')}, but it is in {places.get(key, 'none')}"
        for key in (index | places if index else ())
        if Path(index.get(key, "")).name != places.get(key)
    ]
    return tensors, problems


class _Reader:
    def __init__(self) -> None:
        self._open = lru_cache(4)(partial(safe_open, framework="pt"))
        self._elements = 0

    def read(self, file: Path, key: str, elements: int) -> Tensor:
        self._elements += elements
        if self._elements > _ELEMENTS_PER_OPENING:
            self._open.cache_clear()
            self._elements = elements
        return self._open(file).get_tensor(key)
