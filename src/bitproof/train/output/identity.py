"""Tells base models apart by their content, so that a run resumes only on its own.

Neither a model's path nor the way it is split into files plays a part.
"""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from bitproof.errors import BadInput, brief
from bitproof.files import read_weight_map, real_path
from bitproof.train.config.schema import Config
from bitproof.train.output.disk import spread
from bitproof.train.output.resume import Resume, changes, flatten
from bitproof.train.output.state import Identity

# The values that are read of a model of any size. Each tensor gets an equal share, and at least
# one piece. Training changes every part of a tensor, so a sample tells two fine-tunes apart.
_VALUES = 2**25
_PIECE = 2**14  # values; a disk reads ahead, so smaller pieces would cost as much each
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers prefers
# These keys of config.json change when a model is saved again, and leave its loss as it is.
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


def identify(config: Config, known: Identity | None = None) -> Identity | None:
    """The base model's identity. A hub model at the commit of `known` is not downloaded.

    None if the model cannot be read here, which `load_model` reports if it matters.
    """
    try:
        file = _fetch(config, "config.json")
        commit = file.parent.name if file.parent.parent.name == "snapshots" else None
        if Path(config.base_model).is_dir():
            commit = None  # a local folder may have been edited, wherever it lies
        if known and commit and commit == known.commit:
            return known
        described = json.loads(file.read_bytes())
        tensors = dict(_tensors(config))
        if described.get("tie_word_embeddings"):  # some formats store the tied tensor twice
            tensors.pop("lm_head.weight", None)
        return Identity(weights=_digest(tensors), config=_essential(described), commit=commit)
    except Exception as error:
        if known:
            print(
                f"bitproof: warning: base_model: {config.base_model} cannot be compared with "
                f"the checkpoint's: {brief(error)}",
                file=sys.stderr,
            )
        return None


def require_same_base(config: Config, resume: Resume) -> Identity | None:
    """Refuses another base model than the run's. Returns what its next checkpoints record."""
    known = resume.state.base_model
    if real_path(config.base_model) == real_path(resume.folder):
        return known  # a whole checkpoint can stand in for a base model that is gone
    given = identify(config, known)
    if known is None or given is None:
        return known or given
    found = [f"in its config.json, {change} then" for change in changes(known.config, given.config)]
    if given.weights != known.weights:
        found = ["its weights differ"]
    if found:
        raise BadInput(
            f"cannot resume from {resume.folder}: base_model {config.base_model} is not the model "
            f"that the run had as {resume.state.settings.get('base_model')}: {found[0]}. "
            "Give that model, or start a new run without resuming"
        )
    return given


def _fetch(config: Config, name: str) -> Path:
    """A file of a local model, or of a hub model through the cache that loading it uses."""
    if (file := cached_file(config.base_model, name, revision=config.revision_of_model)) is None:
        raise FileNotFoundError(f"it has no {name}")
    return Path(file)


def _weight_files(config: Config) -> list[Path]:
    for name in _WEIGHTS:
        try:
            return [_fetch(config, name)]
        except OSError:
            pass
        try:
            index = read_weight_map(_fetch(config, f"{name}.index.json"))
        except OSError:
            continue
        return [_fetch(config, shard) for shard in sorted(set(index.values()))]
    raise FileNotFoundError("it has no weights")


def _tensors(config: Config) -> Iterator[tuple[str, Tensor]]:
    """The tensors are mapped, so only the pieces that are used are read."""
    for file in _weight_files(config):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as stored:
                names = stored.keys()
                yield from ((name, stored.get_tensor(name)) for name in names)
        else:
            yield from torch.load(file, "cpu", weights_only=True, mmap=True).items()


def _digest(tensors: dict[str, Tensor]) -> str:
    """Values are hashed as float32, as they are trained."""
    digest = hashlib.sha256()
    pieces = max(_VALUES // _PIECE // len(tensors), 1)
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        values = tensors[name].detach().reshape(-1)
        for start in spread(len(values), _PIECE, pieces):
            digest.update(values[start : start + _PIECE].float().numpy().tobytes())
    return digest.hexdigest()[:32]


def _essential(described: dict[str, Any]) -> dict[str, Any]:
    """Token ids are left out too, since they steer only generation."""
    return {
        key: value
        for key, value in flatten(described).items()
        if key.rpartition(".")[2] not in _INCIDENTAL and not key.endswith("_token_id")
    }
