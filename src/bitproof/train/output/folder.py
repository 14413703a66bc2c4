"""The output folder: what in it is this run's, and how new files get their names.

A run deletes or replaces only files that it wrote, and that have not changed since. Anything else
that is in its way is set aside. Only rank 0 calls these methods.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bitproof.errors import BadInput
from bitproof.files import read_weight_map, real_path
from bitproof.train.config.schema import Config
from bitproof.train.output import disk, earlier
from bitproof.train.output.state import (
    SHARDS,
    STATE,
    SUMMARY,
    State,
    Summary,
    checkpoints,
    read_state,
    read_summary,
)

EVENTS = "runs"
STAGING = ".partial-"  # followed by the id of the run that writes there

_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)")
# What else transformers reads from a model's folder. Left beside a new model, it would change it.
_MODEL_PARTS = re.compile(
    r"(generation_|tokenizer_|adapter_|processor_|preprocessor_)?config\.json"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json|adapter_model\.(safetensors|bin)"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|tiktoken|sentencepiece\.bpe)\.model"
    r"|chat_template\.(jinja|json)|additional_chat_templates(/\w+\.jinja)?"
    r"|(modeling|configuration|tokenization)_\w+\.py"
)
_SHARD = re.compile(rf"{SHARDS}/(\.metadata|__\d+_\d+\.distcp|checkpoint_rank-\d+-of-\d+\.pth)")
_EVENT_FOLDER = re.compile(r"\w+\d\d_\d\d-\d\d-\d\d_.*")
_MAX_NAMED = 8


class Output:
    def __init__(self, config: Config, state: State, say: Callable[[str], None]) -> None:
        self.config = config
        self.state = state
        self.say = say
        self.folder = config.output_dir
        self.staging = self.folder / f"{STAGING}{state.run}"
        self.spared: set[Path] = set()  # checkpoints that pruning has had to leave

    def own_summary(self) -> Summary | None:
        """The folder's summary, if this run wrote it at this step or an earlier one."""
        summary = read_summary(self.folder)
        return summary if summary and self.state.continues(summary.steps) else None

    def holds_result(self) -> bool:
        """Whether the model and the summary of the current step are both here."""
        summary = self.own_summary()
        if summary is None or len(summary.steps) != self.state.global_step:
            return False
        whole = all((self.folder / name).exists() for name in summary.files)
        return whole and any(map(_WEIGHTS.fullmatch, self._model_names()))

    def make_room(self, resumed: Path | None) -> None:
        """Sets aside what other runs left, and what this one saved after checkpoint `resumed`."""
        with disk.writing(self.folder):
            own = self._own_checkpoints()
            others = [
                path.name
                for path in checkpoints(self.folder)
                if path not in own and not (resumed and real_path(resumed) == real_path(path))
            ]
            others += sorted(
                path.name
                for path in self.folder.iterdir()
                if re.fullmatch(rf"\{STAGING}[0-9a-f]{{32}}", path.name) and path != self.staging
            )
            if not own:
                others += self._event_folders()
            model = [] if self.own_summary() else self._model_names()
            # Loose files, such as a config.json, are in nobody's way until the model is saved.
            if others or SUMMARY in model or any(map(_WEIGHTS.fullmatch, model)):
                self._set_aside(model + others)

    def stage(self) -> None:
        """Makes the empty folder in which a checkpoint or the model is written."""
        with disk.writing(self.folder):
            self.unstage()
            self.staging.mkdir()

    def unstage(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def add_checkpoint(self) -> None:
        """Gives the staged checkpoint its name, and then applies `save_total_limit`."""
        with disk.writing(self.folder):
            self.state.files = disk.stamps(self.staging)
            self._seal(STATE, self.state.model_dump_json(indent=1))
            target = self.folder / f"checkpoint-{self.state.global_step}"
            if os.path.lexists(target):
                self._set_aside([target.name])
            self.staging.rename(target)
            disk.flush(self.folder)
            self._prune()

    def add_model(self, summary: Summary) -> None:
        """Moves the staged model into the folder, with its summary."""
        with disk.writing(self.folder):
            summary.files = disk.stamps(self.staging)
            self._seal(SUMMARY, summary.model_dump_json(indent=1))
            new = _in_order({path.name for path in self.staging.iterdir()})
            taken = {name for name in new if os.path.lexists(self.folder / name)}
            old = _in_order(taken | set(self._model_names()))
            if self._wrote_model(old):
                replaced = self.staging / ".replaced"
                replaced.mkdir()
                for name in old:
                    (self.folder / name).rename(replaced / name)
            else:
                self._set_aside(old)
            for name in reversed(new):
                (self.staging / name).rename(self.folder / name)
            disk.flush(self.folder)
            self.unstage()

    def _seal(self, name: str, text: str) -> None:
        (self.staging / name).write_text(text, encoding="utf-8")
        disk.flush(*self.staging.rglob("*"), self.staging)

    def _set_aside(self, names: list[str]) -> None:
        if names:
            place = earlier.set_aside(self.config, names, self.state.run)
            more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
            self.say(f"earlier files are kept in {place}: {', '.join(names[:_MAX_NAMED])}{more}")

    def _model_names(self) -> list[str]:
        """The entries that make up the folder's model and its summary, whoever wrote them."""
        summary = read_summary(self.folder)
        listed = {SUMMARY, *(name.partition("/")[0] for name in (summary.files if summary else ()))}
        for index in self.folder.glob("*.index.json"):
            if _MODEL_PARTS.fullmatch(index.name) and index.is_file():
                with suppress(BadInput):
                    listed.update(read_weight_map(index).values())
        names = (path.name for path in self.folder.iterdir())
        return _in_order({name for name in names if name in listed or _is_model_file(name)})

    def _wrote_model(self, names: list[str]) -> bool:
        """Whether these entries hold nothing but this run's earlier model, as it was saved."""
        if (summary := self.own_summary()) is None or earlier.inputs_in(self.config) & set(names):
            return False
        files = []
        for name in names:
            path = self.folder / name
            if path.is_symlink():
                return False
            files += [f"{name}/{file}" for file in disk.files_in(path)] if path.is_dir() else [name]
        return all(
            name == SUMMARY
            or (name in summary.files and disk.stamp(self.folder / name) == summary.files[name])
            for name in files
        )

    def _event_folders(self) -> list[str]:
        events = self.folder / EVENTS
        if events.is_symlink():  # to a folder that other runs may be writing to
            return []
        found = (path.name for path in events.glob("*") if _EVENT_FOLDER.fullmatch(path.name))
        return [f"{EVENTS}/{name}" for name in sorted(found)]

    def _own_checkpoints(self) -> dict[Path, State]:
        """The checkpoints that this run saved on its way to the current step, oldest first."""
        own = {}
        for folder in checkpoints(self.folder):
            with suppress(BadInput):
                state = read_state(folder)
                named = folder.name == f"checkpoint-{state.global_step}" and not folder.is_symlink()
                if named and state.run == self.state.run and self.state.continues(state.steps):
                    own[folder] = state
        return own

    def _prune(self) -> None:
        if not (limit := self.config.save_total_limit):
            return
        for folder, state in list(self._own_checkpoints().items())[:-limit]:
            if folder in self.spared:
                continue
            if why := self._why_to_spare(folder, state):
                self.spared.add(folder)
                self.say(f"{folder} is kept beyond save_total_limit: {why}")
            else:  # it is renamed first, so that no run finds half of a checkpoint
                shutil.rmtree(folder.rename(self.staging))

    def _why_to_spare(self, folder: Path, state: State) -> str | None:
        if folder.name in earlier.inputs_in(self.config):
            return "this run reads its base model or tokenizer there"
        for name in disk.files_in(folder):
            stamp = disk.stamp(folder / name)
            if state.files:
                written = stamp == state.files.get(name)
            else:  # version 1 lists no files
                written = bool(_SHARD.fullmatch(name)) or (
                    state.weights == "whole" and _is_model_file(name)
                )
            if not (stamp and (written or name == STATE)):
                return f"this run did not write its {name}"
        return None


def _is_model_file(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name) or _MODEL_PARTS.fullmatch(name))


def _in_order(names: set[str]) -> list[str]:
    """The order in which a model's files leave the folder. They arrive in the opposite order.

    So a folder with a config.json has a whole model, and one with a summary has a finished run.
    """
    return sorted(names, key=lambda name: (name != SUMMARY, name != "config.json", name))
