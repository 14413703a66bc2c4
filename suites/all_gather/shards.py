"""Data that differs in magnitude from rank to rank, and sums over ranks."""

import numpy as np

from bitproof.oracle import BF16
from bitproof.oracle.bounds import Estimate


def spans(total, world):
    """Each rank's slice, as FSDP2 and DTensor cut them."""
    most = -(-total // world)
    return [slice(min(r * most, total), min((r + 1) * most, total)) for r in range(world)]


def unequal(rng, shape, world, *, rising=True, dtype=BF16):
    """Rows grow from rank to rank, or shrink, by factors that are not powers of two."""
    x = rng.standard_normal(shape)
    for rank, rows in enumerate(spans(shape[0], world)):
        x[rows] *= 1 + 4.7 * (rank if rising else world - 1 - rank)
    return x.astype(dtype)


def level(rng, shape, size=1.0):
    """Every row and column holds the amax, so a shard's own amax is that of the whole."""
    x = rng.standard_normal(shape).clip(-4, 4)
    steps = np.arange(max(shape))
    x[steps % shape[0], steps % shape[1]] = 4
    return (size * x).astype(BF16)


def summed(estimates, dtype):
    """The sum of the estimates in any order, with a rounding to `dtype` after each addition."""
    size = sum(np.abs(e.value) + e.slack for e in estimates)
    rounding = Estimate(size, 0 * size).rounded(dtype).slack
    slack = sum(e.slack for e in estimates) + 2 * len(estimates) * rounding
    return Estimate(sum(e.value for e in estimates), slack)


def rows_of(estimate, rows):
    return Estimate(estimate.value[rows], estimate.slack[rows])
