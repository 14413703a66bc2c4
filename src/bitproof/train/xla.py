"""A rank on an XLA device: the counterpart of `Engine`, on torch-xla's FSDP."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from bitproof.errors import BadInput
from bitproof.parallel.xla import checkpoint as xla_checkpoint
from bitproof.parallel.xla import launch as xla_launch
from bitproof.parallel.xla import state as xla_state
from bitproof.parallel.xla_fsdp import XLAFSDPStrategy
from bitproof.train import model as models
from bitproof.train.config.schema import Config
from bitproof.train.data.batches import MicroBatch
from bitproof.train.output.disk import writing

T = TypeVar("T")


class XlaEngine:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.strategy = XLAFSDPStrategy()
        self.strategy.setup_environment()
        xla_launch.set_matmul_precision("high" if config.tf32 else "highest")
        self.device = self.strategy.root_device
        self.rank, self.world = self.strategy.global_rank, self.strategy.world_size
        self.loss_scale = self.world  # FSDP averages gradients

    def prepare(self, model: Any, convert: Callable[[], None]) -> Any:
        config = self.config
        names = models.groups(model, config)
        classes = {type(m) for m in model.modules() if type(m).__name__ in names}
        recomputed = {type(block) for block in models.blocks(model, config).values()}
        recomputes = config.gradient_checkpointing or config.fsdp.activation_checkpointing
        if recomputes:  # XLA would optimize torch's recomputation away, so the strategy does it
            model.gradient_checkpointing_disable()
        convert()
        self.strategy = XLAFSDPStrategy(
            precision="bf16-true" if config.bf16 else "32-true",
            auto_wrap_policy=classes,
            activation_checkpointing_policy=recomputed if recomputes else None,
            reshard_after_forward=config.fsdp.reshard_after_forward,
            buffer_dtype=torch.float32,  # buffers hold rotary frequencies and delayed scales
        )
        self.strategy.setup_environment()
        wrapped = self.strategy.setup_module(model)
        self.flush()
        return wrapped

    def place(self, batch: MicroBatch) -> MicroBatch:
        """Moves the batch to the device, and under packing makes every row look packed.

        All ranks must trace the same graph, but transformers takes another path for a row with one
        sample. So the last token becomes a sample of its own. That changes no loss, since it
        predicts nothing and no other token attends to it.
        """
        if self.config.sample_packing or self.config.eval_sample_packing:
            batch.position_ids[:, -1] = 0
        return batch.to(self.device)

    def flush(self) -> None:
        """Run what has been traced. Every rank must call this before any reads a result."""
        xla_state.to_host(None)

    def clip(self, model: nn.Module, max_norm: float) -> float:
        norm = self.strategy.clip_gradients_norm(model, None, max_norm, error_if_nonfinite=False)
        return xla_state.to_host(norm).item()

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self.strategy.optimizer_step(optimizer)

    def sum(self, values: Iterable[float]) -> float:
        return sum(xla_launch.exchange(float(sum(values))))

    def lead(self, action: Callable[[], T]) -> T:
        """Calls `action` on rank 0 alone. Every rank gets its result, or raises its error."""
        own: Any = xla_launch.together(action if self.rank == 0 else lambda: None)
        return xla_launch.exchange(own)[0]

    def whole_weights(self, model: Any, scratch: Path) -> dict[str, Tensor]:
        """Rank 0 gets the state dict, and other ranks get {}.

        Shards travel as files under `scratch`, since no device has room for all of them.
        """
        folder = scratch / ".shards"
        self.save(dict(model.state_dict()), folder)
        metadata = xla_checkpoint.shard_metadata(model, "model")

        def merge() -> dict[str, Tensor]:
            files = (xla_checkpoint.shard_file(folder, r, self.world) for r in range(self.world))
            shards = [xla_checkpoint.read(file) for file in files]
            shutil.rmtree(folder)
            return xla_checkpoint.merge(shards, metadata)

        return xla_launch.together(merge if self.rank == 0 else dict)

    def save(self, state: dict[str, Any], folder: Path) -> None:
        own = xla_state.to_host(state)
        file = xla_checkpoint.shard_file(folder, self.rank, self.world)

        def write() -> None:
            with writing(self.config.output_dir):
                xla_checkpoint.write(own, file)

        xla_launch.together(write)

    def load(self, state: dict[str, Any], folder: Path) -> None:
        if not (file := xla_checkpoint.shard_file(folder, self.rank, self.world)).is_file():
            raise BadInput(
                f"cannot resume from {folder.parent}: on XLA, it must have been saved on XLA "
                f"with the same number of ranks, {self.world}"
            )
        saved = dict(tree_flatten_with_path(xla_checkpoint.read(file))[0])
        for path, tensor in tree_flatten_with_path(state)[0]:
            if path not in saved or saved[path].shape != tensor.shape:
                raise BadInput(f"cannot resume from {folder.parent}: it is of another model")
            tensor.copy_(saved[path])
        self.flush()

    def close(self) -> None:
        self.strategy.barrier()
