"""A small model with uneven shards, and unsharded training as the reference."""

import numpy as np
import torch
from torch import nn

WIDTH = 32
HIDDEN = 29  # a prime, so that shards are uneven
ROWS = 4  # in one rank's micro-batch
RATE = 0.125  # the learning rate
STEPS = 3
MICRO = 2  # micro-batches in a step


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x).relu())


def build(weights=None):
    model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 3))
    if weights:
        model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return model


def draw(rng, world):
    """Random weights, and inputs by step, micro-batch and rank. Each rank has its own magnitude."""
    shapes = {name: tensor.shape for name, tensor in build().state_dict().items()}
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    x = rng.standard_normal((STEPS, MICRO, world, ROWS, WIDTH))
    return weights, (x * (1 + np.arange(world))[:, None, None] / world).astype(np.float32)


def loss_of(model, x):
    return (model(x).float() - 1).square().mean()


def train_unsharded(weights, batches, max_norm, p=2.0):
    """Train in float64 on all ranks' rows. Returns the final weights and each step's norm."""
    model = build(weights).double()
    norms = []
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
    for step in torch.tensor(batches).double():
        for x in step:
            (model(x.flatten(0, 1)) - 1).square().mean().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm, p).item())
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}, norms
