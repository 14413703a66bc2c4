"""Faults in a strategy for XLA's FSDP."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.faults import planted
from bitproof.parallel.xla import checkpoint
from bitproof.parallel.xla.wrap import wrap
from bitproof.parallel.xla_fsdp import XLAFSDPStrategy
from bitproof.quant import Linear

TWO_RANKS = "--ranks 2"


class _Faulty(XLAFSDPStrategy):
    """Serves as both the strategy class and the backend that offers that class."""

    @property
    def xla_strategy(self) -> type[XLAFSDPStrategy]:
        return type(self)


@planted("xla", TWO_RANKS, id="F35", source="huggingface/accelerate#2941", says="error of the norm")
class ClipsItsOwnShards(_Faulty):
    """The generic clipping routine is used, which takes a rank's shards for the whole."""

    def clip_gradients_norm(self, module: nn.Module, _: Any, *args: Any, **options: Any) -> Tensor:  # type: ignore[override]
        norm = nn.utils.clip_grad_norm_(module.parameters(), *args)
        self.barrier()
        return norm


@planted(
    "xla", TWO_RANKS, id="F36", source="huggingface/transformers#32310", says="weights against"
)
class SavesTheFirstShard(_Faulty):
    """Every file of a checkpoint holds the first rank's shards of the model."""

    def save_checkpoint(self, path: Path | str, *args: Any, **options: Any) -> None:
        super().save_checkpoint(path, *args, **options)
        first = checkpoint.shard_file(Path(path), 0, self.world_size)
        own = checkpoint.shard_file(Path(path), self.global_rank, self.world_size)
        saved = checkpoint.read(own)
        key = saved[checkpoint.METADATA]["bitproof"]["key"]
        saved[key] = checkpoint.read(first)[key]
        checkpoint.write(saved, own)
        self.barrier()


@planted("xla", TWO_RANKS, says="forward passes of a block")
class RecomputesOnlyWhatItWraps(_Faulty):
    """With no wrap policy, the checkpointing policy does nothing, as in Lightning 2.6."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        return wrap(module, self._parse_fsdp_kwargs(), ())


@planted("xla", TWO_RANKS, says="does not load")
class LoadsOnlyTheKeyModel(_Faulty):
    """A model that was saved under another key than "model" fails to load, as in Lightning 2.6."""

    def load_checkpoint(self, path: Path | str, state: Any = None, *args: Any) -> dict[str, Any]:
        return super().load_checkpoint(path, {"model": state["model"]}, *args)


@planted("xla", TWO_RANKS, says="clipped by a NaN")
class IgnoresNonfinite(_Faulty):
    """`error_if_nonfinite` is accepted and ignored, as in Lightning 2.6."""

    def clip_gradients_norm(self, *args: Any, **options: Any) -> Tensor:
        norm = super().clip_gradients_norm(*args, error_if_nonfinite=False)  # type: ignore[misc]
        self.barrier()
        return norm


@planted("xla", TWO_RANKS, says="ranks that took it|refusal")
class RefusesNothing(_Faulty):
    """`setup_optimizer` accepts an optimizer of unsharded parameters, and `no_backward_sync`
    accepts an unwrapped module.
    """

    def setup_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        return optimizer

    def no_backward_sync(self, module: Any, enabled: bool = True) -> AbstractContextManager[None]:
        return getattr(module, "no_sync", nullcontext)() if enabled else nullcontext()


@planted("xla", TWO_RANKS, says="compute")
class IgnoresPrecision(_Faulty):
    """The compute dtype is always float32."""

    def _parse_fsdp_kwargs(self) -> dict[str, Any]:
        return super()._parse_fsdp_kwargs() | {"compute_dtype": torch.float32}


@planted("xla", TWO_RANKS, says="ranks and world size")
class CountsNodesFromOne(_Faulty):
    """The node rank is off by one."""

    @property
    def node_rank(self) -> int:
        return super().node_rank + 1


@planted("xla", TWO_RANKS, says="y: .* out of bounds")
class WrapsAPlainLayer(_Faulty):
    """Wrapping turns a quantized layer back into a plain one."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        for layer in module.modules():
            if isinstance(layer, Linear):
                layer.__class__ = nn.Linear  # type: ignore[assignment]
        return super().setup_module(module)
