"""Gradient norms and clipping, on whole gradients."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from bitproof.oracle.bounds import UNIT, Estimate
from bitproof.oracle.elements import Array

# What a norm may be off by, relatively: 16 float32 roundings, however many elements there are.
NORM_ERROR = 1e-6


@np.errstate(all="ignore")
def total_norm(grads: Iterable[Array], p: float) -> float:
    sizes = np.concatenate([np.abs(grad.astype(np.float64)).ravel() for grad in grads])
    top = float(sizes.max(initial=0))
    if p == math.inf or not 0 < top < math.inf:
        return top
    return top * math.fsum((sizes / top) ** p) ** (1 / p)


def clipped(grad: Array, norm: float, max_norm: float, dtype: DTypeLike) -> Estimate:
    """The factor carries the norm's error, and three float32 roundings to form and apply it."""
    value = grad.astype(np.float64) * min(max_norm / (norm + 1e-6), 1)
    return Estimate(value, np.abs(value) * (NORM_ERROR + 3 * UNIT)).rounded(dtype)
