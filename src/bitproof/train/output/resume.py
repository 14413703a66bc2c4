"""Chooses the checkpoint to resume from, and says how this command differs from its run."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitproof.errors import BadInput
from bitproof.train.config.resolve import Resolver
from bitproof.train.config.schema import Config
from bitproof.train.data.locations import without_secrets
from bitproof.train.output import earlier
from bitproof.train.output.state import SHARDS, State, checkpoints, read_state

# These keys say where a run is, and nothing about how it trains.
_PLACES = {"output_dir", "resume_from_checkpoint", "auto_resume_from_checkpoints"}
_MAX_SHOWN = 120  # characters of a value, which may be a whole chat template


@dataclass(frozen=True)
class Resume:
    folder: Path
    state: State

    @property
    def started_in_version_1(self) -> bool:
        """Whether a release that wrote version 1 started the run, however often it saved since."""
        return self.state.first_format_version == 1


def find_resume(config: Config, resolver: Resolver) -> Resume | None:
    """The run to continue, if any. Points `config` at those of its folders that were set aside."""
    for place in earlier.finish_interrupted(config.output_dir):
        resolver.notes.append(f"output_dir: finished moving earlier files to {place}")
    if config.resume_from_checkpoint:
        now = earlier.moved_checkpoint(config.resume_from_checkpoint)
        _follow(config, "resume_from_checkpoint", now, resolver)
    resume = None
    try:
        if given := config.resume_from_checkpoint:
            resume = _open(given) if given.is_dir() else None  # the resolver refuses a non-folder
        elif config.auto_resume_from_checkpoints:
            resume = _newest(config.output_dir, resolver.notes)
    except BadInput as error:
        resolver.problems.append(str(error))
    for key in earlier.INPUTS:
        now = earlier.moved_input(config, key, resume.state if resume else None)
        _follow(config, key, str(now) if now else None, resolver)
    return resume


def settings_of(config: Config, device: str) -> dict[str, Any]:
    """What a checkpoint records of the command that saved it."""
    values = config.model_dump(mode="json", exclude=_PLACES)
    more = {"fsdp_config": config.fsdp.model_dump(mode="json"), "device": device}
    return _public(flatten(values | more))


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    return (
        without_secrets(value) if isinstance(value, str) and not re.search(r"\s", value) else value
    )


def differences(resume: Resume, settings: dict[str, Any]) -> list[str]:
    """A line for each setting that is not what it was when the checkpoint was saved."""
    if not resume.state.settings:
        return [
            f"{resume.folder} is of version 1, which records neither settings nor the base model, "
            "so they cannot be compared. The weights come from the checkpoint"
        ]
    before = _public(resume.state.settings)  # an older checkpoint may hold a signed URL
    return [f"{change} in {resume.folder}" for change in changes(before, settings)]


def changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """A key that only one side has is no change: releases differ in the keys that they know."""
    for key, value in now.items():
        if before.get(key, value) != value:
            yield f"{key}: {_shown(value)} now, but {_shown(before[key])}"


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with keys such as `datasets[0].path`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value) and value:
            flat[f"{prefix}{key}"] = f"a list of {len(value)}"
            for i, item in enumerate(value):
                flat |= flatten(item, f"{prefix}{key}[{i}].")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def _follow(config: Config, key: str, place: Path | str | None, resolver: Resolver) -> None:
    if place:
        resolver.notes.append(f"{key}: {getattr(config, key)} was set aside, so {place} is read")
        resolver.problems[:] = [p for p in resolver.problems if not p.startswith(f"{key}:")]
        setattr(config, key, place)


def _newest(output_dir: Path, notes: list[str]) -> Resume | None:
    """The whole checkpoint that was saved last. If all are damaged, starting afresh is a guess."""
    whole = []
    refusals = []
    for folder in checkpoints(output_dir):
        try:
            whole.append(_open(folder))
        except BadInput as error:
            refusals.append(error)
    if refusals and not whole:
        raise refusals[-1]
    notes += [f"{refusal}. It is passed over" for refusal in refusals]
    # Version 1 let runs share a folder, so the highest step may be an earlier run's.
    return max(whole, key=lambda resume: resume.state.saved_at, default=None)


def _open(folder: Path) -> Resume:
    state = read_state(folder)
    if why := _why_not(folder, state):
        raise BadInput(f"cannot resume from {folder}: {why}")
    return Resume(folder, state)


def _why_not(folder: Path, state: State) -> str | None:
    if not state.resumable:
        return "it was saved with save_only_model"
    if not (folder / SHARDS).is_dir():
        return f"its folder {SHARDS} is missing"
    for name, stamp in state.files.items():
        file = folder / name
        if name.startswith(f"{SHARDS}/") or name.endswith(".safetensors"):
            if not file.is_file():
                return f"its {name} is missing"
            if (size := file.stat().st_size) != stamp.size:
                return (
                    f"its {name} is damaged: it has {size} bytes, and was saved with {stamp.size}"
                )
    return None
