"""Saving and restoring a training state under XLA FSDP. Every rank takes part."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from bitproof.errors import BadInput
from bitproof.parallel.xla import checkpoint
from bitproof.parallel.xla.launch import together
from bitproof.parallel.xla.wrap import is_wrapped, warn

T = TypeVar("T")
State = dict[str, Any]
Filters = dict[str, Callable[[str, Any], bool]]


@dataclass(frozen=True)
class CheckpointSetup:
    """What saving and loading need to know about this rank and the strategy's options."""

    launched: bool
    global_rank: int
    local_rank: int
    world_size: int
    full: bool  # save one consolidated file, instead of a shard for each rank
    sequential: bool  # the ranks of a host write one at a time
    io: Any  # the user's replacement for reading and writing a shard, or None


def to_host(value: T) -> T:
    """Copy all tensors in `value` to the CPU.

    The pending graph runs first. Otherwise each copy would run its own part of that graph again.
    """
    _sync()
    return _copy(value)


def save(setup: CheckpointSetup, path: Path, state: State, filters: Filters) -> None:
    key = _model_key(state, "save")
    if checkpoint.METADATA in state:
        raise BadInput(f"the key {checkpoint.METADATA!r} is taken: the strategy saves that itself")
    if unknown := filters.keys() - state.keys():
        raise BadInput(f"`filter` names {sorted(unknown)}, which the state does not have")
    import torch_xla.runtime as xr

    if setup.full and xr.local_device_count() < setup.world_size:
        raise OSError(
            "Multihost setups do not have a shared filesystem to consolidate in. Save with "
            "state_dict_type='sharded', copy the shards into one folder, and call `consolidate`"
        )
    folder = path.with_name(f".{path.name}.shards") if setup.full else path
    optimizers = [name for name, value in state.items() if isinstance(value, Optimizer)]
    if setup.full and optimizers:
        warn(f"a full checkpoint leaves out the optimizer {optimizers[0]!r}: to resume, shard it")
        state = {name: value for name, value in state.items() if name not in optimizers}
    _sync()
    together(partial(_refuse_to_overwrite, path, setup.full))  # before any rank has written
    saved = {name: _state_of(value, filters.get(name)) for name, value in state.items()}
    saved[checkpoint.METADATA] = checkpoint.shard_metadata(state[key], key)
    file = checkpoint.shard_file(folder, setup.global_rank, setup.world_size)
    custom = setup.io and not setup.full
    write = setup.io.save_checkpoint if custom else checkpoint.write
    turns = xr.local_device_count() if setup.sequential else 1
    for turn in range(turns):
        mine = setup.local_rank % turns == turn
        together(lambda mine=mine: mine and write(_copy(saved), file))  # type: ignore[misc]
    if setup.full:
        rest = {name: saved[name] for name in state if name != key}
        together(lambda: _consolidate(folder, path, rest) if setup.global_rank == 0 else None)


def _refuse_to_overwrite(path: Path, full: bool) -> None:
    if path.is_dir() and any(path.iterdir()):
        raise FileExistsError(f"The checkpoint directory already exists and is not empty: {path}")
    if path.is_file() and not full:
        raise FileExistsError(f"{path} is a file, and a sharded checkpoint is a directory")


def _consolidate(folder: Path, path: Path, rest: State) -> None:
    whole = checkpoint.consolidate(folder, weights_only=False)  # this job has just written them
    if path.is_dir():
        path.rmdir()
    checkpoint.write(whole | _copy(rest), path)
    shutil.rmtree(folder)


def load(
    setup: CheckpointSetup, path: Path, state: State, strict: bool, weights_only: bool
) -> State:
    """Restore `state` from a full checkpoint (a file) or a sharded one (a folder)."""
    read = partial(_read, setup, path, state, strict, weights_only)
    saved = together(read) if setup.launched else read()
    saved.pop(checkpoint.METADATA, None)
    for name in [name for name in state if name in saved]:
        target = state[name]
        value = saved.pop(name)
        if isinstance(target, nn.Module):
            target.load_state_dict(value, strict=strict)
        elif hasattr(target, "load_state_dict"):
            target.load_state_dict(value)
        else:
            state[name] = value
    _sync()
    return saved


def _read(
    setup: CheckpointSetup, path: Path, state: State, strict: bool, weights_only: bool
) -> State:
    wanted = set(state)
    if path.is_file():
        if any(map(is_wrapped, state.values())):
            raise BadInput(
                f"Found a XLAFSDP model in the state, but {path} is one file. "
                "Load it into the model before `setup_module`"
            )
        saved = checkpoint.read(path, weights_only)
        if checkpoint.METADATA in saved:
            raise BadInput(f"{path} is one rank's shard: pass its directory")
        for name in [name for name in state if isinstance(state[name], Optimizer)]:
            warn(f"a full checkpoint holds no optimizer, so {name!r} is not restored")
            wanted.remove(name)
    else:
        file = checkpoint.shard_file(path, setup.global_rank, setup.world_size)
        if not file.is_file():
            raise BadInput(_why_missing(file, setup))
        _model_key(state, "load")
        saved = setup.io.load_checkpoint(file) if setup.io else checkpoint.read(file, weights_only)
        if saved.get(checkpoint.METADATA, {}).get("rank") != setup.global_rank:
            raise BadInput(f"{file} does not hold the shard of rank {setup.global_rank}")
    for name in sorted(wanted - saved.keys()):
        # Even a lenient load must find the model, or training would resume with initial weights.
        if strict or isinstance(state[name], nn.Module):
            raise KeyError(
                f"The requested state contains a key {name!r} that does not exist in {path}, "
                f"which has {sorted(saved.keys() - {checkpoint.METADATA})}"
            )
    return saved


def _why_missing(file: Path, setup: CheckpointSetup) -> str:
    folder = file.parent
    world = setup.world_size
    if worlds := checkpoint.saved_worlds(folder):
        why = f"{file.name} is missing"
        if world not in worlds:
            why = f"it was saved on {min(worlds)} ranks, not {world}. Use `consolidate` first"
        return f"{folder} does not point to valid sharded checkpoints: {why}"
    kind = "a valid full checkpoint" if setup.full else "valid sharded checkpoints"
    return f"{folder} does not point to {kind}"


def _model_key(state: State, verb: str) -> str:
    keys = [key for key, value in state.items() if is_wrapped(value)]
    if not keys:
        raise BadInput(
            f"Could not find a XLAFSDP model to {verb}: pass what `setup_module` returns"
        )
    if len(keys) > 1:
        raise BadInput(f"Found multiple XLAFSDP modules, {keys}: {verb} each with its own path")
    return keys[0]


def _state_of(value: Any, keep: Callable[[str, Any], bool] | None) -> Any:
    value = value.state_dict() if hasattr(value, "state_dict") else value
    if keep and isinstance(value, dict):
        return {name: item for name, item in value.items() if keep(name, item)}
    return value


def _copy(value: T) -> T:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), value)


def _sync() -> None:
    if xla := sys.modules.get("torch_xla"):
        xla.sync()
