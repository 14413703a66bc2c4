"""Writes checkpoints and the final model. A folder gets its name only once it is complete."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.errors import CannotRun
from bitproof.train.engine import Engine
from bitproof.train.output.disk import writing
from bitproof.train.output.folder import Output
from bitproof.train.output.state import SHARDS, State, Summary
from bitproof.train.xla import XlaEngine


class Saver:
    def __init__(
        self, output: Output, engine: Engine | XlaEngine, model: Any, tokenizer: Any
    ) -> None:
        """Takes the model before it is converted, to learn which tensors transformers knows."""
        self.output = output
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
        config = self.output.config
        whole = config.save_only_model or config.fsdp.state_dict_type == "FULL_STATE_DICT"
        state.weights = "whole" if whole else "sharded"
        state.resumable = not config.save_only_model
        # Auto-resume goes by this time, and a run may move to a machine whose clock is behind.
        state.saved_at = max(time.time(), math.nextafter(state.saved_at, math.inf))
        with self._staged() as folder:
            if whole:
                self._write_model(folder)
            if state.resumable:
                self.engine.save(self._shards(state, optimizer), folder / SHARDS)
        self.engine.lead(self.output.add_checkpoint)

    def restore(self, folder: Path, state: State, optimizer: torch.optim.Optimizer) -> None:
        """Loads the shards. If the checkpoint has a whole model, `load_model` has read that."""
        shards = self._shards(state, optimizer)
        self.engine.load(shards, folder / SHARDS)
        self.sharded.load_state_dict(shards["model"], strict=False)

    def export(self, summarize: Callable[[], Summary]) -> Summary:
        """Saves the final model. Gathering it counts towards the summary's peak memory."""
        with self._staged() as folder:
            self._write_model(folder)
        summary = summarize()
        self.engine.lead(lambda: self.output.add_model(summary))
        return summary

    def _shards(self, state: State, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The live tensors to save or restore. Hyperparameters always come from the config."""
        model = self.sharded
        written = self.stock if state.weights == "whole" else {}
        return {
            "model": {k: v for k, v in model.state_dict().items() if k not in written},
            "optimizer": {name: optimizer.state[p] for name, p in model.named_parameters()},
        }

    def _write_model(self, folder: Path) -> None:
        weights = self.engine.whole_weights(self.sharded, folder)
        self.engine.lead(lambda: self._save_pretrained(weights, folder))

    def _save_pretrained(self, weights: dict[str, Tensor], folder: Path) -> None:
        stock = {name: weights[first] for name, first in self.stock.items()}
        with writing(self.output.folder):
            self.model.save_pretrained(folder, state_dict=stock)
            self.model.config.architectures = [self.architecture]  # FSDP2 renames the class
            self.model.config.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    @contextmanager
    def _staged(self) -> Iterator[Path]:
        """A failed write reaches every rank, and gives back the space that it took."""
        self.engine.lead(self.output.stage)
        try:
            with writing(self.output.folder):
                yield self.output.staging
        except CannotRun as error:
            self.engine.lead(self.output.unstage)
            raise CannotRun(f"{error}. Its earlier checkpoints are kept") from None
