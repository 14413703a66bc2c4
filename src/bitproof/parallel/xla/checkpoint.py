"""XLA FSDP's checkpoint files: a folder with a shard for each rank, or one consolidated file.

Shards have the names and the layout that Lightning and torch-xla's own tools expect.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitproof.errors import BadInput, brief

METADATA = "shard_metadata"
VERSION = 1
_SHARD = re.compile(r"checkpoint_rank-(\d{8})-of-(\d{8})\.pth")
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_fpw_module)\.")


def shard_file(folder: Path, rank: int, world: int) -> Path:
    return folder / f"checkpoint_rank-{rank:08d}-of-{world:08d}.pth"


def saved_worlds(folder: Path) -> set[int]:
    """The world sizes that the names of the shard files in `folder` state."""
    return {int(found[2]) for file in folder.glob("*") if (found := _SHARD.fullmatch(file.name))}


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several. Call this before FSDP wraps the model."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(unwrapped_name(name))
    return [group for group in names.values() if len(group) > 1]


def shard_metadata(model: Any, key: str) -> dict[str, Any]:
    """torch-xla's shard metadata, plus the model's key and the names of tied weights."""
    ours = {"version": VERSION, "key": key, "tied": getattr(model, "_tied_names", [])}
    return model.get_shard_metadata() | {"bitproof": ours}


def write(checkpoint: dict[str, Any], file: Path) -> None:
    """Write atomically, so that an interrupted save leaves no truncated file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as stream:
            torch.save(checkpoint, stream)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def read(file: Path, weights_only: bool = True) -> dict[str, Any]:
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only)
    except Exception as error:
        why = brief(error)
        if "Unsupported global" in str(error):
            why = "it holds Python objects. If you trust it, pass weights_only=False"
        raise BadInput(f"cannot read the checkpoint {file}: {why}") from error
    if not isinstance(checkpoint, dict):
        raise BadInput(f"{file} holds a {type(checkpoint).__name__}, not a checkpoint")
    if checkpoint.get(METADATA, {}).get("bitproof", {}).get("version", VERSION) > VERSION:
        raise BadInput(f"{file} was written by a newer bitproof")
    return checkpoint


def consolidate(
    folder: Path | str, file: Path | str | None = None, *, weights_only: bool = True
) -> dict[str, Any]:
    """Return the unsharded model's state dict, under the key that it was saved with.

    The result is also written to `file`, if given. Everything else in the shards, such as the
    optimizer, is left out. No XLA device is needed.
    """
    folder = Path(folder)
    if len(worlds := saved_worlds(folder)) != 1:
        raise BadInput(f"{folder} holds {'several sets of' if worlds else 'no'} XLAFSDP shards")
    world = worlds.pop()
    files = [shard_file(folder, rank, world) for rank in range(world)]
    if missing := [shard.name for shard in files if not shard.is_file()]:
        raise BadInput(f"{folder} lacks {len(missing)} of its {world} shards, such as {missing[0]}")
    shards = []
    for rank, shard in enumerate(files):
        checkpoint = read(shard, weights_only)
        metadata = checkpoint.get(METADATA, {})
        if (metadata.get("rank"), metadata.get("world_size")) != (rank, world):
            raise BadInput(f"{shard} does not hold shard {rank} of {world}")
        key = metadata.get("bitproof", {}).get("key", "model")
        shards.append(checkpoint[key])
    whole = {key: merge(shards, metadata)}
    if file is not None:
        write(whole, Path(file))
    return whole


def merge(shards: list[dict[str, Any]], metadata: dict[str, Any]) -> dict[str, Any]:
    """The state dict of the unwrapped model, from the sharded state dict of every rank."""
    from torch_xla.distributed.fsdp.state_dict_utils import consolidate_sharded_state_dicts

    weights = consolidate_sharded_state_dicts(shards, metadata)
    for names in metadata.get("bitproof", {}).get("tied", []):
        for kept in [name for name in names if name in weights][:1]:
            weights |= dict.fromkeys(names, weights[kept])
    return weights
