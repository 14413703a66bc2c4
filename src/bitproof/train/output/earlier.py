"""Sets files aside in `earlier-run-N`, where they would otherwise be overwritten.

A move is one rename for each file, so it needs no space, and a kill leaves each file in one place
or the other. The list of files is written first, so that the next command can finish the move.
"""

import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from bitproof.files import real_path
from bitproof.train.config.schema import Config
from bitproof.train.output.disk import flush, writing
from bitproof.train.output.lock import lock
from bitproof.train.output.state import State, checkpoints

# The keys that name a folder to read, and the file without which that folder is of no use.
INPUTS = {"base_model": "config.json", "tokenizer_config": "tokenizer_config.json"}
_MOVING = ".moving.json"
_MOVED = ".moved.json"  # the same record, renamed once the move is complete
_PATIENCE = 30  # seconds; every node of a job may try to finish the same move


class Move(BaseModel):
    format_version: Literal[1] = 1
    run: str  # the run that made room for itself
    names: list[str]  # relative to the output folder
    inputs: list[str]  # the names by which that run's base model and tokenizer are recognized


def set_aside(config: Config, names: list[str], run: str) -> Path:
    """Moves `names` out of the output folder, in their order, and returns where they are now."""
    folder = config.output_dir
    last = max(map(_number, _places(folder)), default=0)
    place = folder / f"earlier-run-{last + 1}"
    move = Move(run=run, names=names, inputs=sorted(inputs_in(config) & set(names)))
    place.mkdir()
    (place / _MOVING).write_text(move.model_dump_json(indent=1))
    flush(place / _MOVING, place, folder)
    _carry_out(move, place)
    return place


def set_file_aside(file: Path) -> Path:
    """Gives a file outside the output folder a free name beside its own, and returns that."""
    names = (file.with_stem(f"{file.stem}.earlier-{number}") for number in count(1))
    return file.rename(next(name for name in names if not os.path.lexists(name)))


def finish_interrupted(folder: Path) -> list[Path]:
    """Completes any move that a killed run began, and returns where those files are now."""
    if not (places := [place for place in _places(folder) if _read(place / _MOVING)]):
        return []
    held = lock(folder, _PATIENCE)
    try:
        with writing(folder):
            for place in places:
                if move := _read(place / _MOVING):
                    _carry_out(move, place)
    finally:
        held.release()
    return places


def inputs_in(config: Config) -> set[str]:
    """The names in the output folder by which the base model and the tokenizer are recognized."""
    output = real_path(config.output_dir)
    return {
        name
        for key in INPUTS
        for folder, name in _entries(config, key)
        if folder == output  # the input is the output folder itself, or one of its checkpoints
    }


def moved_input(config: Config, key: str, resumed: State | None) -> Path | None:
    """Where the folder that `key` names is now, if a run that read it has set it aside.

    A resumed run follows the move even if its own output has since taken the old name.
    """
    for folder, name in _entries(config, key):
        inside = "" if name == INPUTS[key] else name
        moves = [(place, move) for place, move in _moves(folder) if name in move.names]
        for place, move in moves:
            if resumed and name in move.inputs:
                was_read = str(resumed.settings.get(key)).endswith(str(Path(place.name, inside)))
                if move.run == resumed.run or was_read:
                    return place / inside
        for place, move in moves[-1:]:
            if name in move.inputs and not os.path.lexists(folder / name):
                return place / inside
    return None


def moved_checkpoint(checkpoint: Path) -> Path | None:
    """Where a checkpoint was set aside, unless a later run has saved any that might be meant."""
    folder = checkpoint.parent
    if checkpoints(folder) or not (moves := _moves(folder)):
        return None
    place, move = moves[-1]
    return place / checkpoint.name if checkpoint.name in move.names else None


def _entries(config: Config, key: str) -> list[tuple[Path, str]]:
    """The two ways in which a move can take an input: by its files, or as a whole folder."""
    if not (given := getattr(config, key)):
        return []
    path = real_path(given)
    return [(path, INPUTS[key]), (path.parent, path.name)]


def _carry_out(move: Move, place: Path) -> None:
    """Each step may be done twice, and none replaces a file."""
    place = real_path(place)
    folder = place.parent
    for name in move.names:
        old = folder / name
        new = place / name
        new.parent.mkdir(exist_ok=True)
        if old.is_symlink():
            target = _retarget(old, new, [folder / name for name in move.names])
            if not os.path.lexists(new):
                new.symlink_to(target)
            if new.is_symlink() and new.readlink() == target:
                old.unlink()
        elif old.exists() and not os.path.lexists(new):
            old.rename(new)
    flush(place, folder)
    (place / _MOVING).rename(place / _MOVED)
    flush(place)


def _retarget(link: Path, new: Path, moved: list[Path]) -> Path:
    """What a link must say at its `new` path to lead to the same file, which may move too."""
    target = link.readlink()
    reached = real_path(link.parent / target.parent) / target.name
    if any(reached.is_relative_to(path) for path in moved):
        return Path(os.path.relpath(reached, link.parent))
    return target if target.is_absolute() else Path(os.path.relpath(reached, new.parent))


def _places(folder: Path) -> list[Path]:
    found = []
    with suppress(OSError):  # a base model's name need not be a path at all
        found = [path for path in folder.iterdir() if re.fullmatch(r"earlier-run-\d+", path.name)]
    return sorted(found, key=_number)


def _number(place: Path) -> int:
    return int(place.name.rpartition("-")[2])


def _moves(folder: Path) -> list[tuple[Path, Move]]:
    return [(place, move) for place in _places(folder) if (move := _read(place / _MOVED))]


def _read(record: Path) -> Move | None:
    """None also for half of a record: its move was killed before it had renamed anything."""
    try:
        return Move.model_validate_json(record.read_bytes())
    except (OSError, ValidationError):
        return None
