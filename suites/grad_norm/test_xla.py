"""With --device xla: clipping under torch-xla's FSDP, against float64 on all ranks' shards."""

import math

import numpy as np
import pytest
import torch
from clipping import check_norm
from torch import nn

from bitproof import backends
from bitproof.backends.protocol import HasXlaStrategy, SupportsXlaClipGradNorm, offers
from bitproof.judge.check import Mismatch
from bitproof.oracle.clipping import clipped, total_norm
from bitproof.parallel.xla_fsdp import XLAFSDPStrategy


class Given(nn.Module):
    """The gradient of each parameter is the tensor that is passed for it."""

    def __init__(self, shapes):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(shape[1], shape[0], bias=False) for shape in shapes)

    def forward(self, grads):
        return sum((m.weight * grad).sum() for m, grad in zip(self.layers, grads, strict=True))


def clip_on_rank(rank, name, grads, max_norm, p):
    """The norm, and this rank's shards before and after."""
    backend = backends.load(name, ("xla_strategy", "xla_clip_grad_norm"), "xla")
    strategy = (backend.xla_strategy if offers(backend, HasXlaStrategy) else XLAFSDPStrategy)()
    strategy.setup_environment()
    model = strategy.setup_module(Given([grad.shape for grad in grads]))
    model([torch.tensor(grad).to(strategy.root_device) for grad in grads]).backward()

    def shards():
        strategy.barrier()
        return [parameter.grad.cpu().double().numpy() for parameter in model.parameters()]

    before = shards()
    if offers(backend, SupportsXlaClipGradNorm):
        norm = backend.xla_clip_grad_norm(model, max_norm, p)
    else:
        norm = strategy.clip_gradients_norm(model, None, max_norm, p, error_if_nonfinite=False)
    after = shards()
    return norm.item(), before, after


def draw(rng, size=1.0):
    """Uneven shards, and a parameter that leaves ranks with only padding."""
    return [(size * rng.standard_normal(shape)).astype(np.float32) for shape in ((37, 25), (1, 5))]


def compare(check, xla_ranks, backend, world, grads, p, fraction=0.3):
    max_norm = fraction * total_norm(grads, p)
    seen = xla_ranks.run(world, clip_on_rank, backend.name, grads, max_norm, p)
    want = total_norm([shard for _, before, _ in seen for shard in before], p)
    for norm, before, after in seen:
        used = check_norm(check, norm, want)
        for old, new in zip(before, after, strict=True):
            if fraction > 1:
                check.same_bits("gradient below the threshold", new, old)
            else:
                check.within("clipped gradient", new, clipped(old, used, max_norm, np.float32))


@pytest.mark.parametrize("p", [1.0, 2.0, math.inf], ids="p{:g}".format)
def test_xla_norm(check, xla_ranks, backend, world, p, rng):
    compare(check, xla_ranks, backend, world, draw(rng), p)
    compare(check, xla_ranks, backend, world, draw(rng), p, fraction=1.01)


@pytest.mark.parametrize("size", [2.0**100, 2.0**-100], ids=["huge", "tiny"])
def test_xla_magnitude(check, xla_ranks, backend, world, size, rng):
    compare(
        check,
        xla_ranks,
        backend,
        world,
        draw(rng, size),
        2.0,
        fraction=0.3 if size > 1 else 1 / size,
    )


@pytest.mark.parametrize("p", [2.0, math.inf], ids="p{:g}".format)
def test_xla_nan(check, xla_ranks, backend, world, p, rng):
    grads = draw(rng)
    grads[0][-1, 0] = math.nan
    for norm, _, _ in xla_ranks.run(world, clip_on_rank, backend.name, grads, 1.0, p):
        check.measure("finite norms", math.isfinite(norm), 0)
        if math.isfinite(norm):
            raise Mismatch(f"the norm is finite ({norm:g}), with a NaN in one shard")
