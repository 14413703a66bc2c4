"""Builds the optimizer, with its state allocated before the first step."""

import torch
from torch import nn

from bitproof.train.config import Config


def make_optimizer(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    """One-dimensional parameters, which are biases and norm weights, get no weight decay."""
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups)
    fused = config.optimizer == "adamw_torch_fused" and parameters[0].device.type != "xla"
    betas = config.adam_beta1, config.adam_beta2
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, fused=fused or None)
    # A checkpoint is loaded in place, so the state must exist, even for a weight with no gradient.
    for p in parameters:
        optimizer.state[p] = {
            "step": torch.zeros((), device=p.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(p),
            "exp_avg_sq": torch.zeros_like(p),
        }
    return optimizer
