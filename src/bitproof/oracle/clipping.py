"""Gradient norms and clipping, on whole gradients."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from bitproof.oracle.bounds import UNIT, Estimate
from bitproof.oracle.elements import Array

# The relative error that a norm may have, however many elements there are. This limit is a choice,
# and is not derived: it is about 16 float32 roundings. A sum in float64 meets it, and a long sum in
# float32 may not.
NORM_ERROR = 1e-6


@np.errstate(all="ignore")
def total_norm(grads: Iterable[Array], p: float) -> float:
    """The p-norm of all the gradients together, in float64."""
    sizes = np.concatenate([np.abs(grad.astype(np.float64)).ravel() for grad in grads])
    top = float(sizes.max(initial=0))
    if p == math.inf or not 0 < top < math.inf:
        return top
    return top * math.fsum((sizes / top) ** p) ** (1 / p)


def clipped(grad: Array, norm: float, max_norm: float, dtype: DTypeLike) -> Estimate:
    """The gradient after clipping, by torch's formula.

    The tolerance is the norm's error, plus three float32 roundings to form and apply the factor.
    """
    value = grad.astype(np.float64) * min(max_norm / (float(norm) + 1e-6), 1)
    return Estimate(value, np.abs(value) * (NORM_ERROR + 3 * UNIT)).rounded(dtype)
