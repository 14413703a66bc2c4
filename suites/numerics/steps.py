"""Parameters and batches for a layer."""

from bitproof.oracle.norm import Norm
from bitproof.oracle.steps import Parameters

SIZES = (160, 256, 96)  # batch, hidden, out
# Magnitudes of x and dy in each step. They fall and rise, so that a stale scale shows both ways.
STEPS = [(1, 1), (4, 0.25), (0.25, 2), (8, 1)]


def draw(rng, shape, dtype, size=1.0):
    return (size * rng.standard_normal(shape)).astype(dtype)


def parameters(rng, dtype, sizes=SIZES, bias=True, norm=None):
    _, hidden, out = sizes
    gamma = rng.uniform(0.5, 1.5, hidden).astype(dtype)
    beta = draw(rng, hidden, dtype, 0.25)
    norms = {None: None, "LayerNorm": Norm(gamma, beta), "RMSNorm": Norm(gamma, None)}
    return Parameters(
        draw(rng, (out, hidden), dtype, 0.25),
        draw(rng, out, dtype) if bias else None,
        norms[norm],
    )


def batches(rng, dtype, sizes=SIZES, steps=STEPS):
    batch, hidden, out = sizes
    return [
        (draw(rng, (batch, hidden), dtype, a), draw(rng, (batch, out), dtype, b)) for a, b in steps
    ]
