"""Writes checkpoints and the final model. A folder gets its name only once it is complete."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitproof.errors import BadInput, CannotRun, brief
from bitproof.train.config import Config
from bitproof.train.engine import Engine
from bitproof.train.state import STATE, State, checkpoints, read_state
from bitproof.train.xla import XlaEngine

PARTIAL = ".partial"  # the folder that is being written
SHARDS = "shards"


class Saver:
    def __init__(
        self, config: Config, engine: Engine | XlaEngine, model: Any, tokenizer: Any
    ) -> None:
        """Takes the model before it is converted, to learn which tensors transformers knows."""
        self.config = config
        self.engine = engine
        self.model = model
        self.tokenizer = tokenizer
        self.sharded: nn.Module = model  # or the wrapper that sharding puts around it
        self.architecture = type(model).__name__
        first: dict[int, str] = {}
        # Maps each name in the unconverted model to its tensor's first name. Tied weights have two.
        self.stock = {
            name: first.setdefault(id(tensor), name)
            for name, tensor in model.state_dict(keep_vars=True).items()
        }

    def save(self, state: State, optimizer: torch.optim.Optimizer) -> None:
        config = self.config
        whole = config.save_only_model or config.fsdp.state_dict_type == "FULL_STATE_DICT"
        state.weights = "whole" if whole else "sharded"
        state.resumable = not config.save_only_model
        state.saved_at = time.time()
        with self._staged() as folder:
            if whole:
                self._write_model(folder)
            if state.resumable:
                self.engine.save(self._shards(state, optimizer), folder / SHARDS)
            if self.engine.rank == 0:
                (folder / STATE).write_text(state.model_dump_json(indent=1))
                _flush(folder)
                target = config.output_dir / f"checkpoint-{state.global_step}"
                self._discard(target)
                folder.rename(target)
                self._prune(state.run)

    def restore(self, folder: Path, state: State, optimizer: torch.optim.Optimizer) -> None:
        """Loads the shards. If the checkpoint has a whole model, `load_model` has read that."""
        shards = self._shards(state, optimizer)
        self.engine.load(shards, folder / SHARDS)
        self.sharded.load_state_dict(shards["model"], strict=False)

    def export(self) -> None:
        with self._staged() as folder:
            self._write_model(folder)
            if self.engine.rank == 0:
                _flush(folder)
                old = set(self.config.output_dir.glob("model*.safetensors*"))
                new = {file.replace(folder.parent / file.name) for file in list(folder.iterdir())}
                for file in old - new:  # from_pretrained might prefer an earlier run's
                    file.unlink()
                folder.rmdir()

    def _shards(self, state: State, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The live tensors to save or restore. Hyperparameters always come from the config."""
        model = self.sharded
        written = self.stock if state.weights == "whole" else {}
        return {
            "model": {k: v for k, v in model.state_dict().items() if k not in written},
            "optimizer": {name: optimizer.state[p] for name, p in model.named_parameters()},
        }

    def _write_model(self, folder: Path) -> None:
        weights = self.engine.whole_weights(self.sharded)
        if self.engine.rank == 0:
            stock = {name: weights[first] for name, first in self.stock.items()}
            self.model.save_pretrained(folder, state_dict=stock)
            self.model.config.architectures = [self.architecture]  # FSDP2 renames the class
            self.model.config.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    @contextmanager
    def _staged(self) -> Iterator[Path]:
        folder = self.config.output_dir / PARTIAL
        try:
            if self.engine.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)  # a killed run may have left one
                folder.mkdir()
            self.engine.sum([])
            yield folder
        except OSError as error:
            raise CannotRun(f"cannot save in {folder.parent}: {brief(error)}") from None
        self.engine.sum([])

    def _prune(self, run: str) -> None:
        """Deletes this run's oldest checkpoints beyond `save_total_limit`, and no other run's."""
        own = {}
        for folder in checkpoints(self.config.output_dir):
            with suppress(BadInput):
                if (state := read_state(folder)).run == run:
                    own[folder] = state.saved_at
        for folder in sorted(own, key=own.__getitem__)[: -self.config.save_total_limit]:
            self._discard(folder)

    def _discard(self, folder: Path) -> None:
        """Renames the folder before deleting it, so that no run finds half of a checkpoint."""
        if folder.exists():
            gone = folder.with_name(".discarded")
            shutil.rmtree(gone, ignore_errors=True)
            shutil.rmtree(folder.rename(gone))


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
