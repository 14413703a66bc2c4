"""FSDP2 gathers a layer on one CUDA stream while the layers before it still run on another."""

import numpy as np
import pytest
import torch
from rows import queued_layers
from test_fsdp import local, prepare
from torch import nn

from bitproof.harness.ranks.meshes import line
from bitproof.judge.arrays import to_numpy

# The size of each layer's weights. No two have the same scale, and the activations stay near 1.
SIZES = (5.0, 0.3, 1.7, 0.4)
DELAY = 50_000_000  # GPU cycles: about 30 ms, in which the host can queue the next gather


def hold_back(layer, inputs, output):
    """Keep the compute stream busy, as a large layer would. A CPU has no streams."""
    if output.is_cuda:
        torch.cuda._sleep(DELAY)


def run(backend, recipe, weights, x, quantized_gather):
    """Two steps, since FSDP2 allocates in the first and reuses that memory in the second."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(len(w), len(w))) for w in weights))
    for block, w in zip(model, weights, strict=True):
        block[0].weight.data.copy_(torch.from_numpy(w))
        block[0].bias.data.zero_()
        block.register_forward_hook(hold_back)
    mesh = line(backend.device.type)
    prepare(backend, recipe, model, quantized_gather, ["Sequential"], mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0**-6)
    results = {}
    for step in range(2):
        y = model(backend.tensor(x))
        y.square().mean().backward()
        results[f"step {step}: y"] = to_numpy(y)
        for i, block in enumerate(model):
            results[f"step {step}: wgrad {i}"] = local(block[0].weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    return results


@pytest.mark.rows.with_args(queued_layers)
def test_fsdp_overlap(check, backend, recipe, row, rng):
    """Each layer gets its own codes and scales, however far the host runs ahead of the device."""
    weights = [rng.normal(0, size / row**0.5, (row, row)).astype(np.float32) for size in SIZES]
    x = rng.standard_normal((128, row)).astype(np.float32)
    low = run(backend, recipe, weights, x, quantized_gather=True)
    high = run(backend, recipe, weights, x, quantized_gather=False)
    for name, want in high.items():
        check.same_bits(f"{name} against an fp32 gather", low[name], want)
