"""Some rows of one head of attention, in float64.

Each result comes with the size of its terms, which is what its rounding errors grow with.
"""

import numpy as np

from bitproof.oracle.elements import Array

Sized = tuple[Array, Array]


def _product(left: Array, right: Array, left_size: Array | None = None) -> Sized:
    size = left if left_size is None else left_size
    return left @ right, np.sqrt(np.square(size) @ np.square(right))


def forward(q: Array, k: Array, v: Array, mask: Array, scale: float) -> Sized:
    scores = q @ k.T * scale + mask
    weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
    value, size = _product(weights / weights.sum(axis=1, keepdims=True), v)
    return value, np.maximum(size, np.abs(value))


def backward(
    q: Array, k: Array, v: Array, mask: Array, scale: float, dy: Array, y: Array, logsumexp: Array
) -> dict[str, Sized]:
    """dk and dv are what these rows add. In ring attention, y and logsumexp cover more keys."""
    weights = np.exp(q @ k.T * scale + mask - logsumexp.reshape(-1, 1))
    along, mean = dy @ v.T, (dy * y).sum(axis=1, keepdims=True)
    scores, size = (
        weights * (along - mean) * scale,
        weights * (np.abs(along) + np.abs(mean)) * scale,
    )
    found = {
        "dq": _product(scores, k, size),
        "dk": _product(scores.T, q, size.T),
        "dv": _product(weights.T, dy),
    }
    return {name: (value, np.maximum(size, np.abs(value))) for name, (value, size) in found.items()}
