"""Builds the optimizer, with its state allocated before the first step.

A checkpoint is loaded in place, so the state must exist, even for a weight with no gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bitproof.train.config.optimizer_names import PACKAGES
from bitproof.train.config.schema import Config
from bitproof.train.low_bit import LowBitAdamW


def make_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    if config.optimizer == "sgd":
        return torch.optim.SGD(_groups(trained, config))
    if config.optimizer in PACKAGES:
        return LowBitAdamW(_groups(trained, config), config, embeddings)
    if config.optimizer == "muon":
        head = model.get_output_embeddings().weight  # type: ignore[operator]
        hidden = {p for p in trained if p.ndim == 2} - embeddings - {head}
        rest = _adamw([p for p in trained if p not in hidden], config)
        return _Together(_muon([p for p in trained if p in hidden], config), rest)
    return _adamw(trained, config)


def _groups(parameters: list[nn.Parameter], config: Config) -> list[dict[str, Any]]:
    """One-dimensional parameters, which are biases and norm weights, get no weight decay."""
    # XLA's FSDP flattens every shard, and keeps the shape that its parameter had.
    matrices = {p for p in parameters if len(getattr(p, "_orig_size", p.shape)) > 1}
    return [
        {"params": [p for p in parameters if p in matrices], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p not in matrices], "weight_decay": 0.0},
    ]


def _adamw(parameters: list[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    fused = config.optimizer == "adamw_torch_fused" and parameters[0].device.type != "xla"
    betas = config.adam_beta1, config.adam_beta2
    optimizer = torch.optim.AdamW(
        _groups(parameters, config), betas=betas, eps=config.adam_epsilon, fused=fused or None
    )
    for p in parameters:
        optimizer.state[p] = {
            "step": torch.zeros((), device=p.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(p),
            "exp_avg_sq": torch.zeros_like(p),
        }
    return optimizer


def _muon(matrices: list[nn.Parameter], config: Config) -> torch.optim.Optimizer:
    optimizer = torch.optim.Muon([{"params": matrices}], weight_decay=config.weight_decay)
    for p in matrices:
        optimizer.state[p] = {"momentum_buffer": torch.zeros_like(p)}
    return optimizer


class _Together(torch.optim.Optimizer):
    """Several optimizers as one, which shares their groups and their state."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            self.state.update(part.state)

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()
